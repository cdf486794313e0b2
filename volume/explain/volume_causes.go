package explain

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

// persistentFaults are the faults of a volume that are findings even while nothing waits for it.
var persistentFaults = []belay.Reason{
	volume.ReasonOrphaned, volume.ReasonNodeGone, volume.ReasonNotPublished, volume.ReasonDiskUnmounted, volume.ReasonPVMissing,
	volume.ReasonBackendVolumeMissing, longhorn.ReasonTwoActiveEngines, longhorn.ReasonMigrationLeftover, longhorn.ReasonMigrationStalled,
}

// toCauses turns the blockers of packages volume and longhorn into causes.
func (s *snapshot) toCauses(blockers []belay.Blocker) (causes []cause) {
	for _, b := range blockers {
		switch b.Reason {
		case belay.ReasonFencingRequired, volume.ReasonTaintMissing, longhorn.ReasonManagerDown:
			causes = append(causes, first(s.nodeCauses(b.Object.Name), causesOf(fault, b))...)
		case volume.ReasonAttachFailing, volume.ReasonDetachFailing, longhorn.ReasonNotServing:
			causes = append(causes, causesOf(symptom, b)...)
		case volume.ReasonPluginMissing, volume.ReasonClaimMissing:
			causes = append(causes, causesOf(fault, b)...)
		case longhorn.ReasonForeignTicket, longhorn.ReasonRebuilding, volume.ReasonClaimInUse:
			// These hold up only some waits, which look for them.
		default:
			if slices.Contains(persistentFaults, b.Reason) {
				causes = append(causes, causesOf(fault, b)...)
			} else {
				causes = append(causes, causesOf(waiting, b)...)
			}
		}
	}
	return causes
}

func waitsForClaim(pod *corev1.Pod) bool {
	return strings.Contains(podCondition(pod, corev1.PodScheduled).Message, "unbound immediate PersistentVolumeClaims")
}

// arrivalCauses says why a pod on the node, or on none yet, cannot have the volume.
func (s *snapshot) arrivalCauses(r volume.Report, node string) []cause {
	if r.Claim.State == volume.ClaimUnbound {
		return s.unboundCauses(r)
	}
	if r.Claim.Object != nil && r.Claim.Object.DeletionTimestamp != nil {
		return because(fault, volume.ReasonClaimInUse, subjectOf(r), "The claim is being deleted, so no new pod can use it.",
			"Save its data from a pod that still has it, or restore a backup. Then stop its workloads, and give them another claim.")
	}
	state, isLonghorn := r.Backend.(longhorn.State)
	if node != "" && s.volumeDetail(state).Status.Standby {
		return because(fault, ReasonReportsError, state.Ref(), "It is a disaster recovery volume, which no workload can use.", "Activate it in Longhorn's UI.")
	}
	causes := s.toCauses(slices.Concat(r.ClaimBlockers(), r.BlockersOn(node)))
	if len(causes) == 0 {
		// It is attached, so the rest of the volume's troubles are not this pod's.
		return deepest(s.pluginCauses(r, node), s.serviceCauses(r), s.hostCauses(state, node))
	}
	for _, other := range r.Attachments {
		if other.Node == node || state.Shared || r.Shared && !isLonghorn {
			continue
		}
		causes = append(causes, s.toCauses(r.BlockersOn(other.Node))...)
		if !r.Shared && len(other.Pods) > 0 && !other.Leaving && other.NodeReady {
			causes = append(causes, causesOf(fault, other.Blockers()...)...)
		}
	}
	if isLonghorn {
		if state.CurrentNode != "" && state.CurrentNode != node && !state.Shared {
			causes = append(causes, causesOf(working, state.Rebuilds()...)...)
		}
		for _, t := range state.Tickets {
			if t.FrontendDisabled || t.Node != node && !state.Shared && len(state.Published()) < 2 {
				causes = append(causes, s.ticketCauses(state, t)...)
			}
		}
	}
	return deepest(causes, s.controlCauses(r), s.serviceCauses(r), s.hostCauses(state, node), s.instanceManagerCauses(state, node))
}

// departureCauses says why a volume that no pod wants has not left the node.
func (s *snapshot) departureCauses(r volume.Report, node string) []cause {
	causes := s.toCauses(r.BlockersOn(node))
	if a, _ := r.On(node); len(causes) == 0 || a.InUse && !a.Deleting() {
		return deepest(causes, s.pluginCauses(r, node))
	}
	return deepest(causes, faults(s.controlCauses(r)))
}

// controlCauses are what keeps the storage from attaching and detaching.
func (s *snapshot) controlCauses(r volume.Report) []cause {
	if r.Backend == nil {
		return nil
	}
	return slices.Concat(s.toCauses(r.Backend.Diagnose()), s.sidecarCauses(r.Volume.Driver, "csi-attacher"))
}

func (s *snapshot) sidecarCauses(driver, name string) []cause {
	if driver != longhorn.Driver {
		return nil
	}
	return s.componentCauses(s.client.LonghornNamespace, lh.LabelApp, name, "")
}

