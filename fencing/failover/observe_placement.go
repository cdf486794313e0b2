package failover

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

func newPlacement() *placement {
	return &placement{
		restarts: map[types.NamespacedName]bool{}, users: map[types.NamespacedName][]*corev1.Pod{},
		volumes: map[types.NamespacedName]volume.Volume{}, attached: map[string]bool{},
	}
}

func (c *Controller) readPlacement(ctx context.Context, node string, workloads []workload) (*placement, error) {
	p := newPlacement()
	if len(workloads) == 0 {
		return p, nil
	}
	byNamespace := map[string][]workload{}
	var namespaces []string
	for _, w := range workloads {
		byNamespace[w.Namespace], namespaces = append(byNamespace[w.Namespace], w), append(namespaces, w.Namespace)
	}
	parts, err := kube.Each(kubevirt.SortedNames(namespaces), func(namespace string) (*placement, error) {
		part := newPlacement()
		return part, errors.Join(c.readUsers(ctx, part, node, namespace), c.readOwners(ctx, part, node, namespace, byNamespace[namespace]))
	})
	if err != nil {
		return nil, err
	}
	for _, part := range parts {
		p.stranded, p.halted = append(p.stranded, part.stranded...), append(p.halted, part.halted...)
		maps.Copy(p.restarts, part.restarts)
		maps.Copy(p.users, part.users)
	}
	return p, c.readVolumes(ctx, p, node, workloads)
}

func (c *Controller) readUsers(ctx context.Context, p *placement, node, namespace string) error {
	pods, err := kube.Pods.List(ctx, c.client, namespace, kube.All)
	for _, pod := range pods {
		if at := pod.Spec.NodeName; at != "" && at != node && !kube.PodStopped(pod) {
			for _, name := range kube.PodClaims(pod) {
				claim := types.NamespacedName{Namespace: namespace, Name: name}
				p.users[claim] = append(p.users[claim], pod)
			}
		}
	}
	return err
}

func (c *Controller) readOwners(ctx context.Context, p *placement, node, namespace string, workloads []workload) error {
	restartingVMs := map[string]bool{}
	if slices.ContainsFunc(workloads, workload.isVM) {
		vms, err := kubevirt.VMs.List(ctx, c.client, namespace, kube.All)
		if kube.UnlessAbsent(err) != nil {
			return err
		}
		for _, vm := range vms {
			if manual := guest.ManualRecovery(vm); manual != nil {
				if slices.ContainsFunc(workloads, func(w workload) bool { return w.isVM() && w.Owner == vm.Name }) {
					p.halted = append(p.halted, manual...)
				}
				continue
			}
			restartingVMs[vm.Name] = vm.DeletionTimestamp == nil &&
				(vm.Spec.Running != nil && *vm.Spec.Running || vm.Spec.RunStrategy == "Always" || vm.Spec.RunStrategy == "RerunOnFailure")
		}
		vmis, err := kubevirt.VMIs.List(ctx, c.client, namespace, kube.All)
		if kube.UnlessAbsent(err) != nil {
			return err
		}
		for _, vmi := range vmis {
			if vmi.Status.NodeName == node && !vmi.Final() {
				p.stranded = append(p.stranded, kubevirt.VMIs.RefTo(vmi))
			}
		}
	}
	for _, w := range workloads {
		scaled, err := c.stillScaled(ctx, w)
		if err != nil {
			return err
		}
		p.restarts[w.key()] = scaled || w.isVM() && restartingVMs[w.Owner]
	}
	return nil
}

// scalable is a StatefulSet or a ReplicaSet.
type scalable struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Replicas int `json:"replicas"`
		Ordinals struct {
			Start int `json:"start"`
		} `json:"ordinals"`
	} `json:"spec"`
}

var scalables = map[string]kube.Resource[scalable]{
	"StatefulSet": {GVR: appsv1.SchemeGroupVersion.WithResource("statefulsets"), Kind: "StatefulSet"},
	"ReplicaSet":  {GVR: appsv1.SchemeGroupVersion.WithResource("replicasets"), Kind: "ReplicaSet"},
}

// stillScaled reports whether a StatefulSet or ReplicaSet will replace the pod.
func (c *Controller) stillScaled(ctx context.Context, w workload) (bool, error) {
	resource, ok := scalables[w.Kind]
	if !ok {
		return false, nil
	}
	set, err := resource.Get(ctx, c.client, w.Namespace, w.Owner)
	if set == nil || set.DeletionTimestamp != nil {
		return false, err
	}
	ordinal, err := strconv.Atoi(strings.TrimPrefix(w.Pod, w.Owner+"-"))
	if w.Kind != "StatefulSet" || err != nil {
		return set.Spec.Replicas > 0, nil
	}
	return ordinal >= set.Spec.Ordinals.Start && ordinal < set.Spec.Ordinals.Start+set.Spec.Replicas, nil
}

func (c *Controller) readVolumes(ctx context.Context, p *placement, node string, workloads []workload) error {
	pvs, err := kube.Volumes.List(ctx, c.client, "", kube.All)
	if err != nil {
		return err
	}
	pinned := map[types.NamespacedName]bool{}
	// In these phases, a volume names an earlier claim or one to come.
	unbound := []corev1.PersistentVolumePhase{corev1.VolumeReleased, corev1.VolumeFailed, corev1.VolumeAvailable}
	for _, pv := range pvs {
		if claim := pv.Spec.ClaimRef; claim != nil && !slices.Contains(unbound, pv.Status.Phase) {
			pinned[types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name}] = pinnedTo(pv, node)
			if v, isCSI := volume.FromPV(pv); isCSI {
				p.volumes[v.Claim] = v
			}
		}
	}
	attachments, err := kube.Attachments.List(ctx, c.client, "", kube.All)
	if err != nil {
		return err
	}
	for _, a := range attachments {
		p.attached[a.Name] = a.Status.Attached && a.DeletionTimestamp == nil
	}
	var wanted []volume.Volume
	for _, w := range workloads {
		for _, name := range w.Claims {
			wanted = append(wanted, p.volumes[types.NamespacedName{Namespace: w.Namespace, Name: name}])
		}
	}
	p.longhorn, err = c.longhorn.ReadVolumes(ctx, wanted...)
	p.confine(node, workloads, pinned)
	return err
}
