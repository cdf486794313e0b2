package backup_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/backup"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/backups"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func TestMain(m *testing.M) {
	testbed.Main(m, testbed.Options{CRDs: []string{"harvester", "snapshots", "longhorn", "kubevirt"}})
}

// rig is a cell with Harvester's backups, and belay under its roles.
type rig struct {
	*testbed.Cell
	t         *testing.T
	ctx       context.Context
	harvester *backups.Controllers

	client *testbed.Client
	tokens *cancellation.Manager
	belay  *backup.Controller
}

var roles = []string{"backup", "tokens"}

func emptyRig(t *testing.T, nodes int) *rig {
	r := &rig{Cell: testbed.NewCell(t, testbed.CellOptions{Nodes: nodes}), t: t, ctx: t.Context()}
	var err error
	r.harvester, err = backups.Start(r.World)
	r.Must(err)
	t.Cleanup(r.checkDeletions)
	return r
}

// newRig has no nodes, and a VM "vm1" with one disk.
func newRig(t *testing.T, opts backup.Options) *rig {
	t.Parallel()
	return emptyRig(t, -1).withVM(kubevirt.Halted, "root").withBelay(opts)
}

func (r *rig) withBelay(opts backup.Options) *rig {
	r.client = r.Client(roles...)
	if opts.DeleteRestoredVM {
		r.client.Grant("backup-delete-vm")
	}
	r.client.Before(r.checkOutcome)
	var err error
	r.tokens, r.belay, err = r.build(r.client.Host(), opts)
	r.Must(err)
	return r
}

func (r *rig) build(host belay.Host, opts backup.Options) (*cancellation.Manager, *backup.Controller, error) {
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: r.TokenNamespace})
	if err != nil {
		return nil, nil, err
	}
	opts.Namespace = r.Namespace
	controller, err := backup.New(host, tokens, opts)
	return tokens, controller, err
}

// run keeps the ready loop running until the test ends.
func (r *rig) run() {
	done := make(chan error, 1)
	go func() { done <- crash.RunAll(r.ctx, r.tokens.Run, r.belay.Run) }()
	r.t.Cleanup(func() {
		if err := <-done; err != nil {
			r.t.Errorf("the loop failed: %v", err)
		}
	})
}

// The VM's two kinds of secret, which its backups hold.
const secretData, userData = "hunter2-in-a-Secret", "hunter2-in-cloud-init"

// withVM creates "vm1", which nothing runs, with as much of Longhorn behind its
// disks as a backup touches.
func (r *rig) withVM(runStrategy string, disks ...string) *rig {
	_, err := r.Kube.CoreV1().Secrets(r.Namespace).Create(r.ctx, &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: "login"}, StringData: map[string]string{"userdata": secretData},
	}, metav1.CreateOptions{})
	r.Must(err)
	volumes := fmt.Sprintf(`{"name": "init", "cloudInitNoCloud": {"userData": %q, "secretRef": {"name": "login"}}}`, userData)
	for _, disk := range disks {
		claim := r.CreateClaim(testbed.Claim{Name: disk, Driver: longhorn.Driver, Shared: true})
		r.awaitBound(disk)
		r.Await("the stand-in's cache to see the volume", func(e testbed.Entry) bool { return e.Is(standin.PersistentVolumes, claim.Volume) })
		r.create(longhorn.Attachments, r.LonghornNamespace, `{"kind": "VolumeAttachment", "metadata": {"name": %[1]q}, "spec": {"volume": %[1]q}}`, claim.Handle)
		volumes += fmt.Sprintf(`, {"name": %[1]q, "persistentVolumeClaim": {"claimName": %[1]q}}`, disk)
	}
	r.create(kubevirt.VMs, r.Namespace, `{"kind": "VirtualMachine", "metadata": {"name": "vm1"},
		"spec": {"runStrategy": %q, "template": {"spec": {"domain": {"devices": {}}, "volumes": [%s]}}}}`, runStrategy, volumes)
	return r
}

