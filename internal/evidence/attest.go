package evidence

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/retry"
)

// Attestation is a fencing.Attestation.
type Attestation struct {
	By, Reason  string
	NodeDeleted bool
}

// Attest stores an operator's word, once the node's Lease is late.
func (s *Store) Attest(ctx context.Context, node string, word Attestation) (*Record, error) {
	if strings.TrimSpace(word.Reason) == "" {
		return nil, errors.New("an attestation needs a reason: say how you know that the node is off")
	}
	now, err := s.look(ctx, node)
	switch {
	case err != nil:
		return nil, err
	case now.node == nil && !word.NodeDeleted:
		return nil, fmt.Errorf("there is no Node %q: check the name, or attest it as deleted", node)
	case now.node != nil && word.NodeDeleted:
		return nil, fmt.Errorf("node %s is attested as deleted, but its Node exists", node)
	case kube.NodeReady(now.node):
		return nil, fmt.Errorf("%w: node %s is Ready", ErrAlive, node)
	}
	r := Record{Node: node, State: Off, Strength: Attested, Method: "attestation", By: cmp.Or(word.By, s.client.Name), Detail: word.Reason}
	if word.NodeDeleted {
		if now.lease, err = s.reserveName(ctx, node); err != nil {
			return nil, err
		}
		r.LeaseUID = now.lease.UID
	}
	r.liveness = now.liveness()
	if err := s.awaitLate(ctx, r); err != nil {
		return nil, err
	}
	return s.put(ctx, r)
}

const attestPoll = 250 * time.Millisecond

func (s *Store) awaitLate(ctx context.Context, r Record) error {
	for {
		switch now, err := s.look(ctx, r.Node); {
		case err != nil:
			return err
		case !r.notVoided(now):
			return fmt.Errorf("%w: the kubelet of node %s still reports", ErrAlive, r.Node)
		case now.late():
			return nil
		case !retry.Sleep(ctx, s.client.Clock, attestPoll):
			return ctx.Err()
		}
	}
}

// reserveName returns a Lease for a deleted Node that only a later machine of that
// name will change. Its kubelet renews the Lease and gives it to its Node, with
// which it is then deleted. Either voids the attestation for good, though nobody
// was watching.
func (s *Store) reserveName(ctx context.Context, node string) (*coordinationv1.Lease, error) {
	for range 5 * time.Second / attestPoll {
		lease, err := kube.Leases.Get(ctx, s.client, corev1.NamespaceNodeLease, node)
		if lease == nil && err == nil {
			// A kubelet keeps the holder that it finds, and an older one the duration too.
			lease, err = kube.Leases.Create(ctx, s.client, &coordinationv1.Lease{
				ObjectMeta: metav1.ObjectMeta{Namespace: corev1.NamespaceNodeLease, Name: node},
				Spec:       coordinationv1.LeaseSpec{HolderIdentity: &node, LeaseDurationSeconds: ptr.To[int32](kube.DefaultLeaseSeconds)},
			})
		}
		if err == nil && len(lease.OwnerReferences) == 0 || err != nil && !apierrors.IsAlreadyExists(err) {
			return lease, err
		}
		if !retry.Sleep(ctx, s.client.Clock, attestPoll) {
			return nil, ctx.Err()
		}
	}
	return nil, fmt.Errorf("the Lease of the deleted Node %s has yet to be collected: check kube-controller-manager, and try again", node)
}
