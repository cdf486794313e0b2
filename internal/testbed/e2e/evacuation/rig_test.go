package evacuation_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func TestMain(m *testing.M) {
	testbed.Main(m, testbed.Options{CRDs: []string{"kubevirt", "nodemaintenance"}})
}

var (
	roles        = []string{"tokens", "migration-owner", "evacuation"}
	maintenances = schema.GroupVersionResource{Group: "nodemaintenance.medik8s.io", Version: "v1beta1", Resource: "nodemaintenances"}
)

// rig is a cell of two nodes, in which the migration roles run.
type rig struct {
	*testbed.Cell
	t   *testing.T
	ctx context.Context
	kv  *kubevirt.KubeVirt
	// node is the one that is drained, and refuge the other.
	node, refuge string
	// user runs no loop, like the kubectl plugin.
	user *process
}

func newRig(t *testing.T, opts kubevirt.Options) *rig {
	t.Parallel()
	return serialRig(t, opts)
}

func serialRig(t *testing.T, opts kubevirt.Options) *rig {
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: 2})
	r := &rig{Cell: cell, t: t, ctx: t.Context(), node: cell.Nodes[0], refuge: cell.Nodes[1]}
	opts.Heartbeat = time.Minute
	kv, err := kubevirt.Start(cell.World, opts)
	if errors.Is(err, kubevirt.ErrOtherRelease) {
		t.Skip(err)
	}
	r.kv = must(kv, err)(r)
	r.user = must(r.build(r.Host(roles...), evacuation.Options{}))(r)

	host := r.Host("tokens", "migration-owner", "migration-compute", "migration-storage")
	tokens := must(cancellation.NewManager(host, cancellation.Options{Namespace: r.TokenNamespace}))(r)
	r.background(tokens.Run, must(migration.New(host, tokens, r.migrationOptions()))(r).Run)
	return r
}

func must[T any](value T, err error) func(*rig) T {
	return func(r *rig) T {
		r.t.Helper()
		r.Must(err)
		return value
	}
}

func (r *rig) migrationOptions(roles ...migration.Role) migration.Options {
	return migration.Options{Roles: roles, Namespace: r.Namespace, KubeVirtNamespace: r.TokenNamespace, LonghornNamespace: r.LonghornNamespace}
}

type process struct {
	*evacuation.Controller
	tokens *cancellation.Manager
}

func (r *rig) build(host belay.Host, opts evacuation.Options) (*process, error) {
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: r.TokenNamespace})
	if err != nil {
		return nil, err
	}
	owner, err := migration.New(host, tokens, r.migrationOptions(migration.Owner))
	if err != nil {
		return nil, err
	}
	opts.Namespace, opts.KubeVirtNamespace = r.Namespace, r.TokenNamespace
	controller, err := evacuation.New(host, tokens, owner, opts)
	return &process{controller, tokens}, err
}

// serve is one life of a controller.
func (r *rig) serve(ctx context.Context, host belay.Host, opts evacuation.Options) error {
	p, err := r.build(host, opts)
	if err != nil {
		return err
	}
	return crash.RunAll(ctx, p.tokens.Run, p.Run)
}

func (r *rig) run(opts evacuation.Options) (stop func()) {
	host := r.Host(roles...)
	return r.background(func(ctx context.Context) error { return r.serve(ctx, host, opts) })
}

func (r *rig) background(loops ...func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(r.ctx)
	var running sync.WaitGroup
	running.Go(func() {
		if err := crash.RunAll(ctx, loops...); err != nil {
			r.t.Errorf("Run: %v", err)
		}
	})
	stop = func() { cancel(); running.Wait() }
	r.t.Cleanup(stop)
	return stop
}

// vms starts a VM on the node for each of the options.
func (r *rig) vms(all ...kubevirt.VMOptions) []*kubevirt.VM {
	r.t.Helper()
	vms := make([]*kubevirt.VM, len(all))
	var group errgroup.Group
	group.SetLimit(10)
	for i, opts := range all {
		opts.Name = fmt.Sprint("vm", i+1)
		group.Go(func() (err error) {
			vms[i], err = r.kv.CreateVM(r.ctx, opts)
			return err
		})
	}
	r.Must(group.Wait())
	return vms
}

func (r *rig) withDisk(name string) kubevirt.VMOptions {
	return kubevirt.VMOptions{Claims: []string{r.CreateClaim(testbed.Claim{Name: name, Shared: true}).Name}}
}

func keyOf(vm *kubevirt.VM) types.NamespacedName {
	return types.NamespacedName{Namespace: vm.Namespace, Name: vm.Name}
}

func (r *rig) patchNode(patch string) {
	r.t.Helper()
	must(r.Kube.CoreV1().Nodes().Patch(r.ctx, r.node, types.MergePatchType, []byte(patch), metav1.PatchOptions{}))(r)
}

func (r *rig) cordon(on bool) { r.patchNode(fmt.Sprintf(`{"spec":{"unschedulable":%t}}`, on)) }

