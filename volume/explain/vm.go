package explain

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	locate "github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// guest is everything that carries one VM's name.
type guest struct {
	s               *snapshot
	namespace, name string
	vm              *kubevirt.VM
	vmi             *kubevirt.VMI
	resident
}

// resident is what refers to a VMI by its name.
type resident struct {
	migrations []*kubevirt.Migration
	// pods are its launchers, each before its hotplug pods.
	pods []*corev1.Pod
}

func (s *snapshot) guest(namespace, name string) guest {
	g := guest{s: s, namespace: namespace, name: name, vm: named(s, kubevirt.VMs, namespace, name)}
	if s.residents[namespace] == nil {
		// They are read before the VMI, which then shows how one that is over has ended.
		all(s, kubevirt.Migrations, namespace, kube.All)
	}
	g.vmi = named(s, kubevirt.VMIs, namespace, name)
	if r := s.residentsOf(namespace)[name]; r != nil {
		g.resident = *r
	}
	return g
}

func (s *snapshot) residentsOf(namespace string) map[string]*resident {
	if s.residents[namespace] != nil {
		return s.residents[namespace]
	}
	residents := map[string]*resident{}
	of := func(name string) *resident {
		if residents[name] == nil {
			residents[name] = &resident{}
		}
		return residents[name]
	}
	for _, m := range all(s, kubevirt.Migrations, namespace, kube.All) {
		of(m.Spec.VMIName).migrations = append(of(m.Spec.VMIName).migrations, m)
	}
	pods, hotplug := all(s, kube.Pods, namespace, kube.All), map[types.UID][]*corev1.Pod{}
	for _, pod := range pods {
		if kubevirt.IsHotplug(pod) {
			hotplug[kubevirt.ControllerUID(pod)] = append(hotplug[kubevirt.ControllerUID(pod)], pod)
		}
	}
	for _, pod := range pods {
		if kubevirt.IsLauncher(pod) && vmiOf(pod) != "" {
			r := of(vmiOf(pod))
			r.pods = append(append(r.pods, pod), hotplug[pod.UID]...)
		}
	}
	s.residents[namespace] = residents
	return residents
}

// VM explains a VirtualMachine, or a VMI that has none: its migrations, pods and
// volumes, including pods that an earlier VMI of that name left behind.
func (e *Explainer) VM(ctx context.Context, vm types.NamespacedName) (*Tree, error) {
	s := e.snapshot(ctx)
	if _, err := subject(s, kubevirt.VMs, vm); err != nil {
		return nil, withoutKubeVirt(err)
	}
	g := s.guest(vm.Namespace, vm.Name)
	if g.vm == nil && g.vmi == nil && len(g.migrations)+len(g.pods) == 0 {
		return s.notFound(kubevirt.VMs.Ref(vm.Namespace, vm.Name))
	}
	return s.finish(g.explain(g.vmTree()))
}

// Migration explains a VirtualMachineInstanceMigration and the VM that it moves.
// One that has gone is still explained while its target's pod exists, as that
// outlives it.
func (e *Explainer) Migration(ctx context.Context, key types.NamespacedName) (*Tree, error) {
	s := e.snapshot(ctx)
	migration, err := subject(s, kubevirt.Migrations, key)
	if err != nil {
		return nil, withoutKubeVirt(err)
	}
	var vmi string
	if migration != nil {
		vmi = migration.Spec.VMIName
	} else {
		for _, pod := range all(s, kube.Pods, key.Namespace, kube.Label(kubevirt.LabelComponent, kubevirt.ComponentLauncher)) {
			if pod.Annotations[kubevirt.AnnotationMigrationName] == key.Name {
				vmi = vmiOf(pod)
			}
		}
	}
	if vmi == "" {
		return s.notFound(kubevirt.Migrations.Ref(key.Namespace, key.Name))
	}
	g := s.guest(key.Namespace, vmi)
	return s.finish(g.explain(g.migrationTree(key.Name)))
}

