package storage_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/cancellation/storage"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/crds"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

func TestMain(m *testing.M) {
	projects := []string{"kubevirt", "longhorn", "images", "cdi"}
	if crds.VirtController() != "" {
		projects = projects[:3]
	}
	testbed.Main(m, testbed.Options{CRDs: projects})
}

// kind is one of the four operations.
type kind struct {
	role     string
	resource schema.GroupVersionResource
	kind     string
	word     string
}

// rig is a cell with one operation, and belay under that operation's role.
type rig struct {
	*testbed.Cell
	kind
	t   *testing.T
	ctx context.Context
	// name is the subject's.
	name string

	client *testbed.Client
	tokens *cancellation.Manager
	belay  *operation.Controller
	// check holds an outcome to the cluster.
	check func(cancellation.Outcome) error
}

func newRig(t *testing.T, k kind, name string, nodes int) *rig {
	r := &rig{Cell: testbed.NewCell(t, testbed.CellOptions{Nodes: nodes}), kind: k, t: t, ctx: t.Context(), name: name}
	r.client = r.Client(k.role, "tokens")
	r.client.Before(r.checkOutcome)
	return r.with(storage.Options{})
}

func (r *rig) with(opts storage.Options) *rig {
	var err error
	r.tokens, r.belay, err = r.process(r.client.Host(), opts)
	r.Must(err)
	return r
}

func (r *rig) process(host belay.Host, opts storage.Options) (*cancellation.Manager, *operation.Controller, error) {
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: r.TokenNamespace})
	if err != nil {
		return nil, nil, err
	}
	opts.Namespace = r.Namespace
	controller, err := storage.New(host, tokens, r.word, opts)
	return tokens, controller, err
}

// checkOutcome fails the test for an outcome that is untrue as it is written.
func (r *rig) checkOutcome(w testbed.Write) error {
	for _, outcome := range []cancellation.Outcome{cancellation.Aborted, cancellation.Completed} {
		if w.Is("update", standin.Leases) && strings.Contains(string(w.Body), `outcome":"`+string(outcome)) && r.check != nil {
			if err := r.check(outcome); err != nil && r.ctx.Err() == nil {
				r.t.Errorf("%s was written too soon: %v", outcome, err)
			}
		}
	}
	return nil
}

func (r *rig) run() {
	done := make(chan error, 1)
	go func() { done <- crash.RunAll(r.ctx, r.tokens.Run, r.belay.Run) }()
	r.t.Cleanup(func() {
		if err := <-done; err != nil {
			r.t.Errorf("the loop failed: %v", err)
		}
	})
}

func (r *rig) key() types.NamespacedName {
	return types.NamespacedName{Namespace: r.Namespace, Name: r.name}
}

func (r *rig) abort() (belay.Progress, error) { return r.belay.Abort(r.ctx, r.key(), "by the test") }

func (r *rig) mustAbort() belay.Progress {
	r.t.Helper()
	progress, err := r.abort()
	r.Must(err)
	return progress
}

func (r *rig) annotate() {
	r.t.Helper()
	r.patch(r.resource, r.Namespace, r.name, `{"metadata": {"annotations": {%q: "by the test"}}}`, cancellation.AnnotationAbort)
}

// awaitToken waits for the subject's nth token to pass a test, and steps if no loop does.
func (r *rig) awaitToken(nth int, step bool, what string, holds func(cancellation.Token) bool) (token cancellation.Token) {
	r.t.Helper()
	r.Eventually(what, func() error {
		if step {
			if _, err := r.belay.Step(r.ctx, r.key()); err != nil {
				return err
			}
		}
		tokens, err := r.tokens.Find(r.ctx, belay.Ref{Kind: r.kind.kind, Namespace: r.Namespace, Name: r.name})
		if err != nil || len(tokens) <= nth {
			return fmt.Errorf("there are %d tokens (%w)", len(tokens), err)
		}
		if token = tokens[nth]; !holds(token) {
			return fmt.Errorf("the token is %s, with outcome %q (%s) and blockers %v", token.State, token.Outcome, token.Note, token.Blockers)
		}
		return nil
	})
	return token
}

func blockedBy(reason belay.Reason, words string) func(cancellation.Token) bool {
	return func(token cancellation.Token) bool {
		return slices.ContainsFunc(token.Blockers, func(b belay.Blocker) bool {
			return b.Reason == reason && b.Remedy != "" && strings.Contains(b.Object.Kind+" "+b.Message, words)
		})
	}
}

// stepToBlocker is the plugin's way, with no controller running.
func (r *rig) stepToBlocker(reason belay.Reason, words string) {
	r.t.Helper()
	r.awaitToken(0, true, fmt.Sprintf("the blocker %s with %q", reason, words), blockedBy(reason, words))
}

func (r *rig) stepTo(outcome cancellation.Outcome, note string) {
	r.t.Helper()
	r.expect(r.awaitToken(0, true, "the outcome", cancellation.Token.Settled), outcome, note)
}

func (r *rig) awaitOutcome(outcome cancellation.Outcome, note string) cancellation.Token {
	r.t.Helper()
	return r.expect(r.awaitToken(0, false, "the outcome", cancellation.Token.Settled), outcome, note)
}

