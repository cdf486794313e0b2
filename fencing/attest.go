package fencing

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

// Attestation is an operator's word that a machine is off.
type Attestation struct {
	// By names the operator; the default is the host's name.
	By string
	// Reason says how they know. It is required.
	Reason string
	// NodeDeleted must be set for a Node that no longer exists, so that a
	// mistyped name is an error.
	NodeDeleted bool
}

// Attest stores an operator's word that the node is off. Controllers act on it
// at once: if the node still runs, its disks get a second writer. So it first
// waits for the node's Lease to be late, which takes up to 12 s by default. It is
// refused with [ErrAlive] if the Node is Ready, the Lease is renewed or the
// second heartbeat is alive. Attest again to cover objects that were made since.
//
// For a deleted Node it also creates a Lease of that name in kube-node-lease.
func (s *Store) Attest(ctx context.Context, node string, word Attestation) (*Evidence, error) {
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
	r := record{Node: node, State: Off, Strength: Attested, Method: methodAttestation, By: cmp.Or(word.By, s.client.Name), Detail: word.Reason}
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

func (s *Store) awaitLate(ctx context.Context, r record) error {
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
