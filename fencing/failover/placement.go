package failover

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// workload is a force-deleted launcher, or a pod with claims.
type workload struct {
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	// Kind and Owner name the pod's controller, if it has one.
	Kind   string   `json:"kind,omitempty"`
	Owner  string   `json:"owner,omitempty"`
	Claims []string `json:"claims,omitempty"`
}

func (w workload) isVM() bool { return w.Kind == kubevirt.VMIs.Kind }

func (w workload) key() types.NamespacedName {
	return types.NamespacedName{Namespace: w.Namespace, Name: w.Pod}
}

func (w workload) ref() belay.Ref {
	return belay.Ref{Kind: w.Kind, Namespace: w.Namespace, Name: w.Owner}
}

// The notes are one ConfigMap, which holds 1 MiB. One namespace cannot fill them.
const maxNamespaceBytes, maxWorkloadBytes = 128 << 10, 512 << 10

// workloadOf leaves out the names that no object can have, which a pod may hold.
func workloadOf(pod *corev1.Pod) workload {
	valid := func(name string) bool { return len(validation.IsDNS1123Subdomain(name)) == 0 }
	w := workload{Namespace: pod.Namespace, Pod: pod.Name}
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && valid(strings.ToLower(owner.Kind)) && valid(owner.Name) {
		w.Kind, w.Owner = owner.Kind, owner.Name
	}
	// An ephemeral claim goes with its pod.
	for _, v := range pod.Spec.Volumes {
		if v.PersistentVolumeClaim != nil && valid(v.PersistentVolumeClaim.ClaimName) {
			w.Claims = append(w.Claims, v.PersistentVolumeClaim.ClaimName)
		}
	}
	return w
}

// addWorkloads adds those of the pods that fit.
func (j *journal) addWorkloads(pods []*corev1.Pod) {
	total, used := 0, map[string]int{}
	listed := map[types.NamespacedName]bool{}
	charge := func(w workload) {
		total, used[w.Namespace] = total+sizeOf(w), used[w.Namespace]+sizeOf(w)
		listed[w.key()] = true
	}
	for _, w := range j.Workloads {
		charge(w)
	}
	for _, pod := range pods {
		switch w := workloadOf(pod); {
		case listed[w.key()] || !w.isVM() && len(w.Claims) == 0:
		case used[w.Namespace]+sizeOf(w) > maxNamespaceBytes || total+sizeOf(w) > maxWorkloadBytes:
			j.Unlisted = true
		default:
			charge(w)
			j.Workloads = append(slices.Clip(j.Workloads), w)
		}
	}
}

// placement is where the workloads are now.
type placement struct {
	// stranded are the VMIs that KubeVirt still shows on the node.
	stranded []belay.Ref
	// halted is what keeps the verification from ending until a person acts.
	halted []belay.Blocker
	// confined warns of the claims whose data is only on the node.
	confined []belay.Blocker
	// restarts says, by namespace and pod, whether a replacement is to come.
	restarts map[types.NamespacedName]bool
	// users and volumes are by claim; attached is by VolumeAttachment's name.
	users    map[types.NamespacedName][]*corev1.Pod
	volumes  map[types.NamespacedName]volume.Volume
	attached map[string]bool
	longhorn map[volume.Volume]longhorn.State
}

// blockers returns what is missing for each claim to be attached where a pod now
// wants it, or, if none does and none will, to have left the node.
func (p *placement) blockers(node string, workloads []workload) []belay.Blocker {
	blockers := slices.Clone(p.halted)
	for _, vmi := range p.stranded {
		blockers = append(blockers, belay.Blocker{
			Reason: ReasonVMIRemains, Object: vmi,
			Message: "KubeVirt still shows the VMI on node " + node + ".", Remedy: "Wait a moment. If it lasts, check virt-controller.",
		})
	}
	for _, w := range workloads {
		for _, name := range w.Claims {
			blockers = append(blockers, p.claimBlockers(node, w, types.NamespacedName{Namespace: w.Namespace, Name: name})...)
		}
	}
	return blockers
}

func (p *placement) claimBlockers(node string, w workload, claim types.NamespacedName) []belay.Blocker {
	v, isCSI := p.volumes[claim]
	if !isCSI {
		return nil
	}
	pending := func(object belay.Ref, format string, args ...any) []belay.Blocker {
		return []belay.Blocker{{
			Reason: ReasonReplacementPending, Object: object, Message: fmt.Sprintf(format, args...),
			Remedy: "Wait a moment. If it lasts, check its events, and that another node has room for it.",
		}}
	}
	state, isLonghorn := p.longhorn[v]
	isLonghorn = isLonghorn && v.Driver == longhorn.Driver
	var blockers []belay.Blocker
	if p.restarts[w.key()] {
		blockers = pending(w.ref(), "No pod on another node uses claim %s yet.", claim.Name)
	} else if isLonghorn {
		blockers = state.Detached(node)
	}
	for _, pod := range p.users[claim] {
		at := pod.Spec.NodeName
		// A driver that needs no attachment shows only in the pod's running.
		attached, exists := p.attached[kube.AttachmentName(v.Driver, v.Handle, at)]
		switch {
		case !attached && (exists || pod.Status.Phase != corev1.PodRunning):
			blockers = pending(kube.Pods.RefTo(pod), "Claim %s is not attached to node %s yet.", claim.Name, at)
		case isLonghorn:
			blockers = state.AttachedOnlyTo(at)
		default:
			blockers = nil
		}
		if len(blockers) == 0 {
			break
		}
	}
	return blockers
}

// confine expects no replacement for a workload that has a claim which cannot leave the node.
func (p *placement) confine(node string, workloads []workload, pinned map[types.NamespacedName]bool) {
	for _, w := range workloads {
		for _, name := range w.Claims {
			claim := types.NamespacedName{Namespace: w.Namespace, Name: name}
			if !pinned[claim] && !p.longhorn[p.volumes[claim]].StrictLocal {
				continue
			}
			// A replacement may be scheduled, but never gets the volume.
			p.restarts[w.key()] = false
			for _, name := range w.Claims {
				delete(p.users, types.NamespacedName{Namespace: w.Namespace, Name: name})
			}
			p.confined = append(p.confined, belay.Blocker{
				Reason: ReasonDataOnNode, Object: kube.Claims.Ref(w.Namespace, name),
				Message: fmt.Sprintf("The data of claim %s is only on node %s, so its workload cannot run elsewhere.", claim, node),
				Remedy:  "Bring the node back, or restore the volume from a backup.",
			})
		}
	}
}

// pinnedTo reports whether each term of the volume's node affinity names just that node.
func pinnedTo(pv *corev1.PersistentVolume, node string) bool {
	if pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil {
		return false
	}
	return !slices.ContainsFunc(pv.Spec.NodeAffinity.Required.NodeSelectorTerms, func(term corev1.NodeSelectorTerm) bool {
		return !slices.ContainsFunc(slices.Concat(term.MatchExpressions, term.MatchFields), func(r corev1.NodeSelectorRequirement) bool {
			return r.Operator == corev1.NodeSelectorOpIn && slices.Equal(r.Values, []string{node})
		})
	})
}

func unverifiable(node belay.Ref, err error) belay.Blocker {
	if blocker, lasting := kube.BlockerFor(err); lasting {
		return blocker
	}
	return belay.Blocker{
		Reason: ReasonReplacementPending, Object: node,
		Message: fmt.Sprintf("Where its workloads are cannot be read: %v.", err), Remedy: "Wait a moment. If it lasts, check the API server.",
	}
}
