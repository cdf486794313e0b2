package fencing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/belay-k8s/belay/internal/kube"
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
// at once: if the node still runs, its disks get a second writer. It is refused
// with [ErrAlive] while the Node is Ready or its second heartbeat is alive.
func (s *Store) Attest(ctx context.Context, node string, word Attestation) (*Evidence, error) {
	if strings.TrimSpace(word.Reason) == "" {
		return nil, errors.New("an attestation needs a reason: say how you know that the node is off")
	}
	found, renewed, err := s.look(ctx, node)
	switch {
	case err != nil:
		return nil, err
	case found == nil && !word.NodeDeleted:
		return nil, fmt.Errorf("there is no Node %q: check the name, or attest it as deleted", node)
	case found != nil && word.NodeDeleted:
		return nil, fmt.Errorf("node %s is attested as deleted, but its Node exists", node)
	case kube.NodeReady(found):
		return nil, fmt.Errorf("%w: node %s is Ready", ErrAlive, node)
	}
	return s.put(ctx, record{
		Node: node, life: lifeOf(found, renewed),
		State: Off, Strength: Attested, Method: MethodAttestation, By: cmp.Or(word.By, s.client.Name), Detail: word.Reason,
	})
}
