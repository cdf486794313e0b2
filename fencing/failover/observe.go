package failover

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/harvester"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/kubevirt"
	lh "github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/volume"
	"github.com/belay-k8s/belay/volume/longhorn"
)

// lookTimeout bounds how long a hanging fencer holds up the others' readings.
const lookTimeout = 5 * time.Second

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
	s.outage = cmp.Or(s.journal.Outage, outageDeleted)
	if target != nil {
		s.node, s.outage = target.Node, target.Outage()
		seen := c.memory.sawLease(name, target.Renewed)
		s.silentFor, s.renewing = c.client.Clock.Since(seen.changed), seen.proven
	}
	c.memory.edit(name, func(r *recollection) {
		s.holdsLock, s.lockDue = !r.locked.IsZero(), r.locked.IsZero() || c.client.Clock.Since(r.locked) >= lockRenewal
		at := s.phase(c.policy)
		s.unreadyFor = c.memory.held(&r.unready, at == phaseFence && !kube.NodeReady(s.node))
		s.fencedFor = c.memory.held(&r.fenced, at == phaseRelease)
		s.backFor = c.memory.held(&r.back, at == phaseReturn && kube.NodeReady(s.node))
	})
	return s, nil
}

// look reads all fencers at once.
func (c *Controller) look(ctx context.Context, target fencing.Target) []reading {
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	readings := make([]reading, len(c.policy.Fencers))
	var asked sync.WaitGroup
	for i, stage := range c.policy.Fencers {
		asked.Add(1)
		go func() {
			defer asked.Done()
			r := &readings[i]
			if r.Reading, r.err = stage.Fencer.Status(ctx, target); r.err == nil {
				r.err = target.CheckUUID(r.SystemUUID)
			}
		}()
	}
	asked.Wait()
	return readings
}

