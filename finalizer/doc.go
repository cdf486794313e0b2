// Package finalizer adds and removes finalizers, one at a time or in order
// across objects.
//
// A finalizer decides when an object disappears, and nothing else. It does not
// delay what other controllers do once the object is marked for deletion, and
// removing it does none of the cleanup that it stood for. Kubernetes has no
// transaction across objects, so what a [Guard] saw may change in the moment
// before the write; that moment is limited to ten seconds.
//
// An [Editor] works on any kind of object. Every write names the UID and the
// resourceVersion that were just read, so it neither undoes a concurrent writer
// nor touches a new object of the same name. The host's own finalizers are
// added and removed freely; another controller's takes [Editor.Override].
//
// A [Plan] orders removals across objects, and [Editor.Step] carries it out. To
// keep an object until its stage comes, put a [Hold] on it before it is deleted.
package finalizer
