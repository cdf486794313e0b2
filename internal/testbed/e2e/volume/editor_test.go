package volume_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

func TestConcurrentWritersLoseNoFinalizer(t *testing.T) {
	f := newFixture(t, noNodes)
	var adds, removes []string
	for i := range 6 {
		adds, removes = append(adds, fmt.Sprint("example.com/new-", i)), append(removes, fmt.Sprint("example.com/old-", i))
	}
	obj := f.createVMI("vm1", nil, append([]string{theirs}, removes...)...)
	editor := f.editor(f.client.Host(), finalizer.Options{Own: slices.Concat(adds, removes)})

	var writers sync.WaitGroup
	for _, name := range slices.Concat(adds, removes) {
		edit := editor.Add
		if slices.Contains(removes, name) {
			edit = editor.Remove
		}
		writers.Go(func() {
			for {
				if progress, err := edit(f.ctx, obj, name); progress.Done || err != nil {
					return
				}
			}
		})
	}
	writers.Wait()
	got := f.get(vmis, f.Namespace, "vm1").GetFinalizers()
	if slices.Sort(got); !slices.Equal(got, append(adds, theirs)) {
		t.Errorf("finalizers: %v", got)
	}
}

func TestAnObjectRecreatedJustBeforeTheWriteIsLeftAlone(t *testing.T) {
	f := newFixture(t, noNodes)
	old := f.createVMI("vm1", nil, mine)
	var successor finalizer.Object
	f.client.Before(func(testbed.Write) error {
		_, err := f.Dynamic.Resource(vmis).Namespace(f.Namespace).Patch(f.ctx, "vm1", types.MergePatchType,
			[]byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
		f.remove(old)
		successor = f.createVMI("vm1", nil, mine)
		return err
	})
	progress, err := f.editor(f.client.Host(), finalizer.Options{Own: []string{mine}}).Remove(f.ctx, old, mine)
	if err != nil || !progress.Done || len(progress.Actions) > 0 || !f.has(successor, mine) {
		t.Errorf("got %+v, %v", progress, err)
	}
}

func TestTheGracePeriodFollowsTheServersClock(t *testing.T) {
	f := newFixture(t, noNodes)
	obj := f.createVMI("vm1", nil, theirs)
	f.remove(obj)
	override := func(skew, grace time.Duration) step {
		host := f.client.Host()
		host.Clock = clocktesting.NewFakeClock(time.Now().Add(skew))
		editor := f.editor(host, finalizer.Options{Allow: []string{theirs}, Grace: grace})
		return func() (belay.Progress, error) { return editor.Override(f.ctx, obj, theirs, passes) }
	}
	f.untilBlocked(finalizer.ReasonGracePeriod, override(24*time.Hour, time.Hour))
	f.untilDone("a host whose clock is a day behind", override(-24*time.Hour, brief))
	f.gone(vmis, "vm1")
}

func TestAnOverrideLeavesOneEvent(t *testing.T) {
	t.Parallel()
	for name, create := range map[string]func(*fixture) finalizer.Object{
		"in a namespace": func(f *fixture) finalizer.Object { return f.createVMI("vm1", nil, theirs) },
		"in a namespace that is being deleted": func(f *fixture) finalizer.Object {
			namespaces, name := f.Kube.CoreV1().Namespaces(), f.Unique("doomed")
			_, err := namespaces.Create(f.ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
			f.Must(err)
			obj := f.claim(name, "data", theirs)
			f.Must(namespaces.Delete(f.ctx, name, metav1.DeleteOptions{}))
			return obj
		},
		"cluster-scoped": func(f *fixture) finalizer.Object {
			f.client.Grant(testbed.Admin)
			node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: f.Unique("spare"), Finalizers: []string{theirs}}}
			node, err := f.Kube.CoreV1().Nodes().Create(f.ctx, node, metav1.CreateOptions{})
			f.Must(err)
			return finalizer.ObjectOf(standin.Nodes, "Node", node)
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, noNodes)
			obj := create(f)
			f.remove(obj)
			crashed := false
			f.client.Before(func(w testbed.Write) error {
				if w.Verb == "patch" && !crashed {
					crashed = true
					return errors.New("the process died between the Event and the patch")
				}
				return nil
			})
			host := f.client.Host()
			host.Name, host.Events = "my controller", nil
			f.untilDone("the override", func() (belay.Progress, error) {
				return f.editor(host, finalizer.Options{Allow: []string{theirs}, Grace: brief}).Override(f.ctx, obj, theirs, passes)
			})
			f.AwaitGone(obj.Resource, obj.Namespace, obj.Name)
			want := []string{"my controller is removing finalizer example.com/theirs, as its work is done."}
			if got := f.overrides(obj); !crashed || !slices.Equal(got, want) {
				t.Errorf("Events: %q", got)
			}
		})
	}
}