// pluginCauses says why nothing can mount or unmount the volume on the node.
func (s *snapshot) pluginCauses(r volume.Report, node string) []cause {
	a, found := r.On(node)
	if !found {
		return nil
	}
	var down []cause
	if r.Volume.Driver == longhorn.Driver {
		down = s.componentCauses(s.client.LonghornNamespace, lh.LabelApp, "longhorn-csi-plugin", node)
	}
	if len(down) > 0 || !a.PluginMissing {
		return down
	}
	return because(fault, volume.ReasonPluginMissing, kube.Nodes.Ref("", node),
		fmt.Sprintf("The node plugin of driver %s is not registered, so nothing can mount or unmount its volumes.", r.Volume.Driver),
		"Bring the plugin's pod back. If a taint keeps it off the node, remove the taint or let the plugin tolerate it.")
}

func (s *snapshot) unboundCauses(r volume.Report) []cause {
	pvc := r.Claim.Object
	var provisioner []cause
	if detail[claimDetail](s, kube.Claims, pvc.Namespace, pvc.Name).Metadata.Annotations.Provisioner == longhorn.Driver {
		provisioner = s.sidecarCauses(longhorn.Driver, "csi-provisioner")
	}
	// A populator, such as CDI's importer, fills another claim first.
	var filling []cause
	if source := pvc.Spec.DataSourceRef; source != nil && source.Kind != "PersistentVolumeClaim" && source.Kind != "VolumeSnapshot" {
		filling = busy
	} else if source != nil && source.Kind == "VolumeSnapshot" {
		filling = s.sourceCauses(pvc.Namespace, source.Name)
	}
	return first(provisioner, faults(filling), s.warningOn(subjectOf(r), pvc, pvc.CreationTimestamp.Time), filling, causesOf(waiting, r.ClaimBlockers()...))
}

// volumeCauses returns what is stuck about a volume itself. Pods that wait for it ask for themselves.
func (s *snapshot) volumeCauses(r volume.Report) (causes []cause) {
	blockers := s.blockersOf(r)
	broken := slices.Concat(s.toCauses(s.confirmed(r, blockers)), faults(s.serviceCauses(r)))
	if len(broken) > 0 {
		causes = dated(s.lastFlux(r), broken)
	}
	if !s.seesUsers(r) {
		return causes
	}
	for _, a := range r.Attachments {
		switch {
		case len(blockers) == 0 || len(a.Pods) > 0 && !a.Deleting():
		case a.Deleting():
			causes = append(causes, dated(deletedAt(a.Object), s.departureCauses(r, a.Node))...)
		default:
			causes = append(causes, dated(s.unusedSince(r, a), slices.DeleteFunc(s.departureCauses(r, a.Node), func(c cause) bool {
				return slices.Contains(persistentFaults, c.Reason) // Those count only once confirmed.
			}))...)
		}
	}
	return slices.Concat(causes, s.deletionCauses(r), s.resizeCauses(r))
}

// confirmed returns the standing faults that a second look at the backend also shows. An
// attach or a detach that ends between two lists looks like several of them.
func (s *snapshot) confirmed(r volume.Report, blockers []belay.Blocker) []belay.Blocker {
	suspect := slices.DeleteFunc(slices.Clone(blockers), func(b belay.Blocker) bool { return !slices.Contains(persistentFaults, b.Reason) })
	if len(suspect) == 0 || r.Volume.Driver != longhorn.Driver || r.Backend == nil && !r.BackendMissing {
		return suspect
	}
	states, err := s.longhorn.Observe(kube.WithSource(s.ctx, readAgain{s}), r.Volume.Handle)
	if !s.known(err) {
		return suspect
	}
	r.Backend = states[r.Volume.Handle]
	r.BackendMissing = r.Backend == nil
	later := s.blockersOf(r)
	return slices.DeleteFunc(suspect, func(b belay.Blocker) bool { return !slices.Contains(later, b) })
}

// readAgain reads a volume and its tickets again, by name. The rest would take lists.
type readAgain struct{ *snapshot }

func (l readAgain) Find(ctx context.Context, kind kube.Kind, namespace string, filter kube.Filter) ([]metav1.Object, bool, error) {
	if filter.Field == kube.Name {
		return nil, false, nil
	}
	return l.snapshot.Find(ctx, kind, namespace, filter)
}

// lastFlux is when a pod, an attachment or an engine of the volume last began to come or go.
func (s *snapshot) lastFlux(r volume.Report) (last time.Time) {
	for _, user := range r.Users {
		if pod := s.pod(user.Pod); pod != nil {
			last = latest(last, lastChange(pod))
		}
	}
	for _, a := range r.Attachments {
		if a.Object != nil {
			last = latest(last, deletedAt(a.Object))
		}
	}
	if state, isLonghorn := r.Backend.(longhorn.State); isLonghorn {
		for _, e := range all(s, lh.Engines, state.Namespace, kube.Label(lh.LabelVolume, state.Name)) {
			last = latest(last, deletedAt(e))
		}
	}
	return last
}