func (r *rig) awaitBound(claim string) {
	r.t.Helper()
	r.Await("the stand-in's cache to see "+claim+" bound", func(e testbed.Entry) bool {
		return e.Is(standin.Claims, claim) && e.Object.(*corev1.PersistentVolumeClaim).Status.Phase == corev1.ClaimBound
	})
}

func (r *rig) create(resource schema.GroupVersionResource, namespace, format string, args ...any) {
	r.t.Helper()
	obj := &unstructured.Unstructured{}
	r.Must(obj.UnmarshalJSON(fmt.Appendf(nil, format, args...)))
	obj.SetAPIVersion(resource.GroupVersion().String())
	_, err := r.Dynamic.Resource(resource).Namespace(namespace).Create(r.ctx, obj, metav1.CreateOptions{})
	r.Must(err)
}

// get returns an object of the workload namespace, or nil.
func (r *rig) get(resource schema.GroupVersionResource, name string) *unstructured.Unstructured {
	r.t.Helper()
	obj, err := r.Dynamic.Resource(resource).Namespace(r.Namespace).Get(r.ctx, name, metav1.GetOptions{})
	if !apierrors.IsNotFound(err) {
		r.Must(err)
	}
	return obj
}

func (r *rig) patch(resource schema.GroupVersionResource, name, format string, args ...any) {
	r.t.Helper()
	_, err := r.Dynamic.Resource(resource).Namespace(r.Namespace).Patch(r.ctx, name, types.MergePatchType, fmt.Appendf(nil, format, args...), metav1.PatchOptions{})
	r.Must(err)
}

func (r *rig) remove(resource schema.GroupVersionResource, name string) {
	r.t.Helper()
	r.Must(r.Dynamic.Resource(resource).Namespace(r.Namespace).Delete(r.ctx, name, metav1.DeleteOptions{}))
}

// operation is a backup or a restore.
type operation struct {
	*rig
	resource schema.GroupVersionResource
	key      types.NamespacedName
	uid      types.UID
}

func (r *rig) operation(resource schema.GroupVersionResource, name string, create func(ctx context.Context, name, vm string) (types.UID, error)) operation {
	r.t.Helper()
	uid, err := create(r.ctx, name, "vm1")
	r.Must(err)
	r.Await("the stand-in's cache to see "+name, func(e testbed.Entry) bool { return e.Object.GetUID() == uid })
	return operation{r, resource, types.NamespacedName{Namespace: r.Namespace, Name: name}, uid}
}

func (r *rig) backUp(name string) operation {
	return r.operation(backups.Backups, name, r.harvester.Backup)
}

// uploading starts a backup that runs until released.
func (r *rig) uploading(name string) (_ operation, release func()) {
	release = r.harvester.Hold(backups.FinishUpload)
	o := r.backUp(name)
	r.quiesce()
	return o, release
}

// finished returns a backup that is ready.
func (r *rig) finished(name string) operation {
	o := r.backUp(name)
	o.awaitStatus("readyToUse")
	r.quiesce()
	return o
}

// quiesce returns once the stand-in has no move left that is not held.
func (r *rig) quiesce() {
	r.t.Helper()
	r.Eventually("Harvester to come to rest", func() error {
		for {
			if made, err := r.harvester.Step(r.ctx); made == "" {
				return err
			}
		}
	})
}

func (o operation) object() *unstructured.Unstructured { return o.get(o.resource, o.key.Name) }

func (o operation) annotate(key, value string) {
	o.t.Helper()
	o.patch(o.resource, o.key.Name, `{"metadata": {"annotations": {%q: %q}}}`, key, value)
}

func (o operation) awaitStatus(flag string) {
	o.t.Helper()
	o.Until(o.key.Name+" to be "+flag, func() bool { return statusFlag(o.object(), flag) })
}

func statusFlag(obj metav1.Object, flag string) bool {
	set, _, _ := unstructured.NestedBool(obj.(*unstructured.Unstructured).Object, "status", flag)
	return set
}