// observePhase reads the rest of what the node's phase needs.
func (c *Controller) observePhase(ctx context.Context, s *snapshot) (err error) {
	at := s.phase(c.policy)
	if heartbeat := c.policy.store.Heartbeat; heartbeat != nil && s.node != nil && (at == phaseFence || at == phaseRelease) {
		s.pulse, s.pulseErr = heartbeat.Pulse(ctx, s.node)
	}
	switch at {
	case phaseFence:
		if !kube.NodeReady(s.node) {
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

func (c *Controller) observeGuards(ctx context.Context, s *snapshot) (err error) {
	s.forceReset = c.readForceReset(ctx)
	if !c.policy.PowerOff {
		return nil
	}
	if s.peers, err = c.readPeers(ctx); err != nil {
		return err
	}
	for i := range s.peers {
		s.peers[i].healthy = s.peers[i].healthy && s.peers[i].name != s.name
	}
	calm := c.policy.enough(count(s.peers, func(n peer) bool { return n.selected }))
	c.memory.edit(s.name, func(r *recollection) { s.calmFor = c.memory.held(&r.calm, calm) })
	if s.journal.Token == "" {
		return nil
	}
	read := c.tokens.Resolve
	if c.policy.DryRun {
		read = c.tokens.Get
	}
	token, err := read(ctx, s.journal.Token)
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

// readPeers counts a node as healthy only if it was seen to renew its Lease just
// now: Ready lags a partition by most of a minute.
func (c *Controller) readPeers(ctx context.Context) ([]peer, error) {
	nodes, err := kube.Nodes.List(ctx, c.client, "", nil)
	if err != nil {
		return nil, err
	}
	leases, err := kube.Leases.List(ctx, c.client, corev1.NamespaceNodeLease, nil)
	if err != nil {
		return nil, err
	}
	for _, lease := range leases {
		if lease.Spec.RenewTime != nil {
			c.memory.sawLease(lease.Name, lease.Spec.RenewTime.Time)
		}
	}
	peers := make([]peer, len(nodes))
	for i, node := range nodes {
		seen := c.memory.recall(node.Name)
		peers[i] = peerOf(node)
		peers[i].selected = c.selector.Matches(labels.Set(node.Labels))
		peers[i].healthy = kube.NodeReady(node) && seen.proven && c.client.Clock.Since(seen.changed) < c.policy.LookAfter
	}
	return peers, nil
}

// readRemains reads pods, attachments and tickets in the order in which they let
// go. A fenced node's volumes are not read while pods that must go remain.
func (c *Controller) readRemains(ctx context.Context, s snapshot) (r remains, err error) {
	onNode := metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("spec.nodeName", s.name).String()}
	if r.pods, err = kube.Pods.Select(ctx, c.client, "", onNode); err != nil {
		return r, err
	}
	if s.phase(c.policy) == phaseRelease && slices.ContainsFunc(r.pods, c.policy.holdsUp) {
		return r, nil
	}
	if r.attachments, err = c.readAttachments(ctx, s, r.pods); err != nil {
		return r, err
	}
	volumes, err := lh.Attachments.List(ctx, c.client, c.policy.LonghornNamespace, nil)
	for _, v := range volumes {
		for id, t := range v.Spec.Tickets {
			if t.Type == longhorn.TicketCSI && t.NodeID == s.name {
				r.tickets = append(r.tickets, ticket{id: id, object: lh.Attachments.RefTo(v)})
			}
		}
	}
	slices.SortFunc(r.tickets, func(a, b ticket) int { return strings.Compare(a.id, b.id) })
	return r, unlessAbsent(err)
}

func (c *Controller) readAttachments(ctx context.Context, s snapshot, pods []*corev1.Pod) ([]volume.Attachment, error) {
	objects, err := kube.Attachments.List(ctx, c.client, "", nil)
	if err != nil {
		return nil, err
	}
	var attachments []volume.Attachment
	for _, object := range objects {
		if object.Spec.NodeName == s.name {
			a := volume.Attachment{
				Node: s.name, Object: object, NodeReady: kube.NodeReady(s.node), NodeGone: s.node == nil,
				OutOfService: s.node != nil && outOfService(s.node), Fenced: s.evidence != nil,
			}
			if pv := object.Spec.Source.PersistentVolumeName; pv != nil {
				a.Volume.PV = *pv
			}
			attachments = append(attachments, a)
		}
	}
	users := map[types.NamespacedName][]*corev1.Pod{}
	for _, pod := range pods {
		for _, name := range kube.PodClaims(pod) {
			if claim := (types.NamespacedName{Namespace: pod.Namespace, Name: name}); !kube.PodStopped(pod) {
				users[claim] = append(users[claim], pod)
			}
		}
	}
	// The PersistentVolumes only tell which attachments are wanted or mounted.
	if len(attachments) == 0 || len(users) == 0 && s.evidence != nil && s.node != nil {
		return attachments, nil
	}
	pvs, err := kube.Volumes.List(ctx, c.client, "", nil)
	volumes := map[string]volume.Volume{}
	for _, pv := range pvs {
		volumes[pv.Name], _ = volume.FromPV(pv)
	}
	for i := range attachments {
		a := &attachments[i]
		if v, ok := volumes[a.Volume.PV]; ok {
			a.Volume, a.InUse = v, v.InUseOn(s.node)
		}
		for _, pod := range users[a.Volume.Claim] {
			a.Pods = append(a.Pods, kube.Pods.RefTo(pod))
		}
	}
	return attachments, err
}

// readMigrations finds the migrations through the launchers that are about to be
// deleted, so that a token's content aims nothing.
func (c *Controller) readMigrations(ctx context.Context, pods []*corev1.Pod) ([]migration, error) {
	vmis := map[types.NamespacedName]bool{}
	for _, pod := range pods {
		owner := metav1.GetControllerOfNoCopy(pod)
		if owner != nil && owner.Kind == kubevirt.VMIs.Kind && !kube.PodStopped(pod) && c.policy.holdsUp(pod) {
			vmis[types.NamespacedName{Namespace: pod.Namespace, Name: owner.Name}] = true
		}
	}
	if len(vmis) == 0 {
		return nil, nil
	}
	all, err := kubevirt.Migrations.List(ctx, c.client, "", nil)
	var found []migration
	for _, m := range all {
		if !m.Final() && vmis[types.NamespacedName{Namespace: m.Namespace, Name: m.Spec.VMIName}] {
			found = append(found, migration{ref: kubevirt.Migrations.RefTo(m), uid: m.UID})
		}
	}
	return found, unlessAbsent(err)
}
