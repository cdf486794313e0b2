// Package reconcilers holds three ways to embed belay, each in a package that can
// be copied out by itself:
//
//   - wrangler: the package to copy into Harvester.
//   - workqueue: plain client-go, as in KubeVirt and Longhorn, with the host's caches.
//   - controllerruntime: a controller-runtime reconciler.
//
// The tests here run all three on one token. See docs/embedding.md.
package reconcilers