// taint returns once KubeVirt's cache shows the change.
func (r *rig) taint(on bool) {
	r.t.Helper()
	if on {
		r.patchNode(fmt.Sprintf(`{"spec":{"taints":[{"key":%q,"effect":%q}]}}`, kubevirt.DrainTaint, corev1.TaintEffectNoSchedule))
	} else {
		r.patchNode(`{"spec":{"taints":null}}`)
	}
	nodes := must(r.Informer(standin.Nodes))(r).Lister()
	r.Until("KubeVirt to see the node's taints", func() bool {
		node, err := nodes.Get(r.node)
		return err == nil && on == slices.ContainsFunc(node.(*corev1.Node).Spec.Taints, func(t corev1.Taint) bool { return t.Key == kubevirt.DrainTaint })
	})
}

// maintain creates a NodeMaintenance. The test plays its operator's evictions.
func (r *rig) maintain() (end func()) {
	obj := &unstructured.Unstructured{Object: map[string]any{"spec": map[string]any{"nodeName": r.node}}}
	obj.SetGroupVersionKind(maintenances.GroupVersion().WithKind("NodeMaintenance"))
	obj.SetName(r.Unique("maintenance"))
	must(r.Dynamic.Resource(maintenances).Create(r.ctx, obj, metav1.CreateOptions{}))(r)
	r.cordon(true)
	return func() { r.Must(r.Dynamic.Resource(maintenances).Delete(r.ctx, obj.GetName(), metav1.DeleteOptions{})) }
}

// next waits for a migration other than the known ones. KubeVirt makes a
// replacement only at a heartbeat, so it is given some.
func (r *rig) next(vm *kubevirt.VM, known ...*kubevirt.Migration) *kubevirt.Migration {
	r.t.Helper()
	r.Until("a migration of "+vm.Name, func() bool {
		r.kv.Skip(0)
		return len(r.made(vm)) > len(known)
	})
	return must(vm.AwaitMigration(r.ctx, known...))(r)
}

// made returns the creation of each migration that the VM has ever had.
func (r *rig) made(vm *kubevirt.VM) []testbed.Entry {
	return slices.DeleteFunc(r.Journal.Entries(), func(e testbed.Entry) bool {
		return e.Resource.GroupResource() != kubevirt.VMIMs.GroupResource() || e.Old != nil || e.Object.GetLabels()[kubevirt.LabelVMIName] != vm.Name
	})
}

// expect checks where a VM really runs, and how many migrations it has had.
func (r *rig) expect(vm *kubevirt.VM, node string, migrations int) {
	r.t.Helper()
	r.Until("the journal to catch up", func() bool { return len(r.made(vm)) >= migrations })
	if made := len(r.made(vm)); vm.RunsOn() != node || made != migrations {
		r.t.Errorf("after %d migrations, %s; want it on %s after %d", made, vm, node, migrations)
	}
}

func (r *rig) awaitToken(uid types.UID, what string, holds func(cancellation.Token) bool) (token cancellation.Token) {
	r.t.Helper()
	r.Eventually("a token that "+what, func() (err error) {
		if token, err = r.user.tokens.Get(r.ctx, uid); err == nil && !holds(token) {
			err = fmt.Errorf("%s is %s, parent %q, outcome %q, blockers %v", token.Subject.Ref(), token.State, token.Parent, token.Outcome, token.Blockers)
		}
		return err
	})
	return token
}

func (r *rig) awaitOutcome(uid types.UID, want cancellation.Outcome) cancellation.Token {
	r.t.Helper()
	token := r.awaitToken(uid, "is settled", cancellation.Token.Settled)
	if token.Outcome != want {
		r.t.Fatalf("%s ended as %s (%s), want %s", token.Subject.Ref(), token.Outcome, token.Note, want)
	}
	return token
}

// drain waits for the node to have a token, and returns the latest one's UID.
func (r *rig) drain() (uid types.UID) {
	r.t.Helper()
	r.Until("a drain's token", func() bool {
		for _, token := range must(r.user.tokens.Find(r.ctx, belay.Ref{Kind: "Drain", Name: r.node}))(r) {
			uid = token.Subject.UID
		}
		return uid != ""
	})
	return uid
}

func (r *rig) awaitAdopted(m *kubevirt.Migration, drain types.UID) {
	r.t.Helper()
	r.awaitToken(m.UID, "is the drain's child", func(t cancellation.Token) bool { return t.Parent == drain })
}

func has(blockers []belay.Blocker, reason belay.Reason, object string) bool {
	return slices.ContainsFunc(blockers, func(b belay.Blocker) bool { return b.Reason == reason && b.Object.Name == object && b.Remedy != "" })
}

func (r *rig) expectBlocker(blockers []belay.Blocker, reason belay.Reason, object string) {
	r.t.Helper()
	if !has(blockers, reason, object) {
		r.t.Errorf("want the blocker %s on %s; got %v", reason, object, blockers)
	}
}

func (r *rig) awaitBlocker(uid types.UID, reason belay.Reason, object string) {
	r.t.Helper()
	r.awaitToken(uid, fmt.Sprintf("has the blocker %s on %s", reason, object), func(t cancellation.Token) bool { return has(t.Blockers, reason, object) })
}
