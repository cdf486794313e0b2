package explain

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/fencing"
	locate "github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/volume"
)

// guest is a snapshot of everything that carries one VM's name.
type guest struct {
	namespace, name string
	vm              *kubevirt.VM
	vmi             *kubevirt.VMI
	migrations      []*kubevirt.Migration
	pods            []*corev1.Pod
	nodes           map[string]*corev1.Node // nil for one that is gone
	fenced          map[string]*fencing.Evidence
	volumes         []volume.Report
}

// VM explains a VirtualMachine, or a VMI that has none: its migrations, pods and
// volumes, including pods that an earlier VMI of that name left behind.
func (e *Explainer) VM(ctx context.Context, vm types.NamespacedName) (*Tree, error) {
	namespace, name := vm.Namespace, vm.Name
	ref := kubevirt.VMs.Ref(namespace, name)
	if err := checkName(ref); err != nil {
		return nil, err
	}
	launchers, err := e.launchers(ctx, namespace)
	if err != nil {
		return nil, err
	}
	g, err := e.observe(ctx, namespace, name, launchers)
	if err != nil {
		return nil, err
	}
	if g.vm == nil && g.vmi == nil && len(g.migrations)+len(g.pods) == 0 {
		return nil, notFound(ref)
	}
	return g.vmTree(), nil
}

// Migration explains a VirtualMachineInstanceMigration and the VM that it moves.
// One that has gone is still explained while its target's pod exists, as that
// outlives it.
func (e *Explainer) Migration(ctx context.Context, key types.NamespacedName) (*Tree, error) {
	namespace, name := key.Namespace, key.Name
	ref := kubevirt.Migrations.Ref(namespace, name)
	if err := checkName(ref); err != nil {
		return nil, err
	}
	migration, err := kubevirt.Migrations.Get(ctx, e.client, namespace, name)
	if err != nil {
		return nil, withoutKubeVirt(err)
	}
	launchers, err := e.launchers(ctx, namespace)
	if err != nil {
		return nil, err
	}
	var vmi string
	if migration != nil {
		vmi = migration.Spec.VMIName
	} else if n := slices.IndexFunc(launchers, func(pod *corev1.Pod) bool { return pod.Annotations[kubevirt.AnnotationMigrationName] == name }); n >= 0 {
		vmi = vmiOf(launchers[n])
	}
	if vmi == "" {
		return nil, notFound(ref)
	}
	g, err := e.observe(ctx, namespace, vmi, launchers)
	if err != nil {
		return nil, err
	}
	return g.migrationTree(name), nil
}

func (e *Explainer) launchers(ctx context.Context, namespace string) ([]*corev1.Pod, error) {
	return kube.Pods.List(ctx, e.client, namespace, kube.Label(kubevirt.LabelComponent, kubevirt.ComponentLauncher))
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

func (e *Explainer) observe(ctx context.Context, namespace, name string, launchers []*corev1.Pod) (g guest, err error) {
	g.namespace, g.name = namespace, name
	if g.vm, err = kubevirt.VMs.Get(ctx, e.client, namespace, name); err != nil {
		return g, withoutKubeVirt(err)
	}
	if g.migrations, err = kubevirt.MigrationsOf(ctx, e.client, namespace, name); err != nil {
		return g, err
	}
	if g.vmi, err = kubevirt.VMIs.Get(ctx, e.client, namespace, name); err != nil {
		return g, err
	}
	hotplug, err := kubevirt.HotplugPods(ctx, e.client, namespace)
	if err != nil {
		return g, err
	}
	for _, launcher := range launchers {
		if vmiOf(launcher) != name {
			continue
		}
		g.pods = append(g.pods, launcher)
		for _, pod := range hotplug {
			if kubevirt.ControllerUID(pod) == launcher.UID {
				g.pods = append(g.pods, pod)
			}
		}
	}
	if err = e.observeNodes(ctx, &g); err != nil {
		return g, err
	}
	claims := kubevirt.Claims(g.vmi, g.pods)
	if g.vm != nil {
		claims = kubevirt.SortedNames(append(claims, g.vm.Spec.Template.Spec.Claims()...))
	}
	g.volumes, err = e.inspector.Claims(ctx, namespace, claims...)
	return g, err
}

func (e *Explainer) observeNodes(ctx context.Context, g *guest) (err error) {
	names := []string{g.node()}
	for _, pod := range g.pods {
		if !kube.PodStopped(pod) {
			names = append(names, pod.Spec.NodeName)
		}
	}
	g.nodes, g.fenced = map[string]*corev1.Node{}, map[string]*fencing.Evidence{}
	for _, name := range kubevirt.SortedNames(names) {
		if g.nodes[name], err = kube.Nodes.Get(ctx, e.client, "", name); err != nil {
			return err
		}
		if e.evidence != nil {
			evidence, err := e.evidence.Evidence(ctx, name)
			if err != nil {
				return err
			}
			g.fenced[name] = evidence
		}
	}
	return nil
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
	for _, report := range g.volumes {
		tree.Children = append(tree.Children, volumeTree(report, report.Blockers()))
	}
	return tree
}

func migrationStatus(m *kubevirt.Migration) string {
	return phrase(string(m.Status.Phase), when(m.DeletionTimestamp != nil, deleting))
}
