package sim

import (
	"context"
	"fmt"
	"slices"

	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay/internal/kube"
)

// Mishap is what befalls a run's first removal of a ticket.
type Mishap uint8

// The mishaps. In the first four, a migration to the ticket's node gets as far as it can.
const (
	NoMishap Mishap = iota
	// OvertakenBeforeLock and OvertakenInFlight: before the lock is stored, or the removal.
	OvertakenBeforeLock
	OvertakenInFlight
	// TimesOut and SenderPauses: the removal lands only once the node has no lock.
	// Its sender hears an error, or never goes on.
	TimesOut
	SenderPauses
	// DiesHoldingLock: just after the removal.
	DiesHoldingLock
	mishaps
)

// placeholder is a VolumeAttachment that belay has made under a real one's name.
type placeholder struct {
	object
	spec       storagev1.VolumeAttachmentSpec
	finalizers []string
	// owner is the migration in whose step it was made, unless that was settling.
	owner *migration
	// awaited means that Kubernetes has tried to attach, and found the name taken.
	awaited bool
}

func (l *placeholder) render() metav1.Object {
	view := &storagev1.VolumeAttachment{ObjectMeta: l.meta("", nil), Spec: l.spec}
	view.Finalizers = slices.Clone(l.finalizers)
	return view
}

// lateWrite is a removal that is still on its way.
type lateWrite struct {
	node  *node
	apply func() error
}

// suffers reports, once in a run, whether its mishap is one of these.
func (w *world) suffers(among ...Mishap) bool {
	if w.suffered || !slices.Contains(among, w.Mishap) {
		return false
	}
	w.suffered = true
	return true
}

// Create takes only a placeholder.
func (e endpoint) Create(_ context.Context, obj *unstructured.Unstructured, _ metav1.CreateOptions, _ ...string) (created *unstructured.Unstructured, err error) {
	view, err := kube.Attachments.Decode(obj)
	if err != nil || e.resource.String() != attachments {
		return nil, fmt.Errorf("the model cannot create %s %s", e.resource, obj.GetName())
	}
	w := e.p.w
	n := w.nodeAttachedAs(view.Name)
	if w.suffers(OvertakenBeforeLock) {
		w.overtake(n)
	}
	err = e.p.write(func() error {
		if n.attachment != nil || n.lock != nil {
			return apierrors.NewAlreadyExists(e.resource, view.Name)
		}
		n.lock = &placeholder{object: w.create(view.Name), spec: view.Spec, finalizers: view.Finalizers}
		if m := e.p.subject; w.stepsOn(m) == 1 && m.promised == "" {
			n.lock.owner = m
		}
		created = w.lookUp(attachments, view.Name).unstructured()
		w.did("attachment on %s: locked", n)
		return nil
	})
	return created, err
}

func (w *world) stepsOn(m *migration) (steps int) {
	for _, p := range w.processes {
		if p != nil && p.subject != nil && p.subject.name == m.name {
			steps++
		}
	}
	return steps
}

// patchLock takes only a change of finalizers.
func (e endpoint) patchLock(name string, patch metav1.ObjectMeta) (patched *unstructured.Unstructured, err error) {
	w := e.p.w
	n := w.nodeAttachedAs(name)
	err = e.p.write(func() error {
		if _, err := e.admit(name, &patch.UID, &patch.ResourceVersion); err != nil {
			return err
		}
		if n.lock == nil {
			w.violate("belay patched the attachment on %s", n)
			return errModified
		}
		n.lock.finalizers = patch.Finalizers
		w.wrote(&n.lock.object, "finalizers set to %v", patch.Finalizers)
		if patched = w.lookUp(attachments, name).unstructured(); n.lock.deleting() {
			w.deleteLock(n, "belay")
		}
		return nil
	})
	return patched, err
}

func (w *world) deleteLock(n *node, by string) bool {
	if len(n.lock.finalizers) > 0 {
		return w.markDeleted(&n.lock.object, by)
	}
	n.lock = nil
	w.saw("released a lock")
	return w.did("attachment on %s: unlocked by %s", n, by)
}

// awaitLock is the attach/detach controller before a placeholder, which it deletes
// by name once the pod that waited has left.
func (w *world) awaitLock(n *node, wanted bool) bool {
	n.lock.awaited = n.lock.awaited || wanted
	return n.lock.awaited && !wanted && w.deleteLock(n, "Kubernetes")
}

// removeTicket sends a removal, through any mishap.
func (p *process) removeTicket(n *node, apply func() error) error {
	w := p.w
	switch {
	case p.alive() != nil:
	case w.suffers(OvertakenInFlight):
		w.overtake(n)
	case w.suffers(TimesOut, SenderPauses):
		w.late, p.dead = &lateWrite{node: n, apply: apply}, w.Mishap == SenderPauses
		w.did("a removal by %s is held up", p.name)
		return context.DeadlineExceeded
	case w.suffers(DiesHoldingLock):
		defer func() { p.dead = w.did("%s dies", p.name) }()
	}
	return p.destructiveWrite(apply)
}

// landLateWrite picks the worst moment.
func (w *world) landLateWrite() {
	if late := w.late; late != nil && late.node.lock == nil {
		w.late = nil
		w.overtake(late.node)
		w.saw("a late removal")
		w.did("the removal arrives: %v", late.apply())
	}
}

// overtake migrates the guest to the node, until a launcher runs there or nothing moves.
func (w *world) overtake(n *node) {
	const mostMoves = 100
	w.migrate(false)
	w.choice = slices.Index(w.nodes, n)
	for range mostMoves {
		if w.findPod(func(p *pod) bool { return p.node == n && p.running }) != nil || !w.move(w.serial) {
			return
		}
	}
}

// checkLocks is for a migration that has just been settled.
func (w *world) checkLocks(m *migration) {
	for _, n := range w.nodes {
		if n.lock != nil && n.lock.owner == m {
			w.violate("%s has left its lock on %s", m.name, n)
		}
	}
}
