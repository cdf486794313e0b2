package migration

import (
	"cmp"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// snapshot is all that the decisions about one migration depend on.
type snapshot struct {
	subject cancellation.Subject
	now     time.Time
	token   cancellation.Token
	// facts are the token's, corrected by whatever the live objects show.
	facts facts

	// migration and vmi are nil once they have gone. A VMI that has taken over
	// the name is newVMI.
	migration   *kubevirt.Migration
	vmi, newVMI *kubevirt.VMI
	// linked means that a live object, and not only a fact, ties the VMI to the
	// migration.
	linked bool
	// pods are the VMI's launchers and their hotplug pods.
	pods []*corev1.Pod
	// others are the VMI's other unfinished migrations.
	others []types.UID
	nodes  map[string]node
	// ancestors are the tokens above this one. They are read only during an upgrade.
	ancestors []cancellation.Token
	// barWorks means that the bar is wanted, and that a probe has shown its policy in force.
	barWorks bool

	// disks are read only when a plan asks for them.
	disks     []disk
	disksRead bool
	// locks are the disks' attachments that are locked.
	locks []volume.Attachment
}

// node is what is known of the source or the target.
type node struct {
	ready, fenced, upgrading bool
	// heartbeat is virt-handler's, in the node's own time.
	heartbeat string
}

// disk is one CSI volume of the VMI.
type disk struct {
	volume.Volume
	// longhorn is nil for another driver, or where Longhorn is not installed.
	longhorn *longhorn.State
	// placements are on the losing nodes.
	placements map[string]placement
}

// placement is a disk on a losing node.
type placement struct {
	volume.Attachment
	// taken means that another workload wants the disk there.
	taken bool
}

// state returns this migration's state as the VMI has it now, or nil.
func (s *snapshot) state() *kubevirt.MigrationState { return s.vmi.StateOf(s.subject.UID) }

// lastState falls back on the copy that a final migration keeps.
func (s *snapshot) lastState() *kubevirt.MigrationState {
	return cmp.Or(s.state(), s.migration.State())
}

// host is the node where KubeVirt says that the VMI runs.
func (s *snapshot) host() string { return s.vmi.Host() }

// over reports whether KubeVirt has finished with the migration.
func (s *snapshot) over() bool { return s.migration == nil || s.migration.Final() }

// ending reports whether KubeVirt will start nothing new for the migration.
func (s *snapshot) ending() bool {
	return s.over() || s.migration.DeletionTimestamp != nil || s.state() != nil && s.state().Failed
}

// abortWanted is true also for a request that a commit has refused.
func (s *snapshot) abortWanted() bool {
	if s.migration == nil || s.token.State == cancellation.Cancelled {
		return true
	}
	_, annotated := s.migration.Annotations[cancellation.AnnotationAbort]
	return annotated || s.migration.DeletionTimestamp != nil
}

// sinceVerdict is how long ago the token was cancelled or committed.
func (s *snapshot) sinceVerdict() time.Duration {
	if s.token.State == cancellation.Committed {
		return s.now.Sub(s.token.Commit.At)
	}
	return s.now.Sub(s.token.Cause.At)
}

func (s *snapshot) ours(pod *corev1.Pod) bool { return s.guest().IsTarget(pod) }

func (s *snapshot) running(match func(*corev1.Pod) bool) []*corev1.Pod {
	return s.guest().Running(match)
}

func (s *snapshot) targetLauncher() *corev1.Pod { return s.guest().TargetLauncher() }

// liveClaims returns the claims that the VMI and its pods use now.
func (s *snapshot) liveClaims() []string {
	claims := kubevirt.Claims(s.vmi, s.pods)
	if state := s.state(); state != nil {
		claims = append(claims, state.SourceStateClaim, state.TargetStateClaim)
	}
	return kubevirt.SortedNames(claims)
}

func (s *snapshot) vmiRef() belay.Ref { return kubevirt.VMIs.Ref(s.subject.Namespace, s.facts.vmi) }
