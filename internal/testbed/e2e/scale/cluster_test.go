package scale_test

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"testing"
	"text/template"
	"time"

	"golang.org/x/sync/errgroup"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/yaml"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/controlplane"
	"github.com/belay-k8s/belay/internal/testbed/crds"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

const vmsPerNode = 50

// cluster is an API server whose VMs only exist as objects. Nothing else watches it, so
// the heap and the time are belay's.
type cluster struct {
	testing.TB
	ctx     context.Context
	plane   *controlplane.Plane
	kube    kubernetes.Interface
	dynamic dynamic.Interface
	vms     int
}

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

// newCluster has that many VMs in one namespace.
func newCluster(t testing.TB, vms int) (c *cluster, stop func()) {
	testbed.Silence()
	ctx, cancel := context.WithCancel(t.Context())
	c = &cluster{TB: t, ctx: ctx, plane: must(controlplane.Start(ctx))(t), vms: vms}
	var kubelets wait.Group
	stop = func() { cancel(); kubelets.Wait(); c.plane.Stop() }
	t.Cleanup(stop)
	c.kube, c.dynamic = kubernetes.NewForConfigOrDie(c.plane.Config()), dynamic.NewForConfigOrDie(c.plane.Config())
	must(crds.Install(ctx, c.dynamic, "kubevirt", "longhorn", "harvester", "snapshots", "nodemaintenance"))(t)
	for _, name := range []string{"longhorn-system", "harvester-system", "belay-fencing"} {
		must(c.kube.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{}))(t)
	}
	nodes := vms/vmsPerNode + 1
	for i := range nodes {
		c.addNode(nodeName(i))
	}

	objects := must(template.New("").Funcs(template.FuncMap{"uid": strings.ToLower, "indent": fmt.Sprint, "list": fmt.Sprint}).ParseFiles("testdata/vm.yaml"))(t)
	var adding errgroup.Group
	adding.SetLimit(16)
	for i := range vms {
		adding.Go(func() error { return c.addVM(objects, i, nodes) })
	}
	must(0, adding.Wait())(t)
	kubelets.Start(func() {
		wait.UntilWithContext(ctx, func(ctx context.Context) {
			for i := range nodes {
				renewal := fmt.Appendf(nil, `{"spec":{"renewTime":%q}}`, time.Now().UTC().Format(metav1.RFC3339Micro))
				// One that fails shows as a node that is never idle.
				_, _ = c.kube.CoordinationV1().Leases(corev1.NamespaceNodeLease).Patch(ctx, nodeName(i), types.MergePatchType, renewal, metav1.PatchOptions{})
			}
		}, 5*time.Second)
	})
	return c, stop
}

func nodeName(i int) string { return fmt.Sprint("node-", i) }

func (c *cluster) addNode(name string) {
	named := metav1.ObjectMeta{Name: name}
	ready := corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}}
	must(c.kube.CoreV1().Nodes().Create(c.ctx, &corev1.Node{ObjectMeta: named, Status: ready}, metav1.CreateOptions{}))(c)
	must(c.kube.CoordinationV1().Leases(corev1.NamespaceNodeLease).Create(c.ctx, &coordinationv1.Lease{ObjectMeta: named}, metav1.CreateOptions{}))(c)
}

func (c *cluster) addVM(shared *template.Template, i, nodes int) error {
	vm := struct{ Name, Node, Source, Attachment string }{Name: fmt.Sprint("vm-", i), Node: nodeName(i % nodes), Source: nodeName((i + 1) % nodes)}
	vm.Attachment = standin.AttachmentName("pv-"+vm.Name, "driver.longhorn.io", vm.Node)
	objects, err := shared.Clone()
	if err != nil {
		return err
	}
	uids := map[string]types.UID{}
	render := func(name string, data any) (string, error) {
		var text bytes.Buffer
		err := objects.ExecuteTemplate(&text, name, data)
		return text.String(), err
	}
	objects.Funcs(template.FuncMap{
		"uid":  func(kind string) types.UID { return uids[kind] },
		"list": func(items ...string) []string { return items },
		"indent": func(spaces int, name string, data any) (string, error) {
			text, err := render(name, data)
			return strings.ReplaceAll(text, "\n", "\n"+strings.Repeat(" ", spaces)), err
		},
	})
	for _, kind := range []string{
		"VirtualMachine", "VirtualMachineInstanceMigration", "VirtualMachineInstance", "Pod", "PersistentVolumeClaim", "PersistentVolume",
		"VolumeAttachment", "Volume", "Tickets", "Engine", "Replica", "Replica", "Replica",
	} {
		obj := &unstructured.Unstructured{}
		text, err := render(kind, vm)
		if err == nil {
			err = yaml.Unmarshal([]byte(text), obj)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", kind, err)
		}
		resource, _ := meta.UnsafeGuessKindToResource(obj.GroupVersionKind())
		api := c.dynamic.Resource(resource).Namespace(obj.GetNamespace())
		created, err := api.Create(c.ctx, obj, metav1.CreateOptions{})
		if err != nil {
			return err
		}
		uids[kind] = created.GetUID()
		// Only a VMI's status is no subresource. A migration learns its own UID.
		if kind == "VirtualMachineInstance" || obj.Object["status"] == nil {
			continue
		}
		if state, found, _ := unstructured.NestedFieldNoCopy(obj.Object, "status", "migrationState"); found {
			state.(map[string]any)["migrationUid"] = string(created.GetUID())
		}
		created.Object["status"] = obj.Object["status"]
		if _, err := api.UpdateStatus(c.ctx, created, metav1.UpdateOptions{}); err != nil {
			return err
		}
	}
	return nil
}
