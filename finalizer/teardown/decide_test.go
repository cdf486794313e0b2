package teardown

import (
	"fmt"
	"math/rand"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

const hold = "hold.cancellation.harvesterhci.io/v1.vm.vm"

type dice struct{ *rand.Rand }

func (d dice) oneIn(n int) bool { return d.Intn(n) == 0 }

func (d dice) some(names ...string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(string) bool { return d.oneIn(3) })
}

func (d dice) meta(name string, finalizers ...string) metav1.ObjectMeta {
	meta := metav1.ObjectMeta{Namespace: "demo", Name: name, UID: types.UID(name), Finalizers: d.some(finalizers...)}
	if d.oneIn(2) {
		meta.DeletionTimestamp = &metav1.Time{}
	}
	return meta
}

func controlledBy(kind, name string, uid types.UID) []metav1.OwnerReference {
	return []metav1.OwnerReference{{Kind: kind, Name: name, UID: uid, Controller: ptr.To(true)}}
}

// world is a snapshot, with what its maker knows about it.
type world struct {
	snapshot
	allow []string
	// guestStays means that the VM was deleted with --cascade=orphan.
	guestStays bool
	// ours are the VMI's pods.
	ours map[types.UID]bool
}

func randomWorld(seed int64) *world {
	d := dice{rand.New(rand.NewSource(seed))}
	w := &world{allow: d.some(finalizerVMI, FinalizerClaim), ours: map[types.UID]bool{}}
	w.name, w.attached, w.silent = "vm", map[string][]belay.Blocker{}, map[string]bool{"node-1": d.oneIn(4)}
	w.vm = &kubevirt.VM{ObjectMeta: d.meta("vm", hold, finalizerVMController)}
	if d.oneIn(3) {
		w.vmi = &kubevirt.VMI{ObjectMeta: d.meta("vmi", finalizerVMI, finalizerVMController, "example.com/other")}
		if w.guestStays = d.oneIn(8); !w.guestStays {
			w.vmi.OwnerReferences = controlledBy("VirtualMachine", "vm", "vm")
		}
	}
	if deleting(w.vm) && d.oneIn(12) {
		w.guestStays, w.vm.Finalizers = true, append(w.vm.Finalizers, metav1.FinalizerOrphanDependents)
	}
	for _, name := range d.some("root", "data", "state") {
		w.claims = append(w.claims, &corev1.PersistentVolumeClaim{ObjectMeta: d.meta(name, hold, FinalizerClaim, "example.com/other")})
		if d.oneIn(6) {
			w.attached[name] = []belay.Blocker{{Reason: volume.ReasonDetaching}}
		}
	}
	for _, name := range d.some("root", "data") {
		w.vm.Spec.Template.Spec.Volumes = append(w.vm.Spec.Template.Spec.Volumes, kubevirt.Volume{PersistentVolumeClaim: kubevirt.Claim{ClaimName: name}})
	}
	for i := range d.Intn(3) {
		w.addPod(d, fmt.Sprint("pod-", i))
	}
	if d.oneIn(3) {
		m := &kubevirt.Migration{ObjectMeta: d.meta("migration", finalizerMigration, finalizerSynchronization, "example.com/other")}
		m.Status.Phase = []kubevirt.Phase{"", kubevirt.PhaseRunning, kubevirt.PhaseFailed, kubevirt.PhaseSucceeded}[d.Intn(4)]
		w.migrations = append(w.migrations, m)
	}
	if d.oneIn(3) {
		w.operations = append(w.operations, operation{active: d.oneIn(2), migration: d.oneIn(2)})
	}
	return w
}

func (w *world) addPod(d dice, name string) {
	pod := &corev1.Pod{ObjectMeta: d.meta(name)}
	pod.Spec.NodeName = []string{"", "node-1", "node-2", "node-2"}[d.Intn(4)]
	pod.Status.Phase = []corev1.PodPhase{corev1.PodPending, corev1.PodRunning, corev1.PodSucceeded, corev1.PodFailed}[d.Intn(4)]
	for _, claim := range d.some("root", "data", "state") {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{VolumeSource: source})
	}
	switch {
	case w.ours["pod-0"] && d.oneIn(2):
		w.ours[pod.UID], pod.OwnerReferences = true, controlledBy("Pod", "pod-0", "pod-0")
	case d.oneIn(2):
		w.ours[pod.UID], pod.OwnerReferences = true, controlledBy("VirtualMachineInstance", "vm", "vmi")
	default:
		pod.OwnerReferences = controlledBy("VirtualMachineInstance", "another", "another")
	}
	w.pods = append(w.pods, pod)
}

