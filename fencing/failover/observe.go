package failover

import (
	"cmp"
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/harvester"
	"github.com/belay-k8s/belay/internal/kube"
)

// outageDeleted is the outage of a Node that was deleted before it was failed over.
const outageDeleted = "deleted"

// observeNode reads enough to tell the node's phase. The target is nil if the
// Node was deleted.
func (c *Controller) observeNode(ctx context.Context, name string, target *fencing.Target) (snapshot, error) {
	s := snapshot{name: name, journal: journal{Node: name}}
	var err error
	if s.stored, err = configMaps.Get(ctx, c.client, c.policy.store.Namespace, journalName(name)); err != nil {
		return s, err
	}
	if s.stored != nil {
		if s.journal, err = decodeJournal(s.stored); err != nil {
			return s, err
		}
	}
	if s.evidence, err = c.unvetoed.Evidence(ctx, name); errors.Is(err, fencing.ErrUnreadable) {
		return s, kube.Invalid(configMaps.Ref(c.policy.store.Namespace, name), err)
	} else if err != nil {
		return s, err
	}
	c.memory.place(c.policy, &s, target)
	if target == nil || len(c.policy.Fencers) == 0 {
		return s, nil
	}
	var known beliefs
	// A record that cannot be decoded earns no belief, and holds up no attestation.
	if s.storedBeliefs, known, s.beliefsErr = c.readBeliefs(ctx, name); s.storedBeliefs == nil && s.beliefsErr != nil {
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
		s.pulse, s.pulseErr = heartbeat.Pulse(ctx, cmp.Or(s.node, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: s.name}}))
	}
	if (at == phaseHealthy || at == phaseReturn) && s.node != nil && s.evidence == nil {
		record, err := configMaps.Get(ctx, c.client, c.policy.store.Namespace, s.name)
		if err != nil {
			return err
		}
		s.voidRecord = record != nil && record.Labels[fencing.LabelEvidence] != ""
	}
	switch at {
	case phaseFence:
		if hasOurTaint(s.node) {
			if s.remains.pods, err = c.readPods(ctx, s.name); err != nil {
				return err
			}
		}
		// Evidence must not wait on what only a power-off needs, such as the token.
		if _, stopped := new(plan).judgeReadings(c.policy, *s); !stopped && !kube.NodeReady(s.node) {
			err = c.observeGuards(ctx, s)
		}
	case phaseReturn:
		if s.node == nil || hasOurTaint(s.node) {
			s.remains, err = c.readRemains(ctx, *s)
		}
	case phaseRelease:
		if s.remains, err = c.readRemains(ctx, *s); err != nil {
			return err
		}
		if s.journal.Cleared && !s.journal.Verified {
			if s.placement, err = c.readPlacement(ctx, s.name, s.journal.Workloads); err != nil {
				return err
			}
		}
		s.migrations, err = c.readMigrations(ctx, s.remains.pods)
	}
	return err
}

func (c *Controller) observeGuards(ctx context.Context, s *snapshot) error {
	s.forceReset = c.readForceReset(ctx)
	if !c.policy.PowerOff {
		return nil
	}
	if err := c.readPeers(ctx, s); err != nil {
		return err
	}
	if s.journal.Token == "" {
		return nil
	}
	var token cancellation.Token
	var err error
	if c.policy.DryRun {
		token, err = c.tokens.Get(ctx, s.journal.Token)
	} else {
		token, err = c.tokens.ResolveSubject(ctx, cancellation.Subject{APIVersion: "v1", Kind: "Node", Name: s.name, UID: s.journal.Token})
	}
	if errors.Is(err, cancellation.ErrNotFound) {
		return nil
	} else if err != nil {
		return err
	}
	s.token = &token
	s.now, err = c.tokens.Now(ctx)
	return err
}

// readForceReset serves only a warning, so a failure holds nothing up.
func (c *Controller) readForceReset(ctx context.Context) *harvester.ForceResetPolicy {
	policy, err := harvester.ReadForceResetPolicy(ctx, c.client)
	if err != nil {
		c.client.Logger(ctx).V(1).Info("Cannot read Harvester's force-reset policy", "error", err.Error())
	}
	return policy
}

func (c *Controller) readPeers(ctx context.Context, s *snapshot) error {
	nodes, err := kube.Nodes.List(ctx, c.client, "", nil)
	if err != nil {
		return err
	}
	leases, err := kube.Leases.List(ctx, c.client, corev1.NamespaceNodeLease, nil)
	if err != nil {
		return err
	}
	for _, lease := range leases {
		c.memory.saw(lease)
	}
	c.memory.countPeers(c.policy, s, nodes)
	return nil
}
