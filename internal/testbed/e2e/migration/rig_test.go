package migration_test

import (
	"bytes"
	"context"
	"encoding/json"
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
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/attacher"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// Harvester's CRDs are left out, as on a cluster that has only KubeVirt and Longhorn.
func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{CRDs: []string{"kubevirt", "longhorn"}}) }

var allRoles = []migration.Role{migration.Owner, migration.Compute, migration.Storage}

// rig is a cell with a VM on its first node. The cell checks after every write
// that the guest keeps its disks and that belay deletes no pod that holds it.
type rig struct {
	*testbed.Cell
	t   testing.TB
	ctx context.Context
	kv  *kubevirt.KubeVirt
	lh  *longhorn.Longhorn
	vm  *kubevirt.VM
	// disks are the VM's Longhorn volumes.
	disks                 []longhorn.Disk
	source, target, third string
	// tokens belongs to the user who cancels.
	tokens *cancellation.Manager
}

// newRig has a VM with one Longhorn disk.
func newRig(t *testing.T) *rig {
	t.Parallel()
	r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{}).withLonghorn()
	return r.withVM(kubevirt.VMOptions{Claims: r.claims("root")})
}

// longUnless leaves a variant that adds little to the long run.
func longUnless(t *testing.T, short bool) {
	if !short {
		testbed.Long(t)
	}
}

func emptyRig(t testing.TB, cell *testbed.Cell, opts kubevirt.Options) *rig {
	ctx, cancel := context.WithTimeout(t.Context(), 4*testbed.Patience)
	t.Cleanup(cancel)
	r := &rig{Cell: cell, t: t, ctx: ctx, source: cell.Nodes[0], target: cell.Nodes[1], third: cell.Nodes[2]}
	opts.Heartbeat = time.Minute // Upstream's own. Each beat wakes half the control plane.
	kv, err := kubevirt.Start(cell.World, opts)
	if errors.Is(err, kubevirt.ErrOtherRelease) {
		t.Skip(err)
	}
	r.kv = must(kv, err)(r)
	r.tokens = must(cancellation.NewManager(cell.Host("tokens"), cancellation.Options{Namespace: cell.TokenNamespace}))(r)
	return r
}

func must[T any](value T, err error) func(*rig) T {
	return func(r *rig) T {
		r.t.Helper()
		r.Must(err)
		return value
	}
}

func (r *rig) withLonghorn() *rig {
	r.lh = must(longhorn.Start(r.World, longhorn.Options{}))(r)
	return r
}

func (r *rig) withVM(opts kubevirt.VMOptions) *rig {
	r.vm = must(r.kv.CreateVM(r.ctx, opts))(r)
	return r
}

// claims makes Longhorn disks whose handles differ from their volumes' names.
func (r *rig) claims(names ...string) []string {
	for _, name := range names {
		opts := longhorn.VolumeOptions{Handle: r.Unique("handle-" + name), ReplicaNodes: []string{r.third}}
		r.disks = append(r.disks, must(r.lh.CreateVolume(r.ctx, name, opts))(r))
	}
	return names
}

// process is one controller, with exactly the rights of its roles.
type process struct {
	*migration.Controller
	client *testbed.Client
	tokens *cancellation.Manager
	stop   func()
}

func grantsOf(roles []migration.Role) []string {
	grants := []string{"tokens", "evidence-reader"}
	for _, role := range roles {
		grants = append(grants, "migration-"+string(role))
	}
	return grants
}

func (r *rig) process(opts migration.Options, roles ...migration.Role) *process {
	client := r.Client(grantsOf(roles)...)
	return r.processAs(client, client.Host(), opts, roles...)
}

func (r *rig) processAs(client *testbed.Client, host belay.Host, opts migration.Options, roles ...migration.Role) *process {
	client.Before(r.checkOutcome)
	opts.Roles = roles
	tokens, controller, err := r.build(host, opts)
	r.Must(err)
	return &process{Controller: controller, client: client, tokens: tokens}
}

// build confines belay to the cell.
func (r *rig) build(host belay.Host, opts migration.Options) (*cancellation.Manager, *migration.Controller, error) {
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: r.TokenNamespace})
	if err != nil {
		return nil, nil, err
	}
	if opts.Evidence, err = fencing.NewStore(host, fencing.StoreOptions{Namespace: r.EvidenceNamespace}); err != nil {
		return nil, nil, err
	}
	opts.Namespace, opts.KubeVirtNamespace, opts.LonghornNamespace = r.Namespace, r.TokenNamespace, r.LonghornNamespace
	controller, err := migration.New(host, tokens, opts)
	return tokens, controller, err
}

func (r *rig) start(p *process) *process {
	ctx, cancel := context.WithCancel(r.ctx)
	var running sync.WaitGroup
	for _, run := range []func(context.Context) error{p.tokens.Run, p.Run} {
		running.Go(func() {
			if err := run(ctx); err != nil {
				r.t.Errorf("Run: %v", err)
			}
		})
	}
	p.stop = func() { cancel(); running.Wait() }
	r.t.Cleanup(p.stop)
	return p
}