// Harvester's webhook denies with a 409, the code of a lost race.
func TestF18AWebhooksDenialIsReportedOnceAndNotRetriedInALoop(t *testing.T) {
	f := newFixture(t, noNodes)
	obj := f.claim(f.Namespace, "data", theirs)
	var relented atomic.Bool
	_, err := f.Admit(standin.Webhook{
		Name:  "validator.harvesterhci.io",
		Rules: []registrationv1.RuleWithOperations{standin.Rule("", "persistentvolumeclaims", "UPDATE")},
		Handle: func(_ context.Context, r *standin.Request) error {
			if relented.Load() || slices.Contains(r.Object.GetFinalizers(), theirs) {
				return nil
			}
			return apierrors.NewConflict(standin.Claims.GroupResource(), "data", errors.New("the volume is attached to a VM"))
		},
	})
	f.Must(err)
	f.remove(obj)
	f.Until("Kubernetes to let the claim go", func() bool { return !f.has(obj, "kubernetes.io/pvc-protection") })

	clock, events, host := clocktesting.NewFakeClock(time.Now()), &recorder{}, f.client.Host()
	host.Clock, host.Events = clock, events
	editor := f.editor(host, finalizer.Options{Allow: []string{theirs}, Grace: brief})
	override := func() (belay.Progress, error) { return editor.Override(f.ctx, obj, theirs, passes) }
	denials := func() int {
		return len(slices.DeleteFunc(f.client.Writes(), func(w testbed.Write) bool { return w.Verb != "patch" || w.Code != 409 }))
	}

	blocker := f.untilBlocked(belay.ReasonWebhookDenied, override)
	if !strings.Contains(blocker.Message, "validator.harvesterhci.io") || !strings.Contains(blocker.Message, "attached to a VM") {
		t.Errorf("the blocker does not say who denied, and why: %v", blocker)
	}
	// A host that steps every five seconds for two minutes: tries at 0, 15, 45 and 105 s.
	for range 24 {
		clock.Step(5 * time.Second)
		f.untilBlocked(belay.ReasonWebhookDenied, override)
	}
	if denials() != 4 || events.count(belay.ReasonWebhookDenied) != 1 {
		t.Errorf("%d denied patches and %d Events, want 4 and 1", denials(), events.count(belay.ReasonWebhookDenied))
	}

	relented.Store(true)
	clock.Step(time.Minute)
	f.untilDone("the override", override)
	f.gone(standin.Claims, "data")
}

// Longhorn's mutator puts its finalizer back on an object that is not being deleted.
func TestARemovalThatAWebhookUndoesIsNotDone(t *testing.T) {
	f := newFixture(t, noNodes)
	obj := f.createVMI("vm1", nil, mine)
	_, err := f.Admit(standin.Webhook{
		Name: "mutator.example.com", Mutating: true,
		Rules: []registrationv1.RuleWithOperations{standin.Rule(vmis.Group, vmis.Resource, "UPDATE")},
		Handle: func(_ context.Context, r *standin.Request) error {
			if r.Object.GetDeletionTimestamp() == nil {
				r.Object.SetFinalizers([]string{mine})
			}
			return nil
		},
	})
	f.Must(err)
	editor := f.editor(f.client.Host(), finalizer.Options{Own: []string{mine}})
	f.untilBlocked(belay.ReasonWebhookDenied, func() (belay.Progress, error) { return editor.Remove(f.ctx, obj, mine) })
}
