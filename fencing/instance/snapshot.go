package instance

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/internal/remedy"
	"github.com/belay-k8s/belay/fencing/internal/smbios"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// These views differ from package kubevirt's in holding the firmware's UUID.
var (
	vms  = kube.Resource[vm]{GVR: kubevirt.VMs.GVR, Kind: kubevirt.VMs.Kind}
	vmis = kube.Resource[vmi]{GVR: kubevirt.VMIs.GVR, Kind: kubevirt.VMIs.Kind}
)

type hardware struct {
	Domain struct {
		Firmware struct {
			UUID string `json:"uuid"`
		} `json:"firmware"`
	} `json:"domain"`
}

type vm struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Running     *bool  `json:"running"`
		RunStrategy string `json:"runStrategy"`
		Template    struct {
			Spec hardware `json:"spec"`
		} `json:"template"`
	} `json:"spec"`
}

func (v *vm) strategy() string {
	if v.Spec.Running != nil && *v.Spec.Running {
		return "Always"
	}
	return cmp.Or(v.Spec.RunStrategy, halted)
}

type vmi struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              hardware           `json:"spec"`
	Status            kubevirt.VMIStatus `json:"status"`
}

func (v *vmi) final() bool { return (&kubevirt.VMI{Status: v.Status}).Final() }

// vmID is a provider ID: a VM's UID or its name.
type vmID struct {
	uid  types.UID
	name string
}

func parseID(node *corev1.Node) (vmID, bool) {
	switch scheme, id, _ := strings.Cut(node.Spec.ProviderID, "://"); {
	case id == "" || strings.Contains(id, "/"):
	case scheme == "harvester":
		return vmID{uid: types.UID(id)}, true
	case scheme == "kubevirt":
		return vmID{name: id}, true
	}
	return vmID{}, false
}

func (id vmID) names(v *vm) bool { return v.UID == id.uid || v.Name == id.name }

// snapshot is what the infrastructure cluster has of one node.
type snapshot struct {
	all []*vm
	// vm and vmi may each be nil.
	vm  *vm
	vmi *vmi
	// launchers have not stopped, and may hold the node's guest.
	launchers []*corev1.Pod
}

func newSnapshot(node *corev1.Node, allVMs []*vm, allVMIs []*vmi, pods []*corev1.Pod) (*snapshot, error) {
	id, _ := parseID(node)
	s := &snapshot{all: allVMs, vm: find(allVMs, id.names)}
	if s.vm != nil {
		s.vmi = find(allVMIs, func(v *vmi) bool { return v.Name == s.vm.Name })
	} else {
		name := cmp.Or(id.name, node.Name)
		isNode := func(v metav1.Object, h hardware) bool {
			uuid := h.Domain.Firmware.UUID
			return v.GetName() == name || uuid != "" && strings.EqualFold(uuid, node.Status.NodeInfo.SystemUUID)
		}
		// A provider ID never changes, so a node outlives the UID of a VM that is restored.
		if heir := find(allVMs, func(v *vm) bool { return isNode(v, v.Spec.Template.Spec) }); heir != nil {
			return nil, fmt.Errorf("%w: %s looks like the node's, but has the UID %s", evidence.ErrWrongMachine, vms.RefTo(heir), heir.UID)
		}
		s.vmi = find(allVMIs, func(v *vmi) bool {
			return isNode(v, v.Spec) || id.uid != "" && kubevirt.ControllerUID(v) == id.uid
		})
	}
	for _, pod := range pods {
		if pod.Spec.NodeName != "" && !kube.PodStopped(pod) && s.mayHold(pod, allVMIs) {
			s.launchers = append(s.launchers, pod)
		}
	}
	return s, nil
}

func find[T any](items []*T, match func(*T) bool) *T {
	if i := slices.IndexFunc(items, match); i >= 0 {
		return items[i]
	}
	return nil
}

// mayHold reports whether a launcher may be the node's. With the VM deleted its
// name is not certain, so any launcher counts that no other VMI accounts for.
func (s *snapshot) mayHold(pod *corev1.Pod, allVMIs []*vmi) bool {
	owner := metav1.GetControllerOf(pod)
	if s.vm != nil {
		return owner != nil && owner.Kind == vmis.Kind && owner.Name == s.vm.Name
	}
	return owner == nil || !slices.ContainsFunc(allVMIs, func(v *vmi) bool { return v != s.vmi && v.UID == owner.UID })
}

func (s *snapshot) hasVMOf(node *corev1.Node) bool {
	id, ok := parseID(node)
	found := find(s.all, id.names)
	return ok && found != nil && fencing.Target{Node: node}.CheckUUID(found.Spec.Template.Spec.Domain.Firmware.UUID) == nil
}

