package failover

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/powersource"
	"github.com/belay-k8s/belay/internal/pulse"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
)

// policy is the part of a Controller that decisions depend on.
type policy struct {
	Options
	store    fencing.StoreOptions
	selector labels.Selector
}

func (p policy) selects(node *corev1.Node) bool { return p.selector.Matches(labels.Set(node.Labels)) }

// forLease returns the policy for a node whose Lease is late only after that long.
func (p policy) forLease(lateAfter time.Duration) policy {
	p.LookAfter = max(p.LookAfter, lateAfter)
	p.UnreadyGrace = max(p.UnreadyGrace, lateAfter)
	return p
}

// phase is the part of a failover that a node is in.
type phase int

const (
	phaseHealthy phase = iota
	phaseOutageEnded
	phaseFence
	phaseRelease
	phaseReturn
)

// snapshot is what one step saw. Only the parts that its phase needs are read.
type snapshot struct {
	name string
	// node is nil if it was deleted.
	node     *corev1.Node
	outage   string
	evidence *fencing.Evidence
	// voidRecord means that something is stored for the node, and is no evidence.
	voidRecord bool
	journal    journal
	// stored holds the journal, and is nil if there is none.
	stored *corev1.ConfigMap

	// silentFor is how long the Lease has been seen unchanged; renewing, that its
	// last change was seen.
	silentFor time.Duration
	renewing  bool
	// lateAfter is the kube.LateAfter of the Lease.
	lateAfter time.Duration
	// How long each has been seen to hold.
	unreadyFor, calmFor, fencedFor, backFor time.Duration
	// holdsLock means that this process has taken the node's locks; lockDue, that
	// it has not renewed them lately.
	holdsLock, lockDue bool

	pulse    pulse.State
	pulseErr error

	// beliefs are those of this boot, from storedBeliefs unless that is nil or
	// cannot be decoded.
	beliefs       powersource.Record
	storedBeliefs *corev1.ConfigMap
	beliefsErr    error
	// renewed is the Lease's renewTime, read after any reading of off. outlivedFor is
	// how long the node has been seen alive since it renewed after such a reading.
	renewed     time.Time
	outlivedFor time.Duration
	// readings are in the order of the fencers, or nil if none was due.
	readings []reading

	// For phaseFence.
	peers      []peer
	token      *cancellation.Token
	now        time.Time
	forceReset *harvester.ForceResetPolicy

	// For phaseRelease once the node is marked, and for phaseReturn.
	remains remains
	// For phaseRelease. The placement is read once the node is cleared.
	migrations []migration
	placement  *placement
	refusals   map[types.UID]belay.Blocker

	storage storage
}

// reading is one fencer's answer.
type reading struct {
	fencing.Reading
	err error
	// confirmed marks a stop that the fencer also read a while before.
	confirmed bool
	// lost marks an error that has lasted, with no answer between.
	lost bool
}

// peer is a node of the cluster, as the guards count it.
type peer struct {
	selected, healthy, controlPlane, etcd bool
}

// migration is an unfinished one whose VMI has a launcher on the node.
type migration struct {
	ref belay.Ref
	uid types.UID
}

func (s snapshot) ref() belay.Ref { return kube.Nodes.Ref("", s.name) }

func (s snapshot) phase(p policy) phase {
	switch {
	case s.journal.Outage != "" && s.journal.Outage != s.outage:
		return phaseOutageEnded
	case s.evidence != nil:
		return phaseRelease
	case s.node != nil && s.late(p):
		return phaseFence
	case s.stored != nil || s.holdsLock || hasOurTaint(s.node):
		return phaseReturn
	}
	return phaseHealthy
}

// late reports whether the node is worth a look. A process that has just
// started goes by what others have seen.
func (s snapshot) late(p policy) bool {
	return s.silentFor >= p.forLease(s.lateAfter).LookAfter || s.journal.Outage == s.outage ||
		!s.renewing && readyStatus(s.node) == corev1.ConditionUnknown
}

// skippedPower reports whether a late node's step is only for its fence at the storage.
func (s snapshot) skippedPower(p policy) bool { return s.readings == nil && len(p.Fencers) > 0 }

// ourTaint's value records who owns it. Its effect is not NoExecute, as the
// eviction controller deletes by name and would hit a pod's replacement.
var ourTaint = corev1.Taint{Key: corev1.TaintNodeOutOfService, Value: "belay", Effect: corev1.TaintEffectNoSchedule}

// annotationFenced comes and goes with ourTaint, and names the boot that the evidence is
// about. The taint guard compares it with the Node's.
const annotationFenced = "fencing.harvesterhci.io/fenced-boot"

func isOurTaint(t corev1.Taint) bool { return t.MatchTaint(&ourTaint) && t.Value == ourTaint.Value }

func hasOurTaint(node *corev1.Node) bool {
	return node != nil && slices.ContainsFunc(node.Spec.Taints, isOurTaint)
}

// outOfService reports whether the node has our taint, or another's in its place.
func outOfService(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.MatchTaint(&ourTaint) })
}

func readyStatus(node *corev1.Node) corev1.ConditionStatus {
	if node != nil {
		for _, condition := range node.Status.Conditions {
			if condition.Type == corev1.NodeReady {
				return condition.Status
			}
		}
	}
	return ""
}
