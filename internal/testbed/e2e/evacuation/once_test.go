package evacuation_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func TestADrainMovesEachVMOnce(t *testing.T) {
	t.Parallel()
	t.Run("5 VMs", func(t *testing.T) { drainWithEveryTrigger(t, 5) })
	t.Run("50 VMs", func(t *testing.T) {
		testbed.Long(t)
		drainWithEveryTrigger(t, 50)
	})
}

// KubeVirt moves two VMs in three, and leaves the others to belay.
func drainWithEveryTrigger(t *testing.T, count int) {
	r := newRig(t, kubevirt.Options{Migrations: kubevirt.Configuration{ParallelPerNode: 5}})
	all := make([]kubevirt.VMOptions, count)
	for i := range all {
		// Disks are what a VM costs the control plane, and a drain never looks at them.
		if i < 5 {
			all[i] = r.withDisk(fmt.Sprint("root", i))
		}
		if i%3 == 0 {
			all[i].EvictionStrategy = "External"
		}
	}
	vms := r.vms(all...)
	deaths := r.runDying(evacuation.Options{MoveExternal: true})

	// A drain evicts the pods that it found at first, whether or not their VMs have left.
	var evictions []*policyv1.Eviction
	for _, vm := range vms {
		evictions = append(evictions, &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: vm.Namespace, Name: vm.Launcher().Name}})
	}
	r.taint(true)
	r.maintain()
	for _, eviction := range evictions {
		if err := r.Kube.CoreV1().Pods(r.Namespace).EvictV1(r.ctx, eviction); !apierrors.IsTooManyRequests(err) {
			r.Must(err)
		}
	}
	// One more caller asks for the same.
	for _, vm := range vms[count-2:] {
		must(r.user.Move(r.ctx, keyOf(vm), r.node, evacuation.MoveOptions{}))(r)
	}
	for staying := slices.Clone(vms); len(staying) > 0; {
		before := len(staying)
		r.Eventually("one more VM to move", func() error {
			if staying = slices.DeleteFunc(staying, func(vm *kubevirt.VM) bool { return vm.RunsOn() == r.refuge }); len(staying) == before {
				return fmt.Errorf("these remain: %v", staying)
			}
			return nil
		})
	}
	r.awaitOutcome(r.drain(), cancellation.Completed)

	// The triggers still stand, and have nothing left to move.
	if progress := must(r.user.Step(r.ctx, r.node))(r); !progress.Done || len(progress.Actions) > 0 {
		t.Errorf("a step after the drain: %+v", progress)
	}
	for i, vm := range vms {
		r.expect(vm, r.refuge, 1)
		if byKubeVirt := strings.HasPrefix(r.made(vm)[0].Object.GetName(), "kubevirt-evacuation-"); byKubeVirt == (i%3 == 0) {
			t.Errorf("%s, whose strategy is %q, was moved by %s", vm.Name, all[i].EvictionStrategy, r.made(vm)[0])
		}
	}
	if deaths.Load() == 0 {
		t.Error("the controller was never killed")
	}
	t.Logf("the controller was killed %d times", deaths.Load())
}

// runDying runs a controller that is killed, before it hears the reply, after each
// migration that it makes and each seventh write.
func (r *rig) runDying(opts evacuation.Options) *atomic.Int64 {
	var writes, deaths atomic.Int64
	var kill atomic.Pointer[context.CancelFunc]
	client := r.Client(roles...)
	client.After(func(w testbed.Write) error {
		if writes.Add(1)%7 != 0 && !w.Is("create", kubevirt.VMIMs) {
			return nil
		}
		deaths.Add(1)
		(*kill.Load())()
		return errors.New("killed")
	})
	host := client.Host()
	r.background(func(ctx context.Context) (err error) {
		for ctx.Err() == nil && err == nil {
			life, end := context.WithCancel(ctx)
			kill.Store(&end)
			err = r.serve(life, host, opts)
			end()
		}
		return err
	})
	return &deaths
}

func TestCrashPoints(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	crash.Test(t, func(t *testing.T) crash.Scenario {
		r := serialRig(t, kubevirt.Options{})
		vm := r.vms(kubevirt.VMOptions{EvictionStrategy: "External"})[0]
		release := vm.Hold(kubevirt.Queued)
		return crash.Scenario{
			Cell: r.Cell, Roles: roles,
			Controller: func(ctx context.Context, host belay.Host) error {
				return r.serve(ctx, host, evacuation.Options{MoveExternal: true})
			},
			Play: func() {
				r.Must(vm.Evict(r.ctx))
				r.awaitAdopted(r.next(vm), r.drain())
				release()
				r.awaitOutcome(r.drain(), cancellation.Completed)
				r.expect(vm, r.refuge, 1)
			},
		}
	})
}

