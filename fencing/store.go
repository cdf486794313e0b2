package fencing

import (
	"context"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/pulse"
)

// StoreOptions configures a Store.
type StoreOptions struct {
	// Namespace holds the evidence; the default is "belay-fencing". Whoever
	// may write ConfigMaps there can have any node's disks released, so it must
	// be used for nothing else, least of all for tokens.
	Namespace string
	// AllowAssumed accepts [Assumed] evidence.
	AllowAssumed bool
	// Heartbeat, if set, is a *heartbeat.Reader. It vetoes evidence until the node is seen
	// silent. One that cannot be read vetoes only assumed evidence.
	Heartbeat pulse.Heartbeat
}

// Store keeps evidence in the cluster, so that every controller acts on one
// decision. Evidence that it returns rests on live reads of the Node and its Lease.
//
// Evidence of any strength holds only once the node's Lease is late: see
// [Target.LateAfter]. Keep a Store between calls, since one way to tell is to see the
// Lease unchanged for that long.
//
// Evidence is void for good once the node renews its Lease, posts its status,
// reports another boot ID or is registered anew. Deleting the Node voids it too,
// unless the instance is [Gone]: attest again after the deletion.
type Store evidence.Store

var _ Reader = (*Store)(nil)

// NewStore returns a Store.
func NewStore(host belay.Host, opts StoreOptions) (*Store, error) {
	store, err := evidence.NewStore(host, evidence.Options(opts))
	return (*Store)(store), err
}

// Evidence implements [Reader].
func (s *Store) Evidence(ctx context.Context, node string) (*Evidence, error) {
	return evidenceOf((*evidence.Store)(s).Evidence(ctx, node))
}

// Target reads the node for a call to a Fencer. It returns nil if there is no such Node.
func (s *Store) Target(ctx context.Context, node string) (*Target, error) {
	target, err := (*evidence.Store)(s).Target(ctx, node)
	return (*Target)(target), err
}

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
// refused if the Node is Ready, the Lease is renewed or the
// second heartbeat is alive. Attest again to cover objects that were made since.
//
// For a deleted Node it also creates a Lease of that name in kube-node-lease.
func (s *Store) Attest(ctx context.Context, node string, word Attestation) (*Evidence, error) {
	return evidenceOf((*evidence.Store)(s).Attest(ctx, node, evidence.Attestation(word)))
}

// Revoke deletes whatever is stored for the node, even if it cannot be read.
func (s *Store) Revoke(ctx context.Context, node string) error {
	return (*evidence.Store)(s).Revoke(ctx, node)
}

func evidenceOf(r *evidence.Record, err error) (*Evidence, error) {
	if r == nil {
		return nil, err
	}
	return &Evidence{
		Node: r.Node, NodeUID: r.NodeUID, BootID: r.BootID, Time: r.Time,
		Method: r.Method, Strength: Strength(r.Strength), State: State(r.State), By: r.By, Detail: r.Detail,
	}, err
}
