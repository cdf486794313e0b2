// Package evacuation moves each KubeVirt VM off a node once, and makes the cancel
// of a drain hold.
//
// It cannot stop KubeVirt from evacuating. While an eviction's mark or the drain
// taint stands, KubeVirt replaces an aborted migration, and the replacement is
// left alone: a cancel applies once, and then names what must be undone. Nor does
// it cordon a node or evict a pod.
//
// A drain has a token, which is the parent of its migrations' tokens, so that one
// cancel aborts them all. [Controller.Run] or [Controller.Step] opens it when a
// trigger appears, adopts the migrations that KubeVirt makes, and makes those
// that KubeVirt will not. Package migration must run too, in any process: it opens
// the children's tokens and carries out their aborts.
package evacuation