// run starts one process that plays every role.
func (r *rig) run(opts migration.Options) *process { return r.start(r.process(opts, allRoles...)) }

// runApart starts each role in a process of its own, and returns the owner's.
func (r *rig) runApart(opts migration.Options) *process {
	r.start(r.process(opts, migration.Compute))
	r.start(r.process(opts, migration.Storage))
	return r.start(r.process(opts, migration.Owner))
}

// checkOutcome holds an outcome to the ground truth at the moment that it is written.
func (r *rig) checkOutcome(w testbed.Write) error {
	says := func(text string) bool { return bytes.Contains(w.Body, []byte(text)) }
	if !w.Is("update", standin.Leases) || says("has taken over") || says("forged-") || r.vm == nil {
		return nil
	}
	var err error
	switch {
	case says(`outcome":"Aborted"`):
		err = r.servedOnlyOn(r.source)
	case says(`outcome":"Migrated"`):
		err = r.servedOnlyOn(r.target)
	}
	if err != nil && r.ctx.Err() == nil {
		r.t.Errorf("an outcome was written too soon: %v", err)
	}
	return nil
}

func (r *rig) servedOnlyOn(node string) error {
	if got := r.vm.RunsOn(); got != node {
		return fmt.Errorf("the guest runs on %q, not on %s", got, node)
	}
	// The reads run at once, since checkOutcome makes them within a step's ten seconds.
	var reads errgroup.Group
	for _, disk := range r.disks {
		reads.Go(func() error {
			if err := r.lh.RolledBack(r.ctx, disk.Handle, node); err != nil {
				return fmt.Errorf("volume %s: %w", disk.Handle, err)
			}
			return nil
		})
	}
	reads.Go(func() error { return r.attachedOnlyTo(node) })
	return reads.Wait()
}

