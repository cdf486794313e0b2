package teardown

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// snapshot is all that a decision about one VM rests on.
type snapshot struct {
	name string
	// vm and vmi are nil if there is none of that name.
	vm         *kubevirt.VM
	vmi        *kubevirt.VMI
	migrations []*kubevirt.Migration
	// claims are those that the VM uses or holds.
	claims []*corev1.PersistentVolumeClaim

	// The rest is read only when the VM or one of those claims is being deleted.
	pods       pods
	silent     map[string]bool
	attached   map[string][]belay.Blocker
	operations []operation
}

// decision is what to write, in the order of its fields, and what to wait for.
type decision struct {
	cancel []operation
	hold   []finalizer.Object
	// override still has to pass the editor's grace period and the guard.
	override []finalizer.Removal
	release  []finalizer.Object
	blockers []belay.Blocker
	// incomplete means that a claim to hold does not exist yet.
	incomplete bool
}

// holderPrefix starts the holder of every hold that a VM has; its UID follows.
const holderPrefix = "vm."

func holdOf(vm types.UID) string { return finalizer.Hold(holderPrefix + string(vm)) }

// holdingVMs returns the VMs that hold the object.
func holdingVMs(obj metav1.Object) []types.UID {
	var vms []types.UID
	for _, name := range obj.GetFinalizers() {
		if uid, ok := strings.CutPrefix(name, holdOf("")); ok {
			vms = append(vms, types.UID(uid))
		}
	}
	return vms
}

func decide(s *snapshot, allow []string) decision {
	var d decision
	if s.vmi == nil {
		for _, m := range s.migrations {
			d.overrideAny(object(kubevirt.Migrations, m), m, migrationFinalizers)
		}
	}
	switch {
	case s.vm == nil:
	case !deleting(s.vm):
		d.keep(s)
	case s.orphaned():
		d.releaseClaims(s)
		d.releaseVM(s)
	default:
		d.tearDown(s, allow)
	}
	return d
}

// keep holds a living VM and the claims of its spec.
func (d *decision) keep(s *snapshot) {
	if !s.holds(s.vm) {
		d.hold = append(d.hold, object(kubevirt.VMs, s.vm))
	}
	wanted := s.vm.Spec.Template.Spec.Claims()
	for _, claim := range s.claims {
		switch held, used := s.holds(claim), slices.Contains(wanted, claim.Name); {
		case held && deleting(claim):
			// The VM may stay for ever, so the claim waits only for its volume.
			blockers := s.pods.using(claim.Name).unstopped().consumers(kube.Claims.RefTo(claim))
			if len(blockers) == 0 {
				blockers = s.attached[claim.Name]
			}
			if d.blockers = append(d.blockers, blockers...); len(blockers) == 0 {
				d.release = append(d.release, object(kube.Claims, claim))
			}
		case held && !used:
			d.release = append(d.release, object(kube.Claims, claim))
		case !held && used && !deleting(claim):
			d.hold = append(d.hold, object(kube.Claims, claim))
		}
	}
	d.incomplete = slices.ContainsFunc(wanted, func(name string) bool {
		return !slices.ContainsFunc(s.claims, func(claim *corev1.PersistentVolumeClaim) bool { return claim.Name == name })
	})
}

func (d *decision) tearDown(s *snapshot, allow []string) {
	d.stopOperations(s)
	ours := s.pods.ofVMI(s.name)
	d.blockers = append(d.blockers, ours.running(s.silent)...)
	if s.vmi != nil {
		d.blockers = append(d.blockers, vmiRemains(s.vmi))
		if len(ours.unstopped()) == 0 {
			d.overrideAny(object(kubevirt.VMIs, s.vmi), s.vmi, allow)
		}
	}
	for _, claim := range s.claims {
		if len(s.pods.otherConsumers(claim.Name, s.name).unstopped()) == 0 {
			d.blockers = append(d.blockers, s.attached[claim.Name]...)
		}
	}
	d.awaitTokens(s)
	if len(d.blockers) > 0 || len(d.cancel) > 0 {
		// Some claims show only in the VMI or its pods. A hold is how they are
		// remembered once those have gone.
		for _, claim := range s.claims {
			if s.holds(s.vm) && !s.holds(claim) && !deleting(claim) {
				d.hold = append(d.hold, object(kube.Claims, claim))
			}
		}
		return
	}

	d.releaseClaims(s)
	for _, claim := range s.claims {
		// Any other finalizer, or another workload, might be waiting for the VM to go.
		if deleting(claim) && slices.Contains(claim.Finalizers, FinalizerClaim) && len(s.pods.otherConsumers(claim.Name, s.name)) == 0 {
			d.blockers = append(d.blockers, claimRemains(claim, s.pods)...)
			d.overrideAny(object(kube.Claims, claim), claim, allow)
		}
	}
	if len(d.blockers) == 0 && len(d.release) == 0 {
		d.releaseVM(s)
	}
}