func (w *world) anyPod(test func(*corev1.Pod) bool) bool { return slices.ContainsFunc(w.pods, test) }

func uses(pod *corev1.Pod, claim string) bool {
	return pod.Spec.NodeName != "" && slices.Contains(kube.PodClaims(pod), claim)
}

func (w *world) guestMayRun() bool {
	return w.anyPod(func(pod *corev1.Pod) bool { return w.ours[pod.UID] && !kube.PodStopped(pod) })
}

// unfinished names anything from the first three stages that is left.
func (w *world) unfinished() string {
	switch {
	case slices.ContainsFunc(w.migrations, func(m *kubevirt.Migration) bool { return slices.Contains(m.Finalizers, finalizerMigration) }):
		return "a migration"
	case slices.ContainsFunc(w.operations, func(op operation) bool { return op.active || op.migration }):
		return "a token"
	case w.guestMayRun():
		return "a pod"
	case w.vmi != nil:
		return "the VMI"
	}
	for claim, blockers := range w.attached {
		shared := w.anyPod(func(pod *corev1.Pod) bool { return !w.ours[pod.UID] && uses(pod, claim) && !kube.PodStopped(pod) })
		if len(blockers) > 0 && !shared {
			return "an attachment"
		}
	}
	return ""
}

func (w *world) find(obj finalizer.Object) metav1.Object {
	switch obj.Resource {
	case kubevirt.VMs.GVR:
		return w.vm
	case kubevirt.VMIs.GVR:
		return w.vmi
	case kubevirt.Migrations.GVR:
		return w.migrations[0]
	}
	return w.claims[slices.IndexFunc(w.claims, func(c *corev1.PersistentVolumeClaim) bool { return c.UID == obj.UID })]
}

// violation returns the first safety rule that a decision breaks.
func (w *world) violation(d decision) string {
	tearing := deleting(w.vm) && !w.guestStays
	if len(d.cancel) > 0 && !tearing {
		return "it cancels an operation of a guest that stays"
	}
	for _, obj := range d.hold {
		if obj.Resource != kubevirt.VMs.GVR && obj.Resource != kube.Claims.GVR || deleting(w.find(obj)) {
			return "it holds " + obj.Kind + " " + obj.Name
		}
	}
	for _, r := range d.override {
		switch isMigration := r.Object.Resource == kubevirt.Migrations.GVR; {
		case !deleting(w.find(r.Object)):
			return "it overrides a finalizer of a living object"
		case isMigration && (w.vmi != nil || r.Finalizer == "example.com/other"):
			return "it frees a migration that KubeVirt may still run"
		case !isMigration && (!tearing || !slices.Contains(w.allow, r.Finalizer) || w.guestMayRun()):
			return "it overrides " + r.Finalizer
		case r.Object.Resource == kube.Claims.GVR && w.unfinished() != "":
			return "it frees a claim before " + w.unfinished()
		}
	}
	for _, obj := range d.release {
		switch isVM := obj.Resource == kubevirt.VMs.GVR; {
		case tearing && w.unfinished() != "":
			return "it releases " + obj.Kind + " before " + w.unfinished()
		case isVM && !deleting(w.vm):
			return "it releases a living VM"
		case isVM && tearing && slices.ContainsFunc(w.claims, func(c *corev1.PersistentVolumeClaim) bool { return slices.Contains(c.Finalizers, hold) }):
			return "it releases the VM before its claims"
		case !deleting(w.vm) && deleting(w.find(obj)) && (len(w.attached[obj.Name]) > 0 ||
			w.anyPod(func(pod *corev1.Pod) bool { return uses(pod, obj.Name) && !kube.PodStopped(pod) })):
			return "it releases a claim that is in use"
		}
	}
	if tearing && w.unfinished() != "" && len(d.blockers)+len(d.cancel) == 0 {
		return "it waits for " + w.unfinished() + " without saying so"
	}
	return ""
}