func TestManyCallersMakeOneMigration(t *testing.T) {
	testbed.Long(t)
	r := newRig(t, kubevirt.Options{})
	vm := r.vms(r.withDisk("root"))[0]
	release := vm.Hold(kubevirt.Transfer)

	// Every caller has decided to make it before any does.
	const callers = 4
	var decided sync.WaitGroup
	decided.Add(callers)
	var group errgroup.Group
	client := r.Client(roles...)
	client.Before(func(w testbed.Write) error {
		if w.Is("create", kubevirt.VMIMs) {
			decided.Done()
			decided.Wait()
		}
		return nil
	})
	for range callers {
		caller := must(r.build(client.Host(), evacuation.Options{}))(r)
		group.Go(func() error {
			_, err := caller.Move(r.ctx, keyOf(vm), r.node, evacuation.MoveOptions{})
			return err
		})
	}
	r.Must(group.Wait())
	first := r.next(vm)
	r.Must(first.Await(r.ctx, kubevirt.Transfer))
	r.expect(vm, r.node, 1)

	move := func(retry bool) belay.Progress {
		return must(r.user.Move(r.ctx, keyOf(vm), r.node, evacuation.MoveOptions{Retry: retry}))(r)
	}
	// Even a retry waits while the target's attachment is in the way.
	r.Attacher.SetStopped(true)
	must(r.user.AbortVM(r.ctx, keyOf(vm), evacuation.AbortOptions{}))(r)
	r.Must(first.AwaitGone(r.ctx))
	r.expectBlocker(move(true).Blockers, evacuation.ReasonRollingBack, vm.Name)
	r.Attacher.SetStopped(false)
	r.awaitOutcome(first.UID, cancellation.Aborted)

	r.expectBlocker(move(false).Blockers, evacuation.ReasonAttemptEnded, vm.Name)
	r.expect(vm, r.node, 1)

	release()
	if progress := move(true); len(progress.Actions) != 1 {
		t.Fatalf("a retry: %+v", progress)
	}
	r.Until("the move to be done", func() bool { return move(true).Done })
	r.expect(vm, r.refuge, 2)
}

func TestAMaintenanceThatEvictsNothing(t *testing.T) {
	testbed.Long(t)
	r := newRig(t, kubevirt.Options{})
	local := kubevirt.VMOptions{Claims: []string{r.CreateClaim(testbed.Claim{Name: "local"}).Name}}
	vms := r.vms(kubevirt.VMOptions{}, local, kubevirt.VMOptions{EvictionStrategy: "External"}, kubevirt.VMOptions{EvictionStrategy: "None"})
	end := r.maintain()
	r.run(evacuation.Options{HeadStart: time.Second})

	drain := r.drain()
	r.Must(vms[0].AwaitRunning(r.ctx, r.refuge))
	r.awaitBlocker(drain, evacuation.ReasonNotMigratable, vms[1].Name)
	r.awaitBlocker(drain, evacuation.ReasonExternal, vms[2].Name)
	end()
	if token := r.awaitOutcome(drain, cancellation.Aborted); !strings.HasSuffix(token.Note, ": 2") {
		t.Errorf("the note is %q, want it to count two VMs", token.Note)
	}
	r.expect(vms[0], r.refuge, 1)
	for _, vm := range vms[1:] {
		r.expect(vm, r.node, 0)
	}
}

func TestARepeatEvacuation(t *testing.T) {
	r := newRig(t, kubevirt.Options{Migrations: kubevirt.Configuration{NodeDrainTaintKey: corev1.TaintNodeUnschedulable}})
	vm := r.vms(kubevirt.VMOptions{})[0]
	r.expectBlocker(must(r.user.Explain(r.ctx, r.node))(r).Warnings, evacuation.ReasonDrainKeyIsCordon, "kubevirt")

	events := record.NewFakeRecorder(100)
	host := r.Host(roles...)
	host.Events = events
	stop := r.background(func(ctx context.Context) error { return r.serve(ctx, host, evacuation.Options{}) })
	release := vm.Hold(kubevirt.Queued)
	r.cordon(true)
	r.awaitAdopted(r.next(vm), r.drain())
	release()
	r.awaitOutcome(r.drain(), cancellation.Completed)

	// By default it is only reported.
	vm.Hold(kubevirt.Queued)
	repeat := must(vm.EvacuateLate(r.ctx, r.node))(r)
	var heard []string
	r.Until("an Event", func() bool {
		for len(events.Events) > 0 {
			heard = append(heard, <-events.Events)
		}
		return slices.ContainsFunc(heard, func(event string) bool {
			return strings.HasPrefix(event, "Warning "+string(evacuation.ReasonRepeat)) && strings.Contains(event, string(evacuation.ReasonDrainKeyIsCordon))
		})
	})
	progress := must(r.user.Step(r.ctx, r.node))(r)
	r.expectBlocker(progress.Blockers, evacuation.ReasonRepeat, repeat.Name)
	r.expectBlocker(progress.Blockers, evacuation.ReasonDrainKeyIsCordon, "kubevirt")
	r.awaitToken(repeat.UID, "is Active", func(t cancellation.Token) bool { return t.State == cancellation.Active })

	if report := must(r.user.Abort(r.ctx, r.node, evacuation.AbortOptions{}))(r); len(report.Evacuations) != 1 || report.Evacuations[0].Migration.Name != repeat.Name {
		t.Errorf("the abort reports %v", report.Evacuations)
	}
	r.awaitOutcome(repeat.UID, cancellation.Aborted)

	stop()
	r.run(evacuation.Options{AbortRepeats: true})
	r.awaitOutcome(must(vm.EvacuateLate(r.ctx, r.node))(r).UID, cancellation.Aborted)
	r.expect(vm, r.refuge, 3)
}

// A drain begins between one process's reads of the node and of the tokens.
func TestADrainIsNotSettledByReadsOlderThanItsToken(t *testing.T) {
	r := newRig(t, kubevirt.Options{})
	r.vms(kubevirt.VMOptions{})
	// The VM has nowhere to go.
	must(r.Kubectl("cordon", r.refuge))(r)
	slow := r.Client(roles...)
	begin := sync.OnceFunc(func() {
		r.taint(true)
		must(r.user.Step(r.ctx, r.node))(r)
	})
	slow.Intercept(func(request *http.Request) error {
		if strings.HasSuffix(request.URL.Path, "/leases") {
			begin()
		}
		return nil
	})
	must(must(r.build(slow.Host(), evacuation.Options{}))(r).Step(r.ctx, r.node))(r)
	if token := must(r.user.tokens.Get(r.ctx, r.drain()))(r); token.Settled() {
		t.Errorf("the drain is %s, and its VM has not moved", token.Outcome)
	}
}
