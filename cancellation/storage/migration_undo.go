package storage

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// The source claims go back in the VM, but it is the VMI that can switch, and KubeVirt
// replaces a deleted live migration within seconds. So an abort ends the live migration,
// puts a hold in its place (see kubevirt.NewHold), and only then edits the VM. The hold
// stays until KubeVirt has taken the edit over.
//
// The workload updater is paused meanwhile. Otherwise a slow abort would lose that place to
// it every time.

// pausedByBelay tells belay's kubevirt.AnnotationNoUpdates from anyone else's.
const pausedByBelay = "belay aborts a storage migration"

func (s *migration) paused() bool {
	return s.vmi != nil && s.vmi.Annotations[kubevirt.AnnotationNoUpdates] == pausedByBelay
}

// pause has no resourceVersion: it destroys nothing, and the VMI changes often.
func (s *migration) pause(ctx context.Context) error {
	patch := fmt.Appendf(nil, `{"metadata": {"uid": %q, "annotations": {%q: %q}}}`, s.vmi.UID, kubevirt.AnnotationNoUpdates, pausedByBelay)
	_, err := s.client.Client.Resource(kubevirt.VMIs.GVR).Namespace(s.vmi.Namespace).Patch(ctx, s.vmi.Name, types.MergePatchType, patch, metav1.PatchOptions{FieldManager: s.client.Name})
	return kubevirt.VMIs.Fail("patch", s.vmi.Namespace, s.vmi.Name, err)
}

// checkedUndo gives up no copy for an abort that could not make its hold.
func (s *migration) checkedUndo(ctx context.Context) (operation.Undo, error) {
	u := s.undo()
	if len(u.Writes) == 0 || u.Writes[0].Object.Kind == kubevirt.VMs.Kind || s.hold != nil || s.paused() {
		return u, nil
	}
	switch err := s.createHold(ctx, metav1.DryRunAll); {
	case apierrors.IsBadRequest(err) && strings.Contains(err.Error(), "unknown field"):
		u = operation.Undo{}
		u.Block(ReasonRefused, kubevirt.VMs.RefTo(s.vm), "Before KubeVirt 1.6, nothing can keep the guest from switching while its claims are put back.", "Let it finish.")
	case err != nil && !kube.IsStale(err):
		return operation.Undo{}, err
	}
	return u, nil
}

func (s *migration) undo() (u operation.Undo) {
	if !s.pending || s.switched() {
		s.release(&u)
		return u
	}
	untouched := s.vmi == nil || len(s.vmi.Status.MigratedVolumes) == 0
	declined := untouched && s.seenByKubeVirt()
	// Both rest on the VM alone, whose resourceVersion guards the edit.
	if untouched && !s.moves.anyDestination(s.named) || declined && s.frozen() {
		s.revert(&u)
		return u
	}
	// KubeVirt takes a revert as a cancel only once it has set the condition.
	if s.wanted() && !declined && !s.vmi.MovesStorage() {
		s.await(&u, "KubeVirt has yet to take the storage migration up, and cannot call it off before.", "Check virt-controller.")
		return u
	}
	if at := s.locate(); at == guest.Unreported || at == guest.Unlocated {
		u.Block(guest.ReasonUnlocated, kubevirt.VMIs.RefTo(s.vmi), "No virt-handler has said how its last migration ended, so the guest may have switched.",
			"Wait for KubeVirt's next attempt, which ends the doubt.")
		if s.wanted() {
			s.lift(&u)
		}
		return u
	}
	if !untouched && s.wanted() && slices.ContainsFunc(s.moves, func(m move) bool { return s.open[m.volume] == "" }) {
		u.Block(guest.ReasonUnlocated, kubevirt.VMIs.RefTo(s.vmi), "No pod shows any more which claims the guest has, as when its hotplug pod is replaced.",
			"Let the storage migration finish. If belay's hold is in the way, and the VM still names the copies, delete the hold.")
		if s.hold == nil { // Under a hold, another process may be about to put the claims back.
			s.lift(&u)
		}
		return u
	}
	spared := s.endMigrations(&u)
	if _, set := s.vmi.Annotations[kubevirt.AnnotationNoUpdates]; !set && s.hold == nil && !spared {
		u.Writes = append(u.Writes, operation.Write{Action: belay.Action{Verb: "patch", Object: kubevirt.VMIs.RefTo(s.vmi), Detail: "to pause KubeVirt's workload updater"}, Do: s.pause})
	}
	switch {
	case len(u.Writes) > 0 || len(u.Blockers) > 0 && !s.held():
	case s.hold == nil && kubevirt.Has(s.vmi.Status.Conditions, "LiveMigratable", "False"):
		remedy := "Read the VMI's conditions. If a destination claim is missing, create it."
		if untouched {
			remedy += " Or stop the VM, and put back " + s.moves.sources() + " before you start it."
		}
		s.await(&u, "The VMI is not migratable yet, so KubeVirt would refuse belay's hold.", remedy)
	case s.hold == nil:
		u.Writes = append(u.Writes, operation.Write{
			Action: belay.Action{Verb: "create", Object: kubevirt.Migrations.Ref(s.vm.Namespace, kubevirt.HoldName(s.vmi.UID)), Detail: "so that the guest cannot move while its claims are put back"},
			Do:     func(ctx context.Context) error { return s.createHold(ctx) },
		})
	case s.hold.Final() || deleting(s.hold):
		s.deleteHold(&u, "it has ended, and holds nothing")
	case !s.held():
		u.Block(ReasonAwaited, kubevirt.Migrations.RefTo(s.hold), "This hold is not in force until it has the VMI's only other pod, beside a guest with its source claims.",
			"If it lasts, create any destination claim that is missing. The hold also needs the last target to have stopped, a free migration slot, and quota for a pod that never runs.")
	case s.wanted():
		s.revert(&u)
	default:
		s.await(&u, "The source claims are back in the VM, and KubeVirt has yet to take them over.",
			"If this lasts while virt-controller runs, it never will: restart the VM, which is safe now. Do not delete belay's hold.")
	}
	return u
}