// unhurried lifts the ten seconds that belay allows a pass, in the middle of which
// a test may play dozens of Harvester's requests. It claims a nearer deadline that
// never comes, and context.WithTimeout then sets no timer.
type unhurried struct{ context.Context }

func (unhurried) Deadline() (time.Time, bool) { return time.Now().Add(5 * time.Second), true }

func (o operation) step() (belay.Progress, error) {
	if o.resource == backups.Restores {
		return o.belay.StepRestore(unhurried{o.ctx}, o.key)
	}
	return o.belay.Step(unhurried{o.ctx}, o.key)
}

func (o operation) abort() (belay.Progress, error) {
	if o.resource == backups.Restores {
		return o.belay.AbortRestore(unhurried{o.ctx}, o.key, "by the test")
	}
	return o.belay.Abort(unhurried{o.ctx}, o.key, "by the test")
}

func (o operation) must(progress belay.Progress, err error) belay.Progress {
	o.t.Helper()
	o.Must(err)
	return progress
}

// stepUntilBlocked returns the blocker with that reason, which the token must show
// too. Being done first is a failure.
func (o operation) stepUntilBlocked(reason belay.Reason) belay.Blocker {
	o.t.Helper()
	o.Eventually("the blocker "+string(reason), func() error {
		progress := o.must(o.step())
		if progress.Done {
			o.t.Fatalf("done, without the blocker %s", reason)
		}
		if !slices.ContainsFunc(progress.Blockers, func(b belay.Blocker) bool { return b.Reason == reason }) {
			return fmt.Errorf("%+v", progress)
		}
		return nil
	})
	return o.awaitBlocker(reason)
}

func (o operation) awaitBlocker(reason belay.Reason) (found belay.Blocker) {
	o.t.Helper()
	o.awaitToken("the blocker "+string(reason), func(token cancellation.Token) bool {
		return slices.ContainsFunc(token.Blockers, func(b belay.Blocker) bool { found = b; return b.Reason == reason })
	})
	if found.Message == "" || found.Remedy == "" {
		o.t.Errorf("a blocker lacks its message or remedy: %+v", found)
	}
	return found
}

func (o operation) awaitToken(what string, holds func(cancellation.Token) bool) (token cancellation.Token) {
	o.t.Helper()
	o.Eventually(what, func() (err error) {
		if token, err = o.tokens.Get(o.ctx, o.uid); err == nil && !holds(token) {
			err = fmt.Errorf("the token is %s, with outcome %q and blockers %v", token.State, token.Outcome, token.Blockers)
		}
		return err
	})
	return token
}

// awaitOutcome wants a token with that cause, or with "" a committed one.
func (o operation) awaitOutcome(outcome cancellation.Outcome, cause cancellation.CauseKind) cancellation.Token {
	o.t.Helper()
	token := o.awaitToken("the outcome", cancellation.Token.Settled)
	if token.Outcome != outcome || token.Cause.Kind != cause {
		o.t.Fatalf("settled as %s with cause %q (%s), want %s with %q", token.Outcome, token.Cause.Kind, token.Note, outcome, cause)
	}
	return token
}

func (o operation) stepUntilDone() {
	o.t.Helper()
	o.Eventually("the last step", func() error {
		if progress := o.must(o.step()); !progress.Done {
			return fmt.Errorf("%+v", progress)
		}
		return nil
	})
}

func (o operation) stepUntil(outcome cancellation.Outcome, cause cancellation.CauseKind) cancellation.Token {
	o.t.Helper()
	o.stepUntilDone()
	return o.awaitOutcome(outcome, cause)
}

func (r *rig) assertNoDeletion() {
	r.t.Helper()
	for _, w := range r.client.Writes() {
		if w.Verb == "delete" {
			r.t.Errorf("belay sent %s", w)
		}
	}
}

func deletions(progress belay.Progress) (n int) {
	for _, action := range progress.Actions {
		if action.Verb == "delete" {
			n++
		}
	}
	return n
}
