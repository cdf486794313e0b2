package cancellation

import (
	"context"
	"errors"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/belay-k8s/belay/internal/kube"
)

// shutdownTimeout is the longest that a server out of reach delays the end of Run.
const shutdownTimeout = 5 * time.Second

// DropFinalizers takes the finalizer off every token, even a malformed one, and
// cancels none. Call it when uninstalling, after the last owner has stopped: with
// no manager running, nothing else would let the Leases or their namespace go.
func (m *Manager) DropFinalizers(ctx context.Context) error {
	leases, err := m.store.List(ctx, "") // One that lost its label is seen by nothing else.
	failures := []error{err}
	for i := range leases {
		if _, ours := m.subjectUID(leases[i].Name); ours && slices.Contains(leases[i].Finalizers, finalizerUnsettled) {
			_, err := m.store.Edit(ctx, leases[i].Name, &leases[i], func(_ context.Context, lease *coordinationv1.Lease) (*coordinationv1.Lease, error) {
				return withoutFinalizer(lease, lease != nil), nil
			})
			failures = append(failures, err)
		}
	}
	return errors.Join(failures...)
}

// leaveNamespace drops the finalizers if the namespace is being deleted. A host that
// runs there is stopped before the Leases are deleted, and will not come back.
func (m *Manager) leaveNamespace(ended context.Context) {
	ctx, cancel := kube.Fresh(context.WithoutCancel(ended))
	defer cancel()
	looking, cancelLook := context.WithTimeout(ctx, shutdownTimeout)
	defer cancelLook()
	if !namespaceTerminating(m.store.ReadClock(looking)) {
		return
	}
	if err := m.DropFinalizers(ctx); err != nil {
		m.client.Logger(ctx).Error(err, "Tokens may hold up the deletion of their namespace")
	}
}
