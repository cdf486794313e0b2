package longhorn

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{CRDs: []string{"longhorn"}}) }

// vol is the volume's name, as in the recordings. To Kubernetes every cell's is
// the same volume, so only one test may give it a pod.
const vol = "vol"

// play is a cell with Longhorn and one volume. Nodes are numbered from 1.
type play struct {
	*testbed.Cell
	t    *testing.T
	ctx  context.Context
	lh   *longhorn.Longhorn
	disk longhorn.Disk

	began     uint64
	originals map[string]bool
}

func newCell(t *testing.T, nodes int) *play {
	t.Helper()
	testbed.Long(t)
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: nodes})
	lh, err := longhorn.Start(cell.World, longhorn.Options{})
	cell.Must(err)
	ctx, cancel := context.WithTimeout(cell.Context(), 2*testbed.Patience)
	t.Cleanup(cancel)
	return &play{Cell: cell, t: t, ctx: ctx, lh: lh}
}

// newPlay begins with the volume attached to node 1, and a replica on each of
// the last three nodes.
func newPlay(t *testing.T, nodes int) *play {
	t.Helper()
	p := newCell(t, nodes)
	p.create(longhorn.VolumeOptions{ReplicaNodes: p.Nodes[nodes-3:]})
	p.publish(1)
	s := p.settle()
	p.began, _ = strconv.ParseUint(s.Attachment.ResourceVersion, 10, 64)
	p.originals = map[string]bool{}
	for _, r := range s.Replicas {
		p.originals[r.Name] = true
	}
	return p
}

func (p *play) create(opts longhorn.VolumeOptions) {
	p.t.Helper()
	var err error
	opts.Handle = vol
	p.disk, err = p.lh.CreateVolume(p.ctx, "disk", opts)
	p.Must(err)
}

func (p *play) node(n int) string { return p.Nodes[n-1] }

// short drops the cell's name from those of nodes.
func (p *play) short(text string) string { return strings.ReplaceAll(text, p.Unique(""), "") }

func (p *play) settle() longhorn.State {
	p.t.Helper()
	s, err := p.lh.Settle(p.ctx, vol)
	p.Must(err)
	return s
}

func (p *play) await(done func(longhorn.State) bool) {
	p.t.Helper()
	p.Must(p.lh.Await(p.ctx, vol, done))
}

func (p *play) publish(n int) {
	p.t.Helper()
	p.Must(p.lh.Publish(p.ctx, vol, p.node(n)))
}

// request is publish without the wait.
func (p *play) request(n int) {
	p.t.Helper()
	p.Must(p.lh.Attach(p.ctx, vol, p.node(n)))
}

func (p *play) unpublish(n int) {
	p.t.Helper()
	p.Must(p.lh.Unpublish(p.ctx, vol, p.node(n)))
}

func (p *play) addDirectly(n int) {
	p.t.Helper()
	p.Must(p.lh.AddTicket(p.ctx, vol, longhorn.NewTicket(longhorn.TicketID(vol, p.node(n)), longhorn.TicketCSI, p.node(n), false)))
}

func (p *play) die(n int) {
	p.t.Helper()
	p.Machine(p.node(n)).PowerOff()
	p.settle()
}

func (p *play) notice(n int) {
	p.t.Helper()
	p.MarkUnknown(p.node(n))
	p.awaitNode(n, "KubernetesNodeNotReady")
	p.settle()
}

func (p *play) awaitNode(n int, want string) {
	p.t.Helper()
	p.Until(fmt.Sprintf("Longhorn's node %d to have reason %q", n, want), func() bool {
		_, reason := p.lh.NodeReady(p.node(n))
		return reason == want
	})
}

func (p *play) failInstanceManager(n int) {
	p.t.Helper()
	p.Must(p.lh.FailInstanceManager(p.ctx, p.node(n)))
	p.settle()
}

func (p *play) pause(controller longhorn.Controller) *longhorn.Pause {
	return p.lh.Pause(controller, vol)
}

func (p *play) reach(pause *longhorn.Pause) {
	p.t.Helper()
	select {
	case <-pause.Reached:
	case <-p.ctx.Done():
		p.t.Fatal("the controller never paused")
	}
}

func (p *play) patch(resource schema.GroupVersionResource, name, body string, subresource ...string) error {
	_, err := p.Dynamic.Resource(resource).Namespace(p.LonghornNamespace).Patch(p.ctx, name, types.MergePatchType, []byte(body), metav1.PatchOptions{}, subresource...)
	return err
}

func (p *play) delete(resource schema.GroupVersionResource, name string) error {
	return p.Dynamic.Resource(resource).Namespace(p.LonghornNamespace).Delete(p.ctx, name, metav1.DeleteOptions{})
}

func (p *play) setMigrationNode(node string) error {
	return p.patch(longhorn.Volumes, vol, fmt.Sprintf(`{"spec":{"migrationNodeID":%q}}`, node))
}

// refused checks the status code and text of an error.
func (p *play) refused(err error, code int32, text string) {
	p.t.Helper()
	var status apierrors.APIStatus
	if !errors.As(err, &status) || status.Status().Code != code || !strings.Contains(err.Error(), text) {
		p.t.Fatalf("got %v, want HTTP %d with %q", err, code, text)
	}
}

// rests checks what the volume is like once Longhorn has nothing left to do.
func (p *play) rests(want string) longhorn.State {
	p.t.Helper()
	s := p.settle()
	if got := outcomeOf(s, p.short).volume; got != want {
		p.t.Fatalf("the volume rests %q, want %q:\n%s", got, want, s)
	}
	return s
}

// failsClause checks the rollback predicate for node 1. Clause 0 means that it holds.
func (p *play) failsClause(want int) {
	p.t.Helper()
	p.settle()
	if err := p.lh.RolledBack(p.ctx, vol, p.node(1)); clauseOf(err) != want {
		p.t.Fatalf("RolledBack = %v, want clause %d to fail", err, want)
	}
}

func clauseOf(err error) int {
	var failed *longhorn.ClauseError
	switch {
	case errors.As(err, &failed):
		return failed.Clause
	case err != nil:
		return -1
	}
	return 0
}

// servedOn checks the ground truth.
func (p *play) servedOn(nodes ...int) {
	p.t.Helper()
	var want []string
	for _, n := range nodes {
		want = append(want, p.node(n))
	}
	if got := p.Truth.Served(vol); !slices.Equal(got, want) {
		p.t.Fatalf("the volume is really served on %v, want %v", got, want)
	}
}

func (p *play) createThirdEngine(s longhorn.State) error {
	engine := &unstructured.Unstructured{Object: map[string]any{"spec": map[string]any{"volumeName": vol}}}
	engine.SetGroupVersionKind(s.Engines[0].GroupVersionKind())
	engine.SetName("vol-e-2")
	_, err := p.Dynamic.Resource(longhorn.Engines).Namespace(p.LonghornNamespace).Create(p.ctx, engine, metav1.CreateOptions{})
	return err
}