func (r *rig) attachedOnlyTo(node string) error {
	attachments, err := r.Kube.StorageV1().VolumeAttachments().List(r.ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, attachment := range attachments.Items {
		if on := attachment.Spec.NodeName; on != node && slices.Contains(r.Nodes, on) {
			return fmt.Errorf("a VolumeAttachment remains on %s", on)
		}
	}
	return nil
}

func (r *rig) migrate(holdAt kubevirt.Point) *kubevirt.Migration {
	return must(r.vm.Migrate(r.ctx, kubevirt.MigrateOptions{To: r.target, HoldAt: holdAt}))(r)
}

func keyOf(m *kubevirt.Migration) types.NamespacedName {
	return types.NamespacedName{Namespace: m.Namespace, Name: m.Name}
}

func (r *rig) awaitToken(m *kubevirt.Migration, what string, holds func(cancellation.Token) bool) (token cancellation.Token) {
	r.t.Helper()
	r.Eventually("a token that "+what, func() (err error) {
		if token, err = r.tokens.Get(r.ctx, m.UID); err == nil && !holds(token) {
			err = fmt.Errorf("it is %s (%s), outcome %q, blockers %v", token.State, token.Cause.Kind, token.Outcome, token.Blockers)
		}
		return err
	})
	return token
}

func (r *rig) token(m *kubevirt.Migration) cancellation.Token {
	r.t.Helper()
	return r.awaitToken(m, "exists", func(cancellation.Token) bool { return true })
}

func (r *rig) cancel(m *kubevirt.Migration) {
	r.t.Helper()
	r.token(m)
	must(r.tokens.Cancel(r.ctx, m.UID, cancellation.CauseRequested, "changed my mind"))(r)
}

func (r *rig) awaitOutcome(m *kubevirt.Migration, want cancellation.Outcome) cancellation.Token {
	r.t.Helper()
	token := r.awaitToken(m, "is settled", cancellation.Token.Settled)
	if token.Outcome != want {
		r.t.Fatalf("the outcome is %s (%s), want %s", token.Outcome, token.Note, want)
	}
	return token
}

func (r *rig) awaitAborted(m *kubevirt.Migration, cause cancellation.CauseKind) cancellation.Token {
	r.t.Helper()
	token := r.awaitOutcome(m, cancellation.Aborted)
	if token.Cause.Kind != cause {
		r.t.Errorf("the cause is %v, want %s", token.Cause, cause)
	}
	r.Must(r.servedOnlyOn(r.source))
	return token
}

func (r *rig) awaitBlocker(m *kubevirt.Migration, reason belay.Reason) (found belay.Blocker) {
	r.t.Helper()
	token := r.awaitToken(m, "is blocked by "+string(reason), func(token cancellation.Token) bool {
		i := slices.IndexFunc(token.Blockers, func(b belay.Blocker) bool { return b.Reason == reason })
		if i >= 0 {
			found = token.Blockers[i]
		}
		return i >= 0 || token.Settled()
	})
	if token.Settled() || found.Remedy == "" {
		r.t.Fatalf("want the blocker %s with a remedy; got %+v and outcome %q", reason, found, token.Outcome)
	}
	return found
}

func (r *rig) patch(resource schema.GroupVersionResource, namespace, name, patch string, subresource ...string) {
	r.t.Helper()
	must(r.Dynamic.Resource(resource).Namespace(namespace).Patch(r.ctx, name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...))(r)
}

func (r *rig) annotate(resource schema.GroupVersionResource, namespace, name, key, value string) {
	r.t.Helper()
	r.patch(resource, namespace, name, fmt.Sprintf(`{"metadata":{"annotations":{%q:%q}}}`, key, value))
}

// orphanTickets does what people do to an attachment that hangs: with its finalizer
// stripped, it goes without Longhorn being told.
func (r *rig) orphanTickets(node string) {
	r.Attacher.SetStopped(true)
	for _, disk := range r.disks {
		name := longhorn.TicketID(disk.Handle, node)
		found := must(r.Kube.StorageV1().VolumeAttachments().Get(r.ctx, name, metav1.GetOptions{}))(r)
		if !slices.Contains(found.Finalizers, attacher.Finalizer(longhorn.Driver)) {
			r.t.Fatalf("the attachment on %s has no finalizer to strip", node)
		}
		r.patch(standin.VolumeAttachments, "", name, `{"metadata":{"finalizers":null}}`)
	}
}

func (r *rig) attest(node string) {
	store := must(fencing.NewStore(r.Host(testbed.Admin), fencing.StoreOptions{Namespace: r.EvidenceNamespace}))(r)
	must(store.Attest(r.ctx, node, fencing.Attestation{Reason: "the test pulled its plug"}))(r)
}

func (r *rig) kill(node string) {
	r.Machine(node).PowerOff()
	r.MarkUnknown(node)
}

// touched returns belay's writes to anything but tokens and evidence.
func (r *rig) touched() []testbed.Write {
	return slices.DeleteFunc(r.Writes(), func(w testbed.Write) bool {
		return w.Resource == standin.Leases || w.Namespace == r.EvidenceNamespace
	})
}

// expectTouched fails if belay wrote to a resource other than these.
func (r *rig) expectTouched(allowed ...schema.GroupVersionResource) {
	r.t.Helper()
	for _, w := range r.touched() {
		if !slices.Contains(allowed, w.Resource) {
			r.t.Errorf("belay should not have sent: %s", w)
		}
	}
}

// stepUntil steps without a loop, until the progress is as wanted.
func (r *rig) stepUntil(p *process, m *kubevirt.Migration, what string, holds func(belay.Progress) bool) {
	r.t.Helper()
	r.Eventually(what, func() error {
		progress, err := p.Step(r.ctx, keyOf(m))
		if err == nil && !holds(progress) {
			err = fmt.Errorf("got %+v", progress)
		}
		return err
	})
}

func done(progress belay.Progress) bool { return progress.Done }

func blockedBy(reason belay.Reason) func(belay.Progress) bool {
	return func(progress belay.Progress) bool {
		return slices.ContainsFunc(progress.Blockers, func(b belay.Blocker) bool { return b.Reason == reason })
	}
}

func (r *rig) expectNoToken(m *kubevirt.Migration) {
	r.t.Helper()
	if token, err := r.tokens.Get(r.ctx, m.UID); !errors.Is(err, cancellation.ErrNotFound) {
		r.t.Errorf("want no token; got %+v, %v", token, err)
	}
}

func isTarget(m *kubevirt.Migration) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool { return pod.Labels[kubevirt.LabelMigrationUID] == string(m.UID) }
}

// setVolumesChange begins or ends a storage migration as KubeVirt, whom alone admission lets.
// setVolumesChange leaves the other conditions as they are, and gives both times: a real
// virt-controller's patches test for all that it would write itself.
func (r *rig) setVolumesChange(status corev1.ConditionStatus) {
	op, at := "add", "-"
	if i := slices.IndexFunc(r.vm.VMI().Status.Conditions, func(c kubevirt.Condition) bool { return c.Type == "VolumesChange" }); i >= 0 {
		op, at = "replace", fmt.Sprint(i)
	}
	now := metav1.Now()
	condition := must(json.Marshal(kubevirt.Condition{Type: "VolumesChange", Status: status, Probed: &now, Changed: &now}))(r)
	patch := fmt.Appendf(nil, `[{"op":%q,"path":"/status/conditions/%s","value":%s}]`, op, at, condition)
	must(r.As("virt-controller").Dynamic.Resource(kubevirt.VMIs).Namespace(r.Namespace).Patch(r.ctx, r.vm.Name, types.JSONPatchType, patch, metav1.PatchOptions{}))(r)
}

func (r *rig) createMigration(spec map[string]any) *kubevirt.Migration {
	spec["vmiName"] = r.vm.Name
	obj := &unstructured.Unstructured{Object: map[string]any{"spec": spec}}
	obj.SetGroupVersionKind(kubevirt.VMIMs.GroupVersion().WithKind("VirtualMachineInstanceMigration"))
	obj.SetName("by-hand")
	must(r.Dynamic.Resource(kubevirt.VMIMs).Namespace(r.Namespace).Create(r.ctx, obj, metav1.CreateOptions{}))(r)
	return must(r.vm.AwaitMigration(r.ctx))(r)
}
