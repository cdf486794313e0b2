// Package testbed runs a real Kubernetes control plane on loopback, with
// stand-ins for what cannot run beside it. A test package starts one, and each
// test takes a cell of its own:
//
//	func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{CRDs: []string{"kubevirt"}}) }
//
//	func TestSomething(t *testing.T) {
//		t.Parallel()
//		cell := testbed.NewCell(t, testbed.CellOptions{})
//		host := cell.Host("some-role")
//		...
//		cell.Eventually("the pod to go", func() error { ... })
//	}
//
// To lose a node, call PowerOff or CutOff on cell.Machine; cell.MarkUnknown skips
// Kubernetes' wait. Client.Before and Client.After fail or delay one write, package
// crash kills belay at each of its writes, and package faultproxy breaks its
// connection. Give each volume a handle from cell.Unique. A test that edits or
// deletes the bar's binding, which all cells share, must not be parallel. Every program has a
// watchdog, so no process or file outlives a test, even after kill -9.
//
// # Environment
//
//   - BELAY_LONG: if set, the tests that call [Long] run too.
//   - BELAY_TESTBED_BIN: a folder with etcd and Kubernetes' programs. Without it
//     they are installed under belay/testbed in the user's cache folder.
//   - BELAY_TESTBED_SOURCE: "conda" or "build", to install only that way.
//   - BELAY_TESTBED_K8S: the version to take from conda-forge, such as 1.29.4.
//   - BELAY_KUBEVIRT: the release that is played: 1.7 (the default), 1.8 or 1.9.
//   - BELAY_VIRT_CONTROLLER: a real virt-controller. Each test starts its own,
//     behind a proxy that shows it only that test's objects. Its timers are real.
//   - BELAY_UPSTREAM: a folder whose crds/<project>-<version>/*.yaml replace the
//     minimal CRDs, and whose observed/ holds recordings to compare with.
//   - BELAY_LONGHORN: which CRDs to take from there: v1.11.3 (the default) or v1.5.5.
//   - BELAY_SEED: picks the crash point that a short run tries in each scenario.
//   - BELAY_CRASH_LOG: a file that gets a line for each crash point tried.
package testbed