// stopOperations cancels what still runs, and waits for KubeVirt to end the
// migrations. It does not wait for them to go: KubeVirt keeps finished ones.
func (d *decision) stopOperations(s *snapshot) {
	for _, op := range s.operations {
		if op.active {
			d.cancel = append(d.cancel, op)
		}
	}
	for _, m := range s.migrations {
		if !m.Final() && !deleting(m) || slices.Contains(m.Finalizers, finalizerMigration) {
			d.blockers = append(d.blockers, belay.Blocker{
				Reason: ReasonMigrationRemains, Object: kubevirt.Migrations.RefTo(m),
				Message: fmt.Sprintf("KubeVirt has not finished with the migration, whose phase is %q.", m.Status.Phase),
				Remedy:  "Wait a moment. If it lasts, check virt-controller and the migration roles.",
			})
		}
	}
}

// awaitTokens waits for migrations alone. Any other operation may itself be
// waiting for the VM to go.
func (d *decision) awaitTokens(s *snapshot) {
	for _, op := range s.operations {
		if op.migration {
			d.blockers = append(d.blockers, belay.Blocker{
				Reason: ReasonTokenUnsettled, Object: op.token,
				Message: "The migration's outcome has not been verified.",
				Remedy:  "Read the blockers on the token. If it has none, check that the migration roles are running.",
			})
		}
	}
}

func (d *decision) releaseClaims(s *snapshot) {
	for _, claim := range s.claims {
		if s.holds(claim) {
			d.release = append(d.release, object(kube.Claims, claim))
		}
	}
}

func (d *decision) releaseVM(s *snapshot) {
	if s.holds(s.vm) {
		d.release = append(d.release, object(kubevirt.VMs, s.vm))
	}
}

// overrideAny asks for those of the names that a deleted object has.
func (d *decision) overrideAny(id finalizer.Object, obj metav1.Object, names []string) {
	for _, name := range obj.GetFinalizers() {
		if deleting(obj) && slices.Contains(names, name) {
			d.override = append(d.override, finalizer.Removal{Object: id, Finalizer: name})
		}
	}
}

// orphaned reports whether the VM's deletion is meant to leave its guest running.
func (s *snapshot) orphaned() bool {
	return slices.Contains(s.vm.Finalizers, metav1.FinalizerOrphanDependents) ||
		s.vmi != nil && kubevirt.ControllerUID(s.vmi) != s.vm.UID
}

func (s *snapshot) holds(obj metav1.Object) bool {
	return slices.Contains(obj.GetFinalizers(), holdOf(s.vm.UID))
}

func deleting(obj metav1.Object) bool { return obj.GetDeletionTimestamp() != nil }

func object[T any](resource kube.Resource[T], obj metav1.Object) finalizer.Object {
	return finalizer.ObjectOf(resource.GVR, resource.Kind, obj)
}

func vmiRemains(vmi *kubevirt.VMI) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonVMIRemains, Object: kubevirt.VMIs.RefTo(vmi),
		Message: fmt.Sprintf("The VMI is in phase %q, with finalizers %q.", vmi.Status.Phase, vmi.Finalizers),
		Remedy:  "It goes once its pods have. If they have, check virt-controller and the node's virt-handler.",
	}
}

func claimRemains(claim *corev1.PersistentVolumeClaim, all pods) []belay.Blocker {
	if users := all.using(claim.Name); len(users) > 0 {
		return users.consumers(kube.Claims.RefTo(claim))
	}
	return []belay.Blocker{{
		Reason: finalizer.ReasonFinalizerPending, Object: kube.Claims.RefTo(claim),
		Message: fmt.Sprintf("Nothing uses the claim, and Kubernetes has yet to remove %s.", FinalizerClaim),
		Remedy:  "Wait a moment. If it lasts, check kube-controller-manager and the webhooks that cover claims.",
	}}
}
