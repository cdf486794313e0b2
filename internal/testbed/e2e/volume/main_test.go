// The packages volume and finalizer share one control plane.
package volume_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{CRDs: []string{"kubevirt", "longhorn"}}) }

const (
	mine, theirs = "example.com/mine", "example.com/theirs"
	// brief is a grace period that is over at the next whole second.
	brief = time.Millisecond
)

var (
	kubevirtV1 = schema.GroupVersion{Group: "kubevirt.io", Version: "v1"}
	vms        = kubevirtV1.WithResource("virtualmachines")
	vmis       = kubevirtV1.WithResource("virtualmachineinstances")
	vmims      = kubevirtV1.WithResource("virtualmachineinstancemigrations")

	passes = finalizer.Guard{Why: "its work is done", Check: func(context.Context, *unstructured.Unstructured) ([]belay.Blocker, error) {
		return nil, nil
	}}
)

// fixture is a cell, and an account with some roles.
type fixture struct {
	*testbed.Cell
	t      testing.TB
	ctx    context.Context
	client *testbed.Client
}

var teardownRoles = []string{"teardown", "tokens", "evidence-reader"}

// newFixture makes the test parallel, and gives it teardown's roles.
func newFixture(t *testing.T, opts testbed.CellOptions) *fixture {
	t.Parallel()
	return fixtureFor(t, opts, teardownRoles...)
}

func fixtureFor(t testing.TB, opts testbed.CellOptions, roles ...string) *fixture {
	cell := testbed.NewCell(t, opts)
	return &fixture{Cell: cell, t: t, ctx: t.Context(), client: cell.Client(roles...)}
}

var noNodes, twoNodes = testbed.CellOptions{Nodes: -1}, testbed.CellOptions{Nodes: 2}

func (f *fixture) editor(host belay.Host, opts finalizer.Options) *finalizer.Editor {
	editor, err := finalizer.NewEditor(host, opts)
	f.Must(err)
	return editor
}

func (f *fixture) plan(stages ...finalizer.Stage) *finalizer.Plan {
	plan, err := finalizer.NewPlan(stages...)
	f.Must(err)
	return plan
}

// claim creates one that never binds.
func (f *fixture) claim(namespace, name string, finalizers ...string) finalizer.Object {
	created, err := f.Kube.CoreV1().PersistentVolumeClaims(namespace).Create(f.ctx, &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: name, Finalizers: finalizers},
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources:   corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}},
		},
	}, metav1.CreateOptions{})
	f.Must(err)
	return finalizer.ObjectOf(standin.Claims, "PersistentVolumeClaim", created)
}

// create stores a KubeVirt object that no controller looks after.
func (f *fixture) create(resource schema.GroupVersionResource, kind, name string, content map[string]any, finalizers ...string) finalizer.Object {
	obj := &unstructured.Unstructured{Object: content}
	obj.SetGroupVersionKind(kubevirtV1.WithKind(kind))
	obj.SetName(name)
	obj.SetFinalizers(finalizers)
	created, err := f.Dynamic.Resource(resource).Namespace(f.Namespace).Create(f.ctx, obj, metav1.CreateOptions{})
	f.Must(err)
	return finalizer.ObjectOf(resource, kind, created)
}

func (f *fixture) createVMI(name string, status map[string]any, finalizers ...string) finalizer.Object {
	spec := map[string]any{"domain": map[string]any{"devices": map[string]any{}}}
	return f.create(vmis, "VirtualMachineInstance", name, map[string]any{"spec": spec, "status": status}, finalizers...)
}

func (f *fixture) get(resource schema.GroupVersionResource, namespace, name string) *unstructured.Unstructured {
	f.t.Helper()
	obj, err := f.Dynamic.Resource(resource).Namespace(namespace).Get(f.ctx, name, metav1.GetOptions{})
	f.Must(err)
	return obj
}

func (f *fixture) find(resource schema.GroupVersionResource, namespace, name string) finalizer.Object {
	f.t.Helper()
	obj := f.get(resource, namespace, name)
	return finalizer.ObjectOf(resource, obj.GetKind(), obj)
}

func (f *fixture) has(obj finalizer.Object, name string) bool {
	f.t.Helper()
	return slices.Contains(f.get(obj.Resource, obj.Namespace, obj.Name).GetFinalizers(), name)
}

func (f *fixture) remove(objects ...finalizer.Object) {
	f.t.Helper()
	for _, obj := range objects {
		f.Must(f.Dynamic.Resource(obj.Resource).Namespace(obj.Namespace).Delete(f.ctx, obj.Name, metav1.DeleteOptions{}))
	}
}

type step func() (belay.Progress, error)

func (f *fixture) untilDone(what string, step step) {
	f.t.Helper()
	f.Eventually(what, func() error {
		progress, err := step()
		if err == nil && !progress.Done {
			err = fmt.Errorf("not done: %+v", progress)
		}
		return err
	})
}

// untilBlocked returns the blocker with that reason. Being done first is a failure.
func (f *fixture) untilBlocked(reason belay.Reason, step step) (found belay.Blocker) {
	f.t.Helper()
	f.Eventually("the blocker "+string(reason), func() error {
		progress, err := step()
		if progress.Done {
			f.t.Fatalf("done, without the blocker %s", reason)
		}
		for _, found = range progress.Blockers {
			if found.Reason == reason {
				return nil
			}
		}
		return fmt.Errorf("%+v, %w", progress, err)
	})
	return found
}

// gone returns the revision at which the object disappeared.
func (f *fixture) gone(resource schema.GroupVersionResource, name string) uint64 {
	f.t.Helper()
	return f.Await(name+" to go", func(e testbed.Entry) bool { return e.Is(resource, name) && e.Gone }).Revision
}

// overrides returns the messages of the Events that overrides left about an object.
func (f *fixture) overrides(obj finalizer.Object) (messages []string) {
	events, err := f.Kube.CoreV1().Events("").List(f.ctx, metav1.ListOptions{
		FieldSelector: "reason=" + "OverridingFinalizer" + ",involvedObject.uid=" + string(obj.UID),
	})
	f.Must(err)
	for _, event := range events.Items {
		messages = append(messages, event.Message)
	}
	return messages
}

func (f *fixture) assertBefore(what string, earlier uint64, than string, later uint64) {
	f.t.Helper()
	if earlier >= later {
		f.t.Errorf("%s at revision %d, but %s at %d", what, earlier, than, later)
	}
}

// recorder counts a host's Events by reason.
type recorder struct {
	mu      sync.Mutex
	reasons map[belay.Reason]int
}

func (r *recorder) Event(_ runtime.Object, _, reason, _ string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.reasons == nil {
		r.reasons = map[belay.Reason]int{}
	}
	r.reasons[belay.Reason(reason)]++
}

func (r *recorder) count(reason belay.Reason) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.reasons[reason]
}