func TestNoDecisionBreaksASafetyRule(t *testing.T) {
	seen := map[string]int{}
	for seed := range int64(20000) {
		w := randomWorld(seed)
		d := decide(&w.snapshot, w.allow)
		if broken := w.violation(d); broken != "" {
			t.Fatalf("seed %d: %s: %+v", seed, broken, d)
		}
		seen["cancel"] += len(d.cancel)
		for _, obj := range d.hold {
			seen["hold "+obj.Kind]++
		}
		for _, r := range d.override {
			seen["override "+r.Object.Kind]++
		}
		for _, obj := range d.release {
			seen["release "+obj.Kind]++
		}
	}
	if len(seen) != 8 || seen["cancel"] == 0 {
		t.Errorf("the snapshots do not lead to every kind of write: %v", seen)
	}
}

func strip(obj metav1.Object, name string) {
	obj.SetFinalizers(slices.DeleteFunc(obj.GetFinalizers(), func(other string) bool { return other == name }))
}

func (w *world) apply(d decision) {
	for i := range w.operations {
		w.operations[i].active = w.operations[i].active && len(d.cancel) == 0
	}
	for _, obj := range d.hold {
		w.find(obj).SetFinalizers(append(w.find(obj).GetFinalizers(), hold))
	}
	for _, r := range d.override {
		strip(w.find(r.Object), r.Finalizer)
	}
	for _, obj := range d.release {
		strip(w.find(obj), hold)
	}
}

// upstream makes one of the moves of KubeVirt, Kubernetes or the migration roles.
// Other tokens never settle, other workloads never stop, unknown finalizers on claims
// stay, and KubeVirt never frees a migration: all of those may wait for the VM.
func (w *world) upstream(move int) {
	switch move {
	case 0:
		w.pods = w.pods.where(func(pod *corev1.Pod) bool { return !w.ours[pod.UID] && !deleting(pod) })
	case 1:
		if !w.anyPod(func(pod *corev1.Pod) bool { return w.ours[pod.UID] }) {
			w.vmi = nil
		}
	case 2:
		if w.vmi == nil && len(w.migrations) > 0 {
			w.migrations[0].DeletionTimestamp = &metav1.Time{}
		}
	case 3:
		if len(w.attached) == 0 || !w.guestMayRun() {
			w.operations = slices.DeleteFunc(w.operations, func(op operation) bool { return op.migration && !op.active })
		}
	case 4:
		for _, claim := range w.claims {
			if !w.anyPod(func(pod *corev1.Pod) bool { return uses(pod, claim.Name) && !kube.PodStopped(pod) }) {
				delete(w.attached, claim.Name)
			}
			if deleting(claim) && !w.anyPod(func(pod *corev1.Pod) bool { return uses(pod, claim.Name) }) {
				strip(claim, FinalizerClaim)
			}
		}
	}
}

func TestHoldsNeverDeadlock(t *testing.T) {
	for seed := range int64(3000) {
		w, rng := randomWorld(seed), rand.New(rand.NewSource(seed))
		w.vm.DeletionTimestamp = &metav1.Time{}
		held := func() bool {
			return w.holds(w.vm) || slices.ContainsFunc(w.claims, func(c *corev1.PersistentVolumeClaim) bool { return w.holds(c) })
		}
		for round := 0; held(); round++ {
			d := decide(&w.snapshot, w.allow)
			if broken := w.violation(d); broken != "" || round > 500 {
				t.Fatalf("seed %d, round %d: %s: %+v", seed, round, broken, d)
			}
			w.apply(d)
			if !w.guestStays {
				w.upstream(rng.Intn(5))
			}
		}
	}
}

func TestAPendingPodDoesNotKeepADeletedClaim(t *testing.T) {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: "root", Finalizers: []string{hold}, DeletionTimestamp: &metav1.Time{}}}
	pod := &corev1.Pod{Spec: corev1.PodSpec{Volumes: []corev1.Volume{{
		VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "root"}},
	}}}}
	s := &snapshot{vm: &kubevirt.VM{ObjectMeta: metav1.ObjectMeta{UID: "vm"}}, claims: []*corev1.PersistentVolumeClaim{claim}, pods: pods{pod}}
	if d := decide(s, nil); len(d.release) != 1 {
		t.Errorf("a pod that can never be scheduled keeps the claim: %+v", d)
	}
}
