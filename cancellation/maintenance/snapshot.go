package maintenance

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// The token's facts, which are part of its stored format. None licenses a write alone.
const (
	// factCordoned says that the node was seen cordoned before the request.
	factCordoned = "cordoned-before"
	// factGuests lists the VMs that were seen on the node, or that the abort has started.
	factGuests = "guests"
	// factWithdrawn is set once the request is, and is a copy of the withdrawal, for the note.
	factWithdrawn = "withdrawn"
	// factEvicted is when a VM was last seen evicted since, and factOutlasted when
	// one was first seen so after Harvester's drain must have ended.
	factEvicted   = "evicted"
	factOutlasted = "outlasted"
)

// withdrawal is what the withdrawal erases from the Node, kept there in the same write.
// It is the abort's licence to go on: a token alone would be only a claim.
type withdrawal struct {
	Token types.UID `json:"token"`
	At    time.Time `json:"at"`
	// Began is when the maintenance most likely did, and Or when else it may have.
	Began time.Time `json:"began"`
	Or    time.Time `json:"or"`
	// Draining means that Harvester's drain had not ended.
	Draining bool `json:"draining,omitempty"`
	// Forced means that the drain was a forced one. That shows only until it has ended.
	Forced bool `json:"forced,omitempty"`
	// Cordoned means that the cordon is not the maintenance's.
	Cordoned bool `json:"cordoned,omitempty"`
	// Uncordoned means that the withdrawal took the maintenance's cordon away.
	Uncordoned bool `json:"uncordoned,omitempty"`
}

func (w withdrawal) String() string {
	text, _ := json.Marshal(w)
	return string(text)
}

// withdrawalOf returns nil if there is none, or an earlier maintenance left it behind.
func withdrawalOf(node *corev1.Node, token types.UID) (*withdrawal, error) {
	text, found := node.Annotations[annotations.MaintenanceWithdrawn]
	if !found {
		return nil, nil
	}
	var w withdrawal
	if err := json.Unmarshal([]byte(text), &w); err != nil {
		return nil, kube.Invalid(kube.Nodes.RefTo(node), fmt.Errorf("annotation %s: %w", annotations.MaintenanceWithdrawn, err))
	}
	if w.Token != token && asked(node) {
		return nil, nil
	}
	return &w, nil
}

func asked(node *corev1.Node) bool {
	return harvester.EnteringMaintenance(node) || harvester.InMaintenance(node)
}

// snapshot is one node's maintenance.
type snapshot struct {
	Options
	// client is for the writes that a plan holds.
	client *kube.Client

	node       *corev1.Node
	withdrawal *withdrawal
	token      types.UID
	facts      map[string]string
	now        time.Time

	vmis []*kubevirt.VMI
	vms  []*kubevirt.VM
	// others is when each other node's maintenance began.
	others map[string]time.Time
	// restoring are the VMs that a restore is under way for.
	restoring []types.NamespacedName
	drain     evacuation.Report
	// migrating means that an evacuation is under way, and could be aborted.
	migrating bool
	// unheld is when KubeVirt last could not clear a mark.
	unheld time.Time
}

func (s *snapshot) withdrawn() bool { return s.withdrawal != nil || s.facts[factWithdrawn] != "" }

// when returns the time in a fact, or zero.
func (s *snapshot) when(fact string) time.Time {
	at, _ := time.Parse(time.RFC3339Nano, s.facts[fact])
	return at
}

// learn adds to the facts what will not show later.
func (s *snapshot) learn() {
	for _, vmi := range s.vmis {
		if !s.withdrawn() && vmi.Status.NodeName == s.node.Name && !s.wasHere(vmi) {
			s.facts[factGuests] += id(vmi) + ","
		}
	}
	if s.withdrawal == nil {
		return
	}
	s.facts[factWithdrawn] = s.withdrawal.String()
	for _, vm := range s.vms {
		if s.restarted(vm) && !s.wasHere(vm) {
			s.facts[factGuests] += id(vm) + ","
		}
	}
	if !s.evicted() {
		return
	}
	// Each change of a fact wakes the step again.
	if s.now.Sub(s.when(factEvicted)) > s.Quiet/4 {
		s.facts[factEvicted] = s.now.Format(time.RFC3339Nano)
	}
	if s.facts[factOutlasted] == "" && s.now.Sub(s.withdrawal.At) > harvester.DrainTimeout+slack {
		s.facts[factOutlasted] = s.now.Format(time.RFC3339Nano)
	}
}

// id is the same for a VM and its VMIs, and short enough for a fact to hold a thousand.
func id(vm metav1.Object) string {
	return fmt.Sprintf("%.6x", sha256.Sum256([]byte(kube.Key(vm).String())))
}

func (s *snapshot) wasHere(vm metav1.Object) bool {
	return strings.Contains(s.facts[factGuests], id(vm))
}

