package testbed

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os/exec"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/attacher"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubelet"
)

// CellOptions configure a cell.
type CellOptions struct {
	// Nodes is how many there are: 3 by default, and none if negative.
	Nodes int
	// Tenants is how many further namespaces there are for workloads.
	Tenants int
	// Scale multiplies the stand-ins' recorded delays. The default is 0.05.
	Scale float64
	// Heartbeat is how often kubelets renew their Leases. The default is 10 s.
	Heartbeat time.Duration
}

// Cell is one test's slice of a control plane: four namespaces and some nodes,
// with kubelets and a CSI attacher. Name cluster-scoped objects with Unique.
//
// When the test ends, the cell fails it for any violation of the ground truth
// and any unguarded deletion, prints its journal if it failed, and is emptied.
type Cell struct {
	*standin.World
	// Clients are the administrator's, for the test's own reads and writes.
	standin.Clients
	Bed      *Bed
	Journal  *Journal
	Kubelets *kubelet.Kubelets
	Attacher *attacher.Attacher

	t      T
	mu     sync.Mutex
	writes []Write
}

// NewCell returns a cell on the control plane of Main.
func NewCell(t T, opts CellOptions) *Cell {
	t.Helper()
	return Shared(t).NewCell(t, opts)
}

// NewCell returns a cell, which ends with t.
func (b *Bed) NewCell(t T, opts CellOptions) *Cell {
	t.Helper()
	name := fmt.Sprintf("c%03d", b.serial.Add(1))
	layout := standin.Layout{
		Name: name, Namespace: name + "-default", TokenNamespace: name + "-harvester",
		LonghornNamespace: name + "-longhorn", EvidenceNamespace: name + "-fencing",
		Scale: cmp.Or(opts.Scale, 0.05),
	}
	if opts.Nodes == 0 && !b.opts.APIServerOnly {
		opts.Nodes = 3
	}
	for i := range opts.Nodes {
		layout.Nodes = append(layout.Nodes, fmt.Sprintf("%s-node-%d", name, i+1))
	}
	for i := range opts.Tenants {
		layout.Tenants = append(layout.Tenants, fmt.Sprintf("%s-tenant-%d", name, i+1))
	}
	journal := &Journal{authors: b.cluster.Authors, started: time.Now()}
	c := &Cell{World: b.cluster.NewWorld(layout, journal.Notef), Clients: b.cluster.As("test"), Bed: b, Journal: journal, t: t}
	t.Cleanup(c.finish)

	for _, namespace := range layout.Namespaces() {
		_, err := c.Kube.CoreV1().Namespaces().Create(c.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{
			Name:        namespace,
			Labels:      map[string]string{standin.CellLabel: name},
			Annotations: map[string]string{"scheduler.alpha.kubernetes.io/node-selector": standin.CellLabel + "=" + name},
		}}, metav1.CreateOptions{})
		c.Must(err)
	}
	for _, resource := range b.journaled {
		_, err := c.Watch(resource, func(event standin.Event) { journal.record(resource, event) })
		c.Must(err)
	}
	var err error
	c.Kubelets, err = kubelet.Start(c.World, kubelet.Options{Heartbeat: opts.Heartbeat})
	c.Must(err)
	c.Attacher, err = attacher.Start(c.World)
	c.Must(err)
	return c
}

// Must fails the test on an error.
func (c *Cell) Must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatalf("%v", err)
	}
}

// MarkUnknown skips the 50 seconds after which Kubernetes gives up on a node
// that is off or cut off.
func (c *Cell) MarkUnknown(node string) {
	c.t.Helper()
	c.Must(c.Kubelets.MarkUnknown(c.Context(), node))
}

// Kubectl runs the real kubectl as the administrator, and returns its standard
// output. An error carries its standard error.
func (c *Cell) Kubectl(args ...string) (string, error) {
	flags := []string{"--kubeconfig", c.Bed.Kubeconfig(), "--cache-dir", c.Bed.Dir() + "/kubectl"}
	cmd := exec.CommandContext(c.Context(), c.Bed.Kubectl(), append(flags, args...)...)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("kubectl %q: %w: %s", args, err, &stderr)
	}
	return string(out), err
}

func (c *Cell) finish() {
	c.Close()
	for _, violation := range c.Truth.TakeViolations() {
		c.t.Errorf("safety violation: %s", violation)
	}
	if c.t.Failed() {
		c.t.Logf("journal of cell %s:\n%s", c.Name, c.Journal)
	}
	c.empty()
}

// empty takes the cell's load off the control plane, as far as it can. Deleting
// the namespaces would cost more than the test did.
func (c *Cell) empty() {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	now := metav1.DeleteOptions{GracePeriodSeconds: ptr.To[int64](0)}
	for _, kind := range []string{"statefulsets", "daemonsets", "deployments"} {
		for _, namespace := range c.Namespaces() {
			if c.Journal.hasControlledPod(namespace) {
				resource := schema.GroupVersionResource{Group: "apps", Version: "v1", Resource: kind}
				_ = c.Dynamic.Resource(resource).Namespace(namespace).DeleteCollection(ctx, now, metav1.ListOptions{})
			}
		}
	}
	for _, resource := range c.Bed.journaled {
		informer, err := c.Informer(resource)
		if err != nil {
			continue
		}
		objects, _ := informer.Lister().List(labels.Everything())
		for _, item := range objects {
			if object, err := meta.Accessor(item); err == nil && c.Owns(object) {
				api := c.Dynamic.Resource(resource).Namespace(object.GetNamespace())
				_ = api.Delete(ctx, object.GetName(), now)
				if len(object.GetFinalizers()) > 0 {
					_, _ = api.Patch(ctx, object.GetName(), types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
				}
			}
		}
	}
	for _, node := range c.Nodes {
		_ = c.Kube.CoordinationV1().Leases(corev1.NamespaceNodeLease).Delete(ctx, node, now)
	}
}