// checkOwner refuses a VM that the node only claims. Whoever registers a Node
// chooses its provider ID and its UUID.
func (s *snapshot) checkOwner(node *corev1.Node, siblings []*corev1.Node, own labels.Set) error {
	refuse := func(why, how string) error {
		return remedy.With(fmt.Errorf("%w: %s %s", evidence.ErrWrongMachine, vms.RefTo(s.vm), why), how)
	}
	switch uuid := s.systemUUID(); {
	case !own.AsSelector().Matches(labels.Set(s.vm.Labels)):
		return refuse("lacks the labels "+own.String(), "If the VM is this node's, give it those labels.")
	case len(own) == 0 && (!smbios.Same(uuid, node.Status.NodeInfo.SystemUUID) || nameBased(uuid)):
		return refuse("has no random firmware UUID that the node reports too", "Give the fencer the labels of this cluster's VMs, as vmLabels or KubeVirtOptions.VMs.")
	}
	for _, sibling := range siblings {
		if id, ok := parseID(sibling); ok && id.names(s.vm) && sibling.Name != node.Name && !node.CreationTimestamp.Before(&sibling.CreationTimestamp) {
			return refuse("is already that of node "+sibling.Name, "Delete whichever of the two Nodes is not the VM's.")
		}
	}
	return nil
}

// nameBased reports whether a UUID is of version 5, which follows from a name.
func nameBased(uuid string) bool {
	fields := strings.Split(uuid, "-")
	return len(fields) > 2 && strings.HasPrefix(fields[2], "5")
}

func (s *snapshot) systemUUID() string {
	switch {
	case s.vmi != nil:
		return s.vmi.Spec.Domain.Firmware.UUID
	case s.vm != nil:
		return s.vm.Spec.Template.Spec.Domain.Firmware.UUID
	}
	return ""
}

// running returns the instance if its VMI has not ended.
func (s *snapshot) running() (Instance, bool) {
	if s.vmi == nil || s.vmi.final() {
		return Instance{}, false
	}
	return Instance{State: s.liveState(), SystemUUID: s.systemUUID(), Detail: fmt.Sprintf("%s has not ended", vmis.RefTo(s.vmi))}, true
}

// liveState is Stopping only when Stop has nothing left to do.
func (s *snapshot) liveState() fencing.State {
	spared := slices.ContainsFunc(s.launchers, func(pod *corev1.Pod) bool { return !beingKilled(pod) })
	if s.vm != nil && (s.vm.strategy() != halted || spared) {
		return fencing.Running
	}
	return fencing.Stopping
}

func (s *snapshot) launcherHosts() []string {
	var hosts []string
	for _, pod := range s.launchers {
		hosts = append(hosts, pod.Spec.NodeName)
	}
	return kubevirt.SortedNames(hosts)
}

// started is when the youngest launcher on the host was made, or zero.
func (s *snapshot) started(host string) (last time.Time) {
	for _, pod := range s.launchers {
		if pod.Spec.NodeName == host && pod.CreationTimestamp.After(last) {
			last = pod.CreationTimestamp.Time
		}
	}
	return last
}

func beingKilled(pod *corev1.Pod) bool {
	return pod.DeletionGracePeriodSeconds != nil && *pod.DeletionGracePeriodSeconds <= 1
}

// doubt is a host that may still run the guest unless it is fenced.
type doubt struct {
	host   string
	state  fencing.State
	detail string
}

// doubts returns what stands against a VMI's having ended.
func (s *snapshot) doubts(hosts []*corev1.Node) []doubt {
	var doubts []doubt
	for _, pod := range s.launchers {
		doubts = append(doubts, doubt{pod.Spec.NodeName, s.liveState(), fmt.Sprintf("%s has not stopped", kube.Pods.RefTo(pod))})
	}
	var suspects []string
	if s.vm != nil {
		suspects = strings.Split(s.vm.Annotations[annotationHosts], ",")
	}
	if s.vmi != nil && s.vmi.Status.NodeName != "" {
		suspects = append(suspects, s.vmi.Status.NodeName)
		if migration := s.vmi.Status.MigrationState; migration != nil {
			suspects = append(suspects, migration.TargetNode)
		}
	} else {
		for _, host := range hosts {
			suspects = append(suspects, host.Name)
		}
	}
	for _, name := range kubevirt.SortedNames(suspects) {
		if !kube.NodeReady(find(hosts, func(host *corev1.Node) bool { return host.Name == name })) {
			doubts = append(doubts, doubt{name, fencing.Unknown, fmt.Sprintf("the host %s may still run the VM: it is neither Ready nor fenced", name)})
		}
	}
	return doubts
}