// frozen reports whether the VM's own spec keeps KubeVirt from taking a move up. From 1.7,
// RestartRequired for any other cause is dropped at each sync, and holds nothing still.
func (s *migration) frozen() bool {
	return slices.ContainsFunc(s.vm.Status.Conditions, func(c kubevirt.Condition) bool {
		return c.Type == "RestartRequired" && c.Status == "True" && strings.HasPrefix(c.Message, "a non-live-updatable field was changed")
	})
}

func (s *migration) await(u *operation.Undo, message, remedy string) {
	u.Block(ReasonAwaited, kubevirt.VMIs.RefTo(s.vmi), message, remedy)
}

// endMigrations deletes only what KubeVirt made for the storage migration. It reports
// whether it has spared one of the workload updater's, which a pause would have deleted.
func (s *migration) endMigrations(u *operation.Undo) (spared bool) {
	for _, m := range s.migrations {
		_, made := m.Annotations[kubevirt.AnnotationWorkloadUpdate]
		switch {
		case m.Final() || m == s.hold:
		case deleting(m):
			// For an outdated launcher, the hold has to get in before KubeVirt's next attempt.
			u.Poll = time.Second
			u.Block(ReasonAwaited, kubevirt.Migrations.RefTo(m), "KubeVirt has yet to end this migration.", "If it lasts, run `kubectl belay explain` on it.")
		case made && s.vmi.MovesStorage() && s.locate() != guest.Switching:
			u.Delete(described(kubevirt.Migrations), m, "to stop the copy, before the source claims are put back")
		default:
			u.Block(ReasonAwaited, kubevirt.Migrations.RefTo(m), "This migration was not made for the storage migration, but may complete it.", "Let it end.")
			spared = spared || made
		}
	}
	return spared
}

// held reports whether the guest has its source claims and cannot leave them. A write is
// confirmed by a second look, so the VMI is also read after the hold's pod was seen.
func (s *migration) held() bool {
	if s.hold == nil || s.hold.Final() || deleting(s.hold) || !s.moves.allSources(s.open) {
		return false
	}
	launchers := slices.DeleteFunc(slices.Clone(s.pods), kubevirt.IsHotplug)
	return s.locate().Known() && len(launchers) == 2 && slices.ContainsFunc(launchers, func(pod *corev1.Pod) bool {
		return kubevirt.MigrationOf(pod) == s.hold.UID && pod.Spec.NodeName == "" && !deleting(pod)
	})
}

// release ends an abort that has nothing to put back, and verifies it.
func (s *migration) release(u *operation.Undo) {
	if s.hold != nil && !s.seenByKubeVirt() {
		s.await(u, "KubeVirt has yet to see the VM's spec, and may still act on the one before.", "Check virt-controller.")
		return
	}
	if s.hold != nil || s.paused() {
		s.lift(u)
		return
	}
	u.Blockers = s.dangers()
	for _, pod := range s.pods {
		if claims := kube.PodClaims(pod); !s.followed && slices.ContainsFunc(s.moves, func(m move) bool { return slices.Contains(claims, m.destination) }) {
			remains(u, kube.Pods, pod, "It mounts a destination claim. If it lasts, run `kubectl belay explain` on the VM.")
		}
	}
	// Harvester's own cancel does this with the revert, which has KubeVirt unplug a hotplugged disk.
	if len(u.Blockers) == 0 && !s.followed && s.vm.Spec.UpdateVolumes != "" && s.vm.Annotations[harvester.AnnotationClaims] != "" {
		u.Patch(described(kubevirt.VMs), s.vm, kube.Fields{"spec": kube.Fields{"updateVolumesStrategy": nil}}, "to remove the strategy that Harvester set")
	}
	if len(s.moves) > 0 {
		u.Note = fmt.Sprintf("The VM keeps %s. The destination claims remain, and hold no usable copy: %s.", s.moves.sources(), s.moves.destinations())
	}
}