// pod reads through the namespace's list, which is all that the right to explain covers.
func (s *snapshot) pod(ref belay.Ref) *corev1.Pod {
	if _, known := s.podsListed[ref.Namespace]; !known {
		_, s.podsListed[ref.Namespace] = list(s, kube.Pods, ref.Namespace, kube.All)
	}
	if !s.podsListed[ref.Namespace] {
		return nil
	}
	return named(s, kube.Pods, ref.Namespace, ref.Name)
}

// unusedSince is a time by which the last pod on the node had let go of the volume, or
// zero. A pod that has gone leaves none, so it is read from what came after.
func (s *snapshot) unusedSince(r volume.Report, a volume.Attachment) time.Time {
	state, _ := r.Backend.(longhorn.State)
	last := detail[lh.VolumeDetail](s, lh.Volumes, state.Namespace, state.Name).Status.Kubernetes.LastPodLeft.Time()
	for _, user := range r.Users {
		pod := s.pod(user.Pod)
		if pod == nil || user.Stopped || state.Shared || state.Name == "" && r.Shared {
			continue
		}
		last = latest(last, startedAt(pod))
		if vmi := named(s, kubevirt.VMIs, pod.Namespace, vmiOf(pod)); vmi != nil {
			last = latest(last, lastMove(vmi))
		}
	}
	if a.Object == nil {
		// Kubernetes has let go, and the tickets say when.
		last = latest(last, extraOf(s, lh.Attachments, state.Namespace, state.Name).written)
	}
	if last.IsZero() {
		return last
	}
	if a.Object != nil && len(r.Users) > 0 {
		last = latest(last, a.Object.CreationTimestamp.Time)
	}
	return latest(last, s.lastFlux(r))
}

// deletionCauses follows a deleted claim, PersistentVolume or Longhorn volume.
func (s *snapshot) deletionCauses(r volume.Report) []cause {
	if pvc := r.Claim.Object; pvc != nil && pvc.DeletionTimestamp != nil {
		var users []cause
		for _, b := range r.ClaimBlockers() {
			if b.Reason != volume.ReasonClaimInUse {
				continue
			}
			if pod := s.pod(b.Object); pod != nil && pod.DeletionTimestamp != nil {
				users = append(users, s.podCauses(pod)...)
			} else {
				users = append(users, causesOf(fault, b)...)
			}
		}
		return dated(deletedAt(pvc), first(users, held(subjectOf(r), pvc)))
	}
	if state, _ := r.Backend.(longhorn.State); state.Deleting {
		if object := named(s, lh.Volumes, state.Namespace, state.Name); object != nil {
			return dated(deletedAt(object), first(faults(s.controlCauses(r)), held(state.Ref(), object)))
		}
	}
	pv := named(s, kube.Volumes, "", r.Volume.PV)
	if pv != nil && pv.Status.Phase == corev1.VolumeFailed {
		return because(fault, ReasonReportsError, kube.Volumes.RefTo(pv), fmt.Sprintf("It cannot be reclaimed: %q.", pv.Status.Message), "Clear what that names. Then delete it and its storage.")
	}
	if pv != nil && pv.DeletionTimestamp != nil {
		if r.Claim.Object != nil {
			return dated(deletedAt(pv), because(fault, reasonVolumeBound, kube.Volumes.RefTo(pv),
				fmt.Sprintf("It was deleted while %s is bound to it.", subjectOf(r)), "Delete the claim too if its data should go. Otherwise back the data up: a deletion cannot be taken back."))
		}
		return dated(deletedAt(pv), first(s.sidecarCauses(r.Volume.Driver, "csi-provisioner"), held(kube.Volumes.RefTo(pv), pv)))
	}
	return nil
}

// resizeCauses reads a claim's conditions. FileSystemResizePending only waits for a pod.
func (s *snapshot) resizeCauses(r volume.Report) (causes []cause) {
	pvc := r.Claim.Object
	if pvc == nil {
		return nil
	}
	for _, c := range pvc.Status.Conditions {
		var found []cause
		switch {
		case c.Status != corev1.ConditionTrue:
		case strings.HasSuffix(string(c.Type), "Error"):
			found = because(symptom, ReasonReportsError, subjectOf(r), fmt.Sprintf("It has the condition %s: %q.", c.Type, c.Message), "Clear what that names; it is retried.")
		case c.Type == corev1.PersistentVolumeClaimResizing:
			state, _ := r.Backend.(longhorn.State)
			found = first(s.expansionCauses(state), s.sidecarCauses(r.Volume.Driver, "csi-resizer"), s.warningOn(subjectOf(r), pvc, c.LastTransitionTime.Time),
				stalled(subjectOf(r), "Its driver has not finished expanding it.", "Read the log of the driver's csi-resizer. Some volumes expand only while no pod uses them."))
		}
		causes = append(causes, dated(c.LastTransitionTime.Time, found)...)
	}
	return deepest(causes)
}
