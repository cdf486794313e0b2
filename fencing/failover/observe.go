package failover

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/powersource"
	"github.com/belay-k8s/belay/internal/pulse"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
)

// outageDeleted is the outage of a Node that was deleted before it was failed over.
const outageDeleted = "deleted"

// observeNode reads enough to tell the node's phase. The target is nil if the
// Node was deleted.
func (c *Controller) observeNode(ctx context.Context, name string, target *fencing.Target) (snapshot, error) {
	s := snapshot{name: name, journal: journal{Node: name}}
	var err error
	if s.stored, err = kube.ConfigMaps.Get(ctx, c.client, c.policy.store.Namespace, journalName(name)); err != nil {
		return s, err
	}
	if s.stored != nil {
		if s.journal, err = decodeJournal(s.stored); err != nil {
			return s, err
		}
	}
	if s.evidence, err = c.unvetoed.Evidence(ctx, name); errors.Is(err, evidence.ErrUnreadable) {
		return s, kube.Invalid(kube.ConfigMaps.Ref(c.policy.store.Namespace, name), err)
	} else if err != nil {
		return s, err
	}
	c.memory.place(c.policy, &s, target)
	if c.readFence(ctx, &s); target != nil {
		c.memory.sawBoot(target.Node)
	}
	if target == nil || len(c.policy.Fencers) == 0 {
		return s, nil
	}
	var known powersource.Record
	// A record that cannot be decoded earns no belief, and holds up no attestation.
	if s.storedBeliefs, known, s.beliefsErr = c.powerSources.Read(ctx, name); s.storedBeliefs == nil && s.beliefsErr != nil {
		return s, s.beliefsErr
	}
	s.renewed = target.Renewed
	c.memory.placeBeliefs(c.policy, &s, known)
	return s, nil
}

// observePhase reads the rest of what the node's phase needs.
func (c *Controller) observePhase(ctx context.Context, s *snapshot) (err error) {
	at := s.phase(c.policy)
	if heartbeat := c.policy.store.Heartbeat; heartbeat != nil && (at == phaseFence || at == phaseRelease) {
		s.pulse, s.pulseErr = pulse.Read(ctx, heartbeat, cmp.Or(s.node, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: s.name}}))
	}
	if (at == phaseHealthy || at == phaseReturn) && s.node != nil && s.evidence == nil {
		record, err := kube.ConfigMaps.Get(kube.Live(ctx), c.client, c.policy.store.Namespace, s.name)
		if err != nil {
			return err
		}
		s.voidRecord = record != nil && record.Labels[evidence.Label] != ""
	}
	switch {
	case at == phaseFence:
		// Evidence must not wait on what only a power-off needs, such as the token.
		// The grace of a fence at the storage begins while the node is still Ready.
		_, stopped := new(plan).judgeReadings(c.policy, *s)
		if !stopped && (!s.skippedPower(c.policy) || s.storage.unbegun()) && (!kube.NodeReady(s.node) || c.policy.fencesStorage()) {
			return c.observeGuards(ctx, s)
		}
	case at == phaseReturn && s.released(), at == phaseRelease && s.marked() && len(s.pods(deleteNow)) == 0:
		return c.readVolumesOn(ctx, s)
	}
	return nil
}

// released reports whether a release may have left something on a node that has no evidence.
func (s snapshot) released() bool { return s.node == nil || s.stored != nil || hasOurTaint(s.node) }

// podsTimeout is long, as tenants choose the number and size of pods. A pod is
// deleted by its UID on evidence that is read afterwards, so the list may be old.
const podsTimeout = time.Minute

// observeWorkloads reads what tenants write, outside the time limit of the step's writes.
func (c *Controller) observeWorkloads(ctx context.Context, s *snapshot) (err error) {
	at := s.phase(c.policy)
	releasing := at == phaseRelease && (s.marked() || c.policy.DryRun)
	ctx, cancel := context.WithTimeout(ctx, podsTimeout)
	defer cancel()
	c.observeStorage(ctx, s)
	if releasing || at == phaseFence && hasOurTaint(s.node) || at == phaseReturn && s.released() {
		if s.remains.pods, err = c.readPods(ctx, s.name); err != nil {
			return err
		}
	}
	if !releasing {
		return nil
	}
	// Neither of these holds anything up if it fails.
	if s.migrations, err = c.readMigrations(ctx, s.pods(deleteNow)); err != nil {
		c.client.Logger(ctx).Error(err, "Cannot find the migrations to cancel", "node", s.name)
	}
	if s.journal.Cleared && !s.journal.Verified {
		if s.placement, err = c.readPlacement(ctx, s.name, s.journal.Workloads); err != nil {
			s.placement = &placement{halted: []belay.Blocker{unverifiable(s.ref(), err)}}
		}
	}
	return nil
}

func (c *Controller) observeGuards(ctx context.Context, s *snapshot) error {
	s.forceReset = c.readForceReset(ctx)
	if !c.policy.PowerOff && !c.policy.fencesStorage() {
		return nil
	}
	if err := c.readPeers(ctx, s); err != nil {
		return err
	}
	if s.journal.Token == "" {
		return nil
	}
	var token cancellation.Token
	subject := cancellation.Subject{APIVersion: "v1", Kind: "Node", Name: s.name, UID: s.journal.Token}
	err := owner.Owner{Tokens: c.tokens, Subject: subject, DryRun: c.policy.DryRun, Token: &token, Now: &s.now}.Read(ctx)
	if token.State != "" {
		s.token = &token
		c.readOffers(ctx, s)
	}
	return err
}

// readForceReset serves only a warning, so a failure holds nothing up. A timer that the
// guards refuse is none.
func (c *Controller) readForceReset(ctx context.Context) *harvester.ForceResetPolicy {
	policy, err := harvester.ReadForceResetPolicy(ctx, c.client)
	if err != nil {
		c.client.Logger(ctx).V(1).Info("Cannot read Harvester's force-reset policy", "error", err.Error())
	}
	if policy != nil && policy.Enabled && c.guarded(ctx) {
		return nil
	}
	return policy
}

// peerList is the latest list of all Nodes. The late nodes of a storm share it.
type peerList struct {
	mu    sync.Mutex
	read  time.Time
	nodes []*corev1.Node
}

func (c *Controller) readPeers(ctx context.Context, s *snapshot) error {
	c.peers.mu.Lock()
	defer c.peers.mu.Unlock()
	if c.client.Clock.Since(c.peers.read) >= min(c.policy.LookAfter/24, time.Second) {
		nodes, err := kube.Nodes.List(ctx, c.client, "", kube.All)
		if err != nil {
			return err
		}
		leases, err := kube.Leases.List(ctx, c.client, corev1.NamespaceNodeLease, kube.All)
		if err != nil {
			return err
		}
		for _, lease := range leases {
			c.memory.saw(lease)
		}
		c.peers.read, c.peers.nodes = c.client.Clock.Now(), nodes
	}
	c.memory.countPeers(c.policy, s, c.peers.nodes)
	return nil
}