// lift lets KubeVirt migrate the VMI again.
func (s *migration) lift(u *operation.Undo) {
	if s.paused() {
		u.Patch(described(kubevirt.VMIs), s.vmi, kube.Fields{"metadata": kube.Fields{"annotations": kube.Fields{kubevirt.AnnotationNoUpdates: nil}}}, "to resume KubeVirt's workload updater")
	}
	if s.hold != nil {
		s.deleteHold(u, "to let the guest move again")
	}
}

func (s *migration) deleteHold(u *operation.Undo, why string) {
	if deleting(s.hold) {
		remains(u, kubevirt.Migrations, s.hold, "Check virt-controller.")
	} else {
		u.Delete(described(kubevirt.Migrations), s.hold, why)
	}
}

func (s *migration) createHold(ctx context.Context, dryRun ...string) error {
	hold := kubevirt.NewHold(s.vmi)
	_, err := s.client.Client.Resource(kubevirt.Migrations.GVR).Namespace(s.vm.Namespace).Create(ctx, hold,
		metav1.CreateOptions{FieldManager: s.client.Name, FieldValidation: metav1.FieldValidationStrict, DryRun: dryRun})
	if apierrors.IsAlreadyExists(err) || kube.IsDenied(err) && strings.Contains(err.Error(), "in-flight migration detected") {
		err = kube.ErrChanged
	}
	return kubevirt.Migrations.Fail("create", s.vm.Namespace, hold.GetName(), err)
}

// wholeVM has the lists that a merge patch replaces. They can hold secrets, so no mirror keeps it.
type wholeVM struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		DataVolumes []kube.Fields `json:"dataVolumeTemplates"`
		Template    struct {
			Spec struct {
				Volumes []kube.Fields `json:"volumes"`
			} `json:"spec"`
		} `json:"template"`
	} `json:"spec"`
}

var wholeVMs = kube.Resource[wholeVM]{GVR: kubevirt.VMs.GVR, Kind: kubevirt.VMs.Kind}

func (s *migration) revert(u *operation.Undo) {
	u.Writes = append(u.Writes, operation.Write{
		Action: belay.Action{Verb: "patch", Object: kubevirt.VMs.RefTo(s.vm), Detail: "to put back " + s.moves.sources()},
		Do: func(ctx context.Context) error {
			vm, err := wholeVMs.Get(ctx, s.client, s.vm.Namespace, s.vm.Name)
			if err != nil {
				return err
			}
			if vm == nil || vm.ResourceVersion != s.vm.ResourceVersion {
				return kube.ErrChanged
			}
			patch, err := reverted(vm, s.moves)
			if err == nil {
				_, err = wholeVMs.Patch(ctx, s.client, vm, patch)
			}
			return err
		},
	})
}

// reverted names each source as a claim, since KubeVirt does not record which were DataVolumes.
func reverted(vm *wholeVM, ms moves) (kube.Fields, error) {
	volumes, templates := vm.Spec.Template.Spec.Volumes, vm.Spec.DataVolumes
	for _, m := range ms {
		for _, volume := range volumes {
			claim, _ := volume["persistentVolumeClaim"].(kube.Fields)
			dataVolume, _ := volume["dataVolume"].(kube.Fields)
			switch {
			case volume["name"] != m.volume:
			case claim["claimName"] == m.destination:
				claim["claimName"] = m.source
			case dataVolume["name"] == m.destination:
				delete(volume, "dataVolume")
				delete(dataVolume, "name")
				volume["persistentVolumeClaim"], dataVolume["claimName"] = dataVolume, m.source
			}
		}
		// KubeVirt refuses a template that no volume uses. Its DataVolume stays.
		templates = slices.DeleteFunc(templates, func(template kube.Fields) bool {
			metadata, _ := template["metadata"].(kube.Fields)
			return metadata["name"] == m.destination
		})
	}
	patch := kube.Fields{"spec": kube.Fields{"dataVolumeTemplates": templates, "template": kube.Fields{"spec": kube.Fields{"volumes": volumes}}}}
	if len(harvester.TargetVolumes(vm)) == 0 {
		return patch, nil
	}
	claims, err := harvester.WithoutTargets(vm)
	patch["metadata"] = kube.Fields{"annotations": kube.Fields{harvester.AnnotationClaims: claims, harvester.AnnotationAwaitsMigration: nil}}
	return patch, err
}