func (r *rig) expect(token cancellation.Token, outcome cancellation.Outcome, note string) cancellation.Token {
	r.t.Helper()
	if token.Outcome != outcome || !strings.Contains(token.Note, note) {
		r.t.Fatalf("settled as %s (%s), want %s (%s)", token.Outcome, token.Note, outcome, note)
	}
	return token
}

// expectWrites compares belay's accepted writes, but for those to tokens.
func (r *rig) expectWrites(want ...string) {
	r.t.Helper()
	var got []string
	for _, w := range r.client.Writes() {
		if w.OK() && w.Resource != standin.Leases {
			got = append(got, w.Verb+" "+w.Resource.Resource)
		}
	}
	if !slices.Equal(got, want) {
		r.t.Errorf("belay's writes are %q, want %q", got, want)
	}
}

// rehearse expects a dry run to name the action, and to write nothing.
func (r *rig) rehearse(action string) {
	r.t.Helper()
	progress := r.with(storage.Options{DryRun: true}).mustAbort()
	if !strings.Contains(fmt.Sprint(progress.Actions), action) || len(r.client.Writes()) > 0 {
		r.t.Errorf("a dry run gave %+v, and wrote %v", progress, r.client.Writes())
	}
	r.with(storage.Options{})
}

// crashing is an abort by annotation, for crash.Test.
func (r *rig) crashing(play func(), cached ...schema.GroupVersionResource) crash.Scenario {
	r.annotate()
	return crash.Scenario{
		Cell: r.Cell, Roles: []string{r.role, "tokens"}, BeforeWrite: r.checkOutcome, Play: play, Cached: append(cached, r.resource, standin.Leases),
		Controller: func(ctx context.Context, host belay.Host) error {
			tokens, controller, err := r.process(host, storage.Options{})
			if err != nil {
				return err
			}
			return crash.RunAll(ctx, tokens.Run, controller.Run)
		},
	}
}

// interleave lets the operation run on just before each of an abort's writes in turn, which is
// after belay's last look. Only the short one runs without BELAY_LONG. The setup returns what
// lets it run on, and says which outcome must follow.
func interleave(t *testing.T, writes, short int, setup func(*testing.T) (r *rig, runOn func() cancellation.Outcome)) {
	t.Parallel()
	for nth := 1; nth <= writes; nth++ {
		t.Run(fmt.Sprint("before write ", nth), func(t *testing.T) {
			longUnless(t, nth == short)
			t.Parallel()
			r, runOn := setup(t)
			r.awaitToken(0, true, "a token", func(cancellation.Token) bool { return true })
			var count atomic.Int32
			arrived, resume := make(chan struct{}), make(chan struct{})
			r.client.Before(func(w testbed.Write) error {
				// Reports of blockers come and go with the timing, so only the cancel counts.
				if (w.Resource != standin.Leases || count.Load() == 0) && int(count.Add(1)) == nth {
					close(arrived)
					select {
					case <-resume:
					case <-r.ctx.Done():
					}
				}
				return nil
			})
			r.annotate()
			r.run()
			r.Until("that write", func() bool {
				select {
				case <-arrived:
					return true
				default:
					return false
				}
			})
			outcome := runOn()
			close(resume)
			r.awaitOutcome(outcome, map[cancellation.Outcome]string{cancellation.Completed: "too late"}[outcome])
		})
	}
}

func longUnless(t *testing.T, short bool) {
	if !short {
		testbed.Long(t)
	}
}

func (r *rig) create(resource schema.GroupVersionResource, format string, args ...any) {
	r.t.Helper()
	obj := &unstructured.Unstructured{}
	r.Must(obj.UnmarshalJSON(fmt.Appendf(nil, format, args...)))
	obj.SetAPIVersion(resource.GroupVersion().String())
	_, err := r.Dynamic.Resource(resource).Namespace(r.Namespace).Create(r.ctx, obj, metav1.CreateOptions{})
	r.Must(err)
}

func (r *rig) patch(resource schema.GroupVersionResource, namespace, name, format string, args ...any) {
	r.t.Helper()
	patchType := types.MergePatchType
	if strings.HasPrefix(format, "[") {
		patchType = types.JSONPatchType
	}
	_, err := r.Dynamic.Resource(resource).Namespace(namespace).Patch(r.ctx, name, patchType, fmt.Appendf(nil, format, args...), metav1.PatchOptions{})
	r.Must(err)
}

// get returns nil for an object that has gone. Any goroutine may call it.
func (r *rig) get(resource schema.GroupVersionResource, namespace, name string) *unstructured.Unstructured {
	obj, err := r.Dynamic.Resource(resource).Namespace(namespace).Get(r.ctx, name, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) && r.ctx.Err() == nil {
		r.t.Error(err)
	}
	return obj
}

// field is "" if the object or the field is missing.
func field(obj *unstructured.Unstructured, path ...string) string {
	if obj != nil {
		if value, found, _ := unstructured.NestedFieldNoCopy(obj.Object, path...); found {
			return fmt.Sprint(value)
		}
	}
	return ""
}
