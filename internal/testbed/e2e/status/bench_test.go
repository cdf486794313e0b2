// Package status_test measures a whole cluster's status, on an API server whose VMs only
// exist as objects.
package status_test

import (
	"context"
	"fmt"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/transport"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/controlplane"
	"github.com/belay-k8s/belay/internal/testbed/crds"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/volume/explain"
)

const (
	vms, stuck, nodes = 5000, 50, 100
	maxFloors         = 1.5
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// BenchmarkStatus compares a status with paged lists of the resources that it lists, made
// with the same client and thrown away.
func BenchmarkStatus(b *testing.B) {
	testbed.Silence()
	ctx := b.Context()
	plane := must(controlplane.Start(ctx))
	b.Cleanup(plane.Stop)
	fill(b, dynamic.NewForConfigOrDie(plane.Config()))

	config, seen := plane.Config(), &lists{}
	config.WrapTransport = transport.Wrappers(config.WrapTransport, func(next http.RoundTripper) http.RoundTripper { seen.next = next; return seen })
	host := belay.Host{Client: dynamic.NewForConfigOrDie(config)}
	explainer := must(explain.New(host, explain.Options{Tokens: must(cancellation.NewManager(host, cancellation.Options{}))}))
	timed := func(work func()) time.Duration {
		runtime.GC()
		started := time.Now()
		work()
		return time.Since(started)
	}
	status := func() {
		if found := must(explainer.Status(ctx, "")).Findings; len(found) != stuck {
			b.Fatalf("%d findings, want %d: %v", len(found), stuck, found[:min(3, len(found))])
		}
	}
	status()
	same := seen.all()
	var took, floor time.Duration
	for b.Loop() {
		took += timed(status)
		floor += timed(func() {
			for resource, namespace := range same {
				if _, err := kube.Pages(ctx, host.Client.Resource(resource).Namespace(namespace), metav1.ListOptions{}, func(metav1.Object) {}); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
	floors := took.Seconds() / floor.Seconds()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(took.Seconds()/float64(b.N), "s/status")
	b.ReportMetric(float64(len(same)), "resources")
	if b.ReportMetric(floors, "x-floor"); floors > maxFloors {
		b.Errorf("a status takes %.2f times as long as its lists, which is over %.1f", floors, maxFloors)
	}
}

// lists notes the first namespace in which each resource was listed.
type lists struct {
	next http.RoundTripper
	seen sync.Map
}

func (l *lists) RoundTrip(r *http.Request) (*http.Response, error) {
	reply, err := l.next.RoundTrip(r)
	if err == nil && reply.StatusCode == http.StatusOK && r.URL.Query().Has("limit") {
		parts, namespace := strings.Split(strings.Replace(r.URL.Path, "/api/", "/apis//", 1), "/"), ""
		if len(parts) > 5 {
			namespace = parts[5]
		}
		l.seen.LoadOrStore(schema.GroupVersionResource{Group: parts[2], Version: parts[3], Resource: parts[len(parts)-1]}, namespace)
	}
	return reply, err
}

func (l *lists) all() map[schema.GroupVersionResource]string {
	all := map[schema.GroupVersionResource]string{}
	for resource, namespace := range l.seen.Range {
		all[resource.(schema.GroupVersionResource)] = namespace.(string)
	}
	return all
}

// fill makes VMs of ten small objects each. Its CRDs have no schema and no status
// subresource, which halves the time that this takes.
func fill(b *testing.B, client dynamic.Interface) {
	b.Setenv("BELAY_UPSTREAM", "")
	ctx, started := b.Context(), time.Now()
	definitions := client.Resource(schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"})
	for _, resource := range must(crds.Install(ctx, client, "kubevirt", "longhorn", "harvester", "snapshots")) {
		patch := `[{"op":"add","path":"/spec/versions/0/subresources","value":{}}]`
		must(definitions.Patch(ctx, resource.GroupResource().String(), types.JSONPatchType, []byte(patch), metav1.PatchOptions{}))
	}
	cluster := vt.Cluster{}
	for i := range nodes {
		cluster.Nodes = append(cluster.Nodes, vt.Node{Name: fmt.Sprint("node-", i)})
	}
	for _, obj := range append([]*unstructured.Unstructured{vt.Object("v1", "Namespace", "", vt.Longhorn, vt.Fields{})}, cluster.Objects()...) {
		must(create(ctx, client, obj))
	}
	var adding errgroup.Group
	adding.SetLimit(32)
	for i := range vms {
		adding.Go(func() error { return addVM(ctx, client, i) })
	}
	must(0, adding.Wait())
	b.Logf("made %d VMs in %s", vms, time.Since(started).Round(time.Second))
}

func create(ctx context.Context, client dynamic.Interface, obj *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	obj.SetUID("")
	obj.SetResourceVersion("")
	resource, _ := meta.UnsafeGuessKindToResource(obj.GroupVersionKind())
	api := client.Resource(resource).Namespace(obj.GetNamespace())
	created, err := api.Create(ctx, obj, metav1.CreateOptions{})
	if err != nil || obj.GetKind() != "Pod" && resource.Group != "storage.k8s.io" || obj.Object["status"] == nil {
		return created, err
	}
	created.Object["status"] = obj.Object["status"]
	return api.UpdateStatus(ctx, created, metav1.UpdateOptions{})
}

// addVM makes the first ones stuck, in three ways.
func addVM(ctx context.Context, client dynamic.Interface, i int) error {
	name, node := fmt.Sprint("vm-", i), fmt.Sprint("node-", i%nodes)
	disk := vt.Attached(name, vt.Using(node))
	spec := vt.Fields{"volumes": []any{vt.Fields{"name": "root", "persistentVolumeClaim": vt.Fields{"claimName": name}}}}
	status := vt.Fields{"phase": "Running", "nodeName": node}
	virtual := func(kind string, content vt.Fields) *unstructured.Unstructured {
		return vt.Object("kubevirt.io/v1", kind, vt.Namespace, name, content)
	}
	objects := []*unstructured.Unstructured{virtual("VirtualMachine", vt.Fields{"spec": vt.Fields{"runStrategy": "Always", "template": vt.Fields{"spec": spec}}})}
	const longAgo = "2020-01-01T00:00:00Z"
	switch {
	case i >= stuck:
	case i%3 == 0:
		status["conditions"] = []any{vt.Fields{"type": "Paused", "status": "True", "reason": "PausedIOError", "lastTransitionTime": longAgo}}
	case i%3 == 1:
		disk.Engines = append(disk.Engines, vt.Engine{Active: true})
	default:
		objects = append(objects, virtual("VirtualMachineInstanceMigration", vt.Fields{"spec": vt.Fields{"vmiName": name}, "status": vt.Fields{
			"phase": "Pending", "phaseTransitionTimestamps": []any{vt.Fields{"phase": "Pending", "phaseTransitionTimestamp": longAgo}},
		}}))
	}
	vmi, err := create(ctx, client, virtual("VirtualMachineInstance", vt.Fields{"spec": spec, "status": status}))
	if err != nil {
		return err
	}
	for _, obj := range append(objects, vt.Cluster{Disks: []vt.Disk{disk}}.Objects()...) {
		if obj.GetKind() == "Pod" {
			obj.SetLabels(map[string]string{"kubevirt.io": "virt-launcher"})
			obj.SetOwnerReferences([]metav1.OwnerReference{*metav1.NewControllerRef(vmi, vmi.GroupVersionKind())})
		}
		if _, err := create(ctx, client, obj); err != nil {
			return fmt.Errorf("%s %s: %w", obj.GetKind(), obj.GetName(), err)
		}
	}
	return nil
}