// evicted reports whether a VM on the node has an eviction's mark.
func (s *snapshot) evicted() bool {
	return slices.ContainsFunc(s.vmis, func(vmi *kubevirt.VMI) bool {
		return vmi.Status.NodeName == s.node.Name && vmi.Marked() && !vmi.Ending()
	})
}

// cordonedAt is zero for a node that is not cordoned, or does not say.
func cordonedAt(node *corev1.Node) time.Time {
	for _, taint := range node.Spec.Taints {
		if taint.Key == corev1.TaintNodeUnschedulable && taint.TimeAdded != nil && node.Spec.Unschedulable {
			return taint.TimeAdded.Time
		}
	}
	return cordon(node).At
}

func cordon(node *corev1.Node) harvester.Authorship {
	return harvester.AuthorOf(node, "spec", "unschedulable")
}

// began estimates when Harvester stopped the VMs, which it does just before it cordons.
func began(node *corev1.Node) time.Time {
	if cordon(node).Harvester {
		return cordonedAt(node)
	}
	return requestedAt(node)
}

func requestedAt(node *corev1.Node) time.Time {
	if at := harvester.AuthorOf(node, "metadata", "annotations", harvester.AnnotationDrainRequested).At; !at.IsZero() {
		return at
	}
	return harvester.AuthorOf(node, "metadata", "annotations", harvester.AnnotationMaintainStatus).At
}

// record returns the withdrawal that has been made, or else the one to make.
func (s *snapshot) record() (w withdrawal) {
	if s.withdrawal != nil {
		return *s.withdrawal
	}
	if s.withdrawn() {
		_ = json.Unmarshal([]byte(s.facts[factWithdrawn]), &w)
		return w
	}
	w = withdrawal{Token: s.token, At: s.now, Began: began(s.node), Or: requestedAt(s.node), Draining: harvester.DrainRequested(s.node)}
	_, w.Forced = s.node.Annotations[harvester.AnnotationDrainForced]
	if w.Cordoned = s.node.Spec.Unschedulable && (cordon(s.node).Other || s.facts[factCordoned] != ""); w.Cordoned {
		w.Began, w.Or = w.Or, cordonedAt(s.node)
	}
	w.Uncordoned = s.node.Spec.Unschedulable && !w.Cordoned
	return w
}

func halted(vm *kubevirt.VM) bool {
	return vm.Spec.RunStrategy == "Halted" && vm.DeletionTimestamp == nil
}

// slack is the most that lies between two things that Harvester does at once.
const slack = 30 * time.Second

// booted follows the node's name in the abort's note on a VM, once that has had an instance.
const booted = "/booted"

func (s *snapshot) restarted(vm *kubevirt.VM) bool {
	return strings.TrimSuffix(vm.Annotations[annotations.RestartedFor], booted) == s.node.Name
}

// mayHaveStopped reports whether the VM is halted, and one that this maintenance stops.
// One that the abort has started is not started twice.
func (s *snapshot) mayHaveStopped(vm *kubevirt.VM) bool {
	node, w := vm.Annotations[harvester.AnnotationStoppedFor], s.record()
	_, anothers := s.others[node]
	return halted(vm) && (node == s.node.Name || !anothers && !s.restarted(vm) && (harvester.StopsForMaintenance(vm) || w.Forced || !w.Draining))
}

// stopped reports whether Harvester halted the VM for this maintenance, since that began.
// Where it has left no note, the VM must have been seen on the node, or halted just as this
// maintenance and no other began. A VM that is only suspected is named, and not started.
func (s *snapshot) stopped(vm *kubevirt.VM) (sure, suspected bool) {
	if !s.mayHaveStopped(vm) {
		return false, false
	}
	w, by := s.record(), harvester.AuthorOf(vm, "spec", "runStrategy")
	near := func(at time.Time) bool { return by.At.Sub(at).Abs() <= slack }
	since := func(at time.Time) bool { return !at.IsZero() && by.At.Sub(at) >= -slack }
	noted := vm.Annotations[harvester.AnnotationStoppedFor] == s.node.Name
	switch {
	case by.Other:
		return false, false
	case !since(w.Began) && !since(w.Or):
		// Harvester can leave its note behind.
		return false, noted
	case harvester.OverQuota(vm) || slices.Contains(s.restoring, kube.Key(vm)):
		// It halts a VM for these too.
		return false, false
	case noted || s.wasHere(vm):
		return true, true
	case !vm.CreationTimestamp.Time.Before(by.At):
		// It makes clones halted.
		return false, false
	}
	sure = (harvester.StopsForMaintenance(vm) || w.Forced) && (near(w.Began) || near(w.Or))
	for _, other := range s.others {
		sure = sure && !near(other)
	}
	return sure, true
}