func vmiOf(pod *corev1.Pod) string {
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && owner.Kind == kubevirt.VMIs.Kind {
		return owner.Name
	}
	return ""
}

func withoutKubeVirt(err error) error {
	if errors.Is(err, kube.ErrNotServed) {
		return errors.New("the cluster has no VMs: KubeVirt's CRDs are not installed")
	}
	return err
}

func (g guest) disks() []volume.Report {
	claims := kubevirt.Claims(g.vmi, g.pods)
	if g.vm != nil {
		claims = kubevirt.SortedNames(append(claims, g.vm.Spec.Template.Spec.Claims()...))
	}
	return g.s.inspect(g.namespace, claims...)
}

// explain adds the VM's disks, and the causes of its waits.
func (g guest) explain(tree *Tree) *Tree {
	home := tree
	tree.walk(func(branch *Tree) {
		if branch.Object.Kind == kubevirt.VMIs.Kind {
			home = branch
		}
	})
	for _, r := range g.disks() {
		home.Children = append(home.Children, g.s.volumeTree(r, g.s.blockersOf(r)))
	}
	causes := g.causes()
	for _, m := range g.migrations {
		causes = append(causes, g.migrationCauses(m)...)
	}
	if g.vmi != nil && g.vmi.Marked() {
		causes = append(causes, g.failureCauses()...)
	}
	tree.explain(g.s, causes)
	return tree
}

// node returns where KubeVirt says that the guest runs.
func (g guest) node() string { return g.vmi.Host() }

func (g guest) vmTree() *Tree {
	instance := g.instanceTree("")
	if g.vm == nil {
		return instance
	}
	tree := &Tree{Object: kubevirt.VMs.RefTo(g.vm), Status: phrase(g.vm.Status.PrintableStatus, when(g.vm.DeletionTimestamp != nil, deleting))}
	tree.Blockers = append(finalizers(tree.Object, g.vm), locate.ManualRecovery(g.vm)...)
	if tree.Children = instance.Children; g.vmi != nil {
		tree.Children = []*Tree{instance}
	}
	return tree
}

func (g guest) migrationTree(name string) *Tree {
	tree := &Tree{Object: kubevirt.Migrations.Ref(g.namespace, name), Status: "gone", Children: []*Tree{g.instanceTree(name)}}
	for _, m := range g.migrations {
		if m.Name == name {
			tree.Status, tree.Blockers = migrationStatus(m), g.migrationBlockers(m)
		}
	}
	return tree
}

// instanceTree leaves out finished migrations, and the one that is named.
func (g guest) instanceTree(exceptMigration string) *Tree {
	tree := &Tree{Object: kubevirt.VMIs.Ref(g.namespace, g.name), Status: "gone"}
	if g.vmi != nil {
		tree.Status = phrase(g.vmi.Status.Phase, on(g.vmi.Status.NodeName), when(g.vmi.DeletionTimestamp != nil, deleting))
		tree.Blockers = g.instanceBlockers()
	}
	for _, m := range g.migrations {
		if m.Name != exceptMigration && (!m.Final() || m.DeletionTimestamp != nil) {
			tree.add(kubevirt.Migrations.RefTo(m), migrationStatus(m)).Blockers = g.migrationBlockers(m)
		}
	}
	for _, pod := range g.pods {
		if !kube.PodStopped(pod) || pod.DeletionTimestamp != nil {
			tree.add(kube.Pods.RefTo(pod), string(pod.Status.Phase), on(pod.Spec.NodeName), when(pod.DeletionTimestamp != nil, deleting)).Blockers = g.podBlockers(pod)
		}
	}
	return tree
}

func migrationStatus(m *kubevirt.Migration) string {
	var why string
	if state := m.State(); state != nil {
		why = state.FailureReason
	}
	return phrase(string(m.Status.Phase), why, when(m.DeletionTimestamp != nil, deleting))
}
