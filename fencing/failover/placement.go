package failover

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/kubevirt"
	"github.com/belay-k8s/belay/volume"
	"github.com/belay-k8s/belay/volume/longhorn"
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

func (w workload) ref() belay.Ref {
	return belay.Ref{Kind: w.Kind, Namespace: w.Namespace, Name: w.Owner}
}

// withWorkloads adds those of the pods to a copy of the list.
func withWorkloads(known []workload, pods []*corev1.Pod) []workload {
	known = slices.Clone(known)
	for _, pod := range pods {
		w := workload{Namespace: pod.Namespace, Pod: pod.Name}
		if owner := metav1.GetControllerOfNoCopy(pod); owner != nil {
			w.Kind, w.Owner = owner.Kind, owner.Name
		}
		// An ephemeral claim goes with its pod.
		for _, v := range pod.Spec.Volumes {
			if v.PersistentVolumeClaim != nil {
				w.Claims = append(w.Claims, v.PersistentVolumeClaim.ClaimName)
			}
		}
		listed := slices.ContainsFunc(known, func(k workload) bool { return k.Namespace == w.Namespace && k.Pod == w.Pod })
		if !listed && (w.isVM() || len(w.Claims) > 0) {
			known = append(known, w)
		}
	}
	return known
}

// placement is where the workloads are now.
type placement struct {
	// stranded are the VMIs that KubeVirt still shows on the node.
	stranded []belay.Ref
	// restarts says, by namespace and pod, whether a replacement is to come.
	restarts map[types.NamespacedName]bool
	// users and volumes are by claim; attached is by VolumeAttachment's name.
	users    map[types.NamespacedName][]*corev1.Pod
	volumes  map[types.NamespacedName]volume.Volume
	attached map[string]bool
	longhorn map[string]longhorn.State
}

// blockers returns what is missing for each claim to be attached where a pod now
// wants it, or, if none does and none will, to have left the node.
func (p *placement) blockers(node string, workloads []workload) []belay.Blocker {
	var blockers []belay.Blocker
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
	state, isLonghorn := p.longhorn[v.Handle]
	isLonghorn = isLonghorn && v.Driver == longhorn.Driver
	var blockers []belay.Blocker
	if p.restarts[types.NamespacedName{Namespace: w.Namespace, Name: w.Pod}] {
		blockers = pending(w.ref(), "No pod on another node uses claim %s yet.", claim.Name)
	} else if isLonghorn {
		blockers = state.Detached(node)
	}
	for _, pod := range p.users[claim] {
		at := pod.Spec.NodeName
		// A driver that needs no attachment shows only in the pod's running.
		attached, exists := p.attached[v.AttachmentName(at)]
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
