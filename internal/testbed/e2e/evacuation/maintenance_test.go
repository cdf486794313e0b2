package evacuation_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/cancellation/maintenance"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	harvester "github.com/belay-k8s/belay/internal/testbed/standin/maintenance"
)

// No controller has seen the maintenance begin, and Harvester's drain goes on evicting.
func TestAMaintenanceIsCalledOffHalfWay(t *testing.T) {
	m := newMaintained(t, harvester.Options{Retry: time.Second})
	vms := m.vms(m.withDisk("root"), kubevirt.VMOptions{},
		stopping(harvester.RestartAfterDisable, kubevirt.RerunOnFailure), stopping(harvester.Shutdown, kubevirt.Manual), stopping(harvester.Shutdown, kubevirt.Always))
	stays, moved, byItsUser := vms[0], vms[1], vms[4]
	m.Must(byItsUser.SetRunStrategy(m.ctx, kubevirt.Halted))
	m.awaitStopped(byItsUser)
	// Harvester notes nothing on a VM that it only shuts down, so its age counts.
	m.Until("the VMs to be older than their stop", func() bool { return time.Since(moved.VMI().CreationTimestamp.Time) > 2*time.Second })
	stays.Hold(kubevirt.Transfer)
	m.enable(false)
	first := m.next(stays)
	m.Must(first.Await(m.ctx, kubevirt.Transfer))
	m.Must(moved.AwaitRunning(m.ctx, m.refuge))
	m.awaitStopped(vms[2], vms[3])

	rehearser := m.Client(maintenanceRoles...)
	rehearsal := must(m.controller(rehearser.Host(), maintenance.Options{DryRun: true}).Abort(m.ctx, m.key(), "wrong node"))(m.rig)
	for _, want := range []string{"withdraw its maintenance and uncordon it", "/vm3: to start it", "/vm4: to start it", "call off Drain"} {
		if plan := fmt.Sprint(rehearsal.Actions); !strings.Contains(plan, want) || strings.Contains(plan, "vm5") || len(rehearser.Writes()) > 0 {
			t.Errorf("the dry run wrote %v, and plans %s; want %q", rehearser.Writes(), plan, want)
		}
	}

	m.abort()
	m.stepUntil(m.patient, "KubeVirt to try again", func(belay.Progress) bool { m.kv.Skip(0); return len(m.made(stays)) > 1 })
	m.stepUntil(m.patient, "a wait for the drain", func(p belay.Progress) bool { return has(p.Blockers, maintenance.ReasonDrainRunning, m.node) })
	token := m.finish()
	m.expectUndone(false, vms[:4]...)
	m.expectNote(token, "Moved already: vm2.")
	m.expect(stays, m.node, len(m.made(stays)))
	drain := m.awaitOutcome(m.awaitOutcome(first.UID, cancellation.Aborted).Parent, cancellation.Aborted)
	if drain.Parent != token.Subject.UID || byItsUser.VMI() != nil {
		t.Errorf("the drain's parent is %q, and %s", drain.Parent, byItsUser)
	}
	for vm, want := range map[string]string{"vm3": kubevirt.RerunOnFailure, "vm4": kubevirt.Manual} {
		object := must(m.Dynamic.Resource(kubevirt.VMs).Namespace(m.Namespace).Get(m.ctx, vm, metav1.GetOptions{}))(m.rig)
		if got, _, _ := unstructured.NestedString(object.Object, "spec", "runStrategy"); got != want {
			t.Errorf("%s has the run strategy %s, want %s", vm, got, want)
		}
	}
}

func TestAMaintenanceIsCalledOffOnASlowAPIServer(t *testing.T) {
	testbed.AtEachDelay(t, func(t *testing.T, delay time.Duration) {
		m := serialRig(t, kubevirt.Options{}).withHarvester(evictOnce)
		// KubeVirt gives up on a small VM's migration after five minutes, which the abort may take.
		vms := m.vms(kubevirt.VMOptions{Memory: "32Gi"}, stopping(harvester.RestartAfterDisable, kubevirt.RerunOnFailure))
		vms[0].Hold(kubevirt.Transfer)
		m.enable(false)
		first := m.next(vms[0])
		m.Must(first.Await(m.ctx, kubevirt.Transfer))
		m.awaitStopped(vms[1])

		m.client.Slow(delay)
		began := time.Now()
		m.Within(4*testbed.SlowPatience, "the abort's writes", func() error {
			progress, err := m.patient.Abort(m.ctx, m.key(), "wrong node")
			if object := first.Object(); m.entering() || vms[1].VMI() == nil || object != nil && object.DeletionTimestamp == nil {
				return fmt.Errorf("the step gave %+v and %w", progress, err)
			}
			return nil
		})
		t.Logf("the writes took %s", time.Since(began))
		m.hasty = m.controller(m.Host(maintenanceRoles...), maintenance.Options{Quiet: time.Nanosecond})
		m.finish()
		m.expectUndone(false, vms...)
	})
}

// Harvester has read the Node at each point, and goes on after the withdrawal.
func TestAMaintenanceIsCalledOffAtEachPhase(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	for _, point := range []harvester.Point{harvester.BeforeStop, harvester.BeforeCordon, harvester.BeforeEviction, harvester.BeforeRunning, harvester.BeforeCompleted} {
		t.Run(string(point), func(t *testing.T) {
			m := newMaintained(t, harvester.Options{Retry: time.Second})
			vms := m.vms(kubevirt.VMOptions{}, stopping(harvester.RestartAfterEnable, kubevirt.RerunOnFailure), stopping(harvester.Shutdown, kubevirt.Always))
			early := point != harvester.BeforeRunning && point != harvester.BeforeCompleted
			if early {
				vms[0].Hold(kubevirt.Transfer)
			}
			release := m.harvester.Hold(point)
			m.enable(false)
			m.stepUntil(m.patient, "a token", func(p belay.Progress) bool { return !p.Done })
			m.awaitAt(point)
			m.abort()
			release()
			if early {
				m.next(vms[0])
			}
			token := m.finish()
			m.expectUndone(false, vms...)
			if early {
				m.expectNote(token, "No VM had moved.")
				m.expect(vms[0], m.node, len(m.made(vms[0])))
			} else {
				m.expectNote(token, "Moved already: vm1.")
			}
		})
	}
}

// Harvester completes the maintenance just before one of the abort's writes.
func TestAMaintenanceCompletesDuringItsAbort(t *testing.T) {
	t.Parallel()
	for nth, before := range []string{"the token", "the cancel", "the withdrawal", "the next write"} {
		t.Run("before "+before, func(t *testing.T) {
			if before != "the withdrawal" {
				testbed.Long(t)
			}
			m := newMaintained(t, evictOnce)
			vm := m.vms(stopping(harvester.RestartAfterDisable, kubevirt.Always))[0]
			release := m.harvester.Hold(harvester.BeforeCompleted)
			m.enable(false)
			m.awaitAt(harvester.BeforeCompleted)
			writes := 0
			m.client.Before(func(testbed.Write) error {
				if writes++; writes == nth+1 {
					release()
					m.Until("Harvester's write", func() bool { return !m.entering() && !m.harvester.At(harvester.BeforeCompleted) })
				}
				return nil
			})
			must(m.hasty.Abort(m.ctx, m.key(), "wrong node"))(m.rig)
			m.stepUntil(m.hasty, "the outcome", func(p belay.Progress) bool { return p.Done })
			if before == "the next write" {
				m.awaitOutcome(m.token().Subject.UID, cancellation.Aborted)
				m.expectUndone(false, vm)
				return
			}
			token, node := m.awaitOutcome(m.token().Subject.UID, cancellation.Completed), m.getNode()
			if !strings.Contains(token.Note, "too late") || !node.Spec.Unschedulable || node.Annotations[harvester.Status] != "completed" || vm.VMI() != nil {
				t.Errorf("the note is %q, the node has %v, and %s", token.Note, node.Annotations, vm)
			}
			if _, err := m.hasty.Abort(m.ctx, m.key(), "again"); !errors.Is(err, cancellation.ErrNothingToAbort) || !strings.Contains(err.Error(), "has reached maintenance mode") {
				t.Errorf("a later abort got %v", err)
			}
		})
	}
}

func TestAMaintenancesTimeoutReachesItsDrainAndMigrations(t *testing.T) {
	testbed.Long(t)
	m := newMaintained(t, evictOnce)
	vm := m.vms(kubevirt.VMOptions{})[0]
	m.run(evacuation.Options{})
	m.runMaintenance(maintenance.Options{Quiet: time.Second})
	vm.Hold(kubevirt.Transfer)
	must(m.Kubectl("cordon", m.node))(m.rig)
	m.enable(false)
	first, token := m.next(vm), m.token()
	m.awaitAdopted(first, m.drain())
	drain := m.awaitToken(m.drain(), "is the maintenance's child", func(t cancellation.Token) bool { return t.Parent == token.Subject.UID })

	m.patchNode(`{"metadata":{"annotations":{"cancellation.harvesterhci.io/abort-timeout-seconds":"1"}}}`)
	token = m.awaitOutcome(token.Subject.UID, cancellation.Aborted)
	m.patchNode(`{"metadata":{"annotations":{"cancellation.harvesterhci.io/abort-timeout-seconds":null}}}`)
	m.expectUndone(true, vm)
	m.expectNote(token, "No VM had moved. The cordon is not the maintenance's, and stays.")
	for _, child := range []cancellation.Token{m.awaitOutcome(drain.Subject.UID, cancellation.Aborted), m.awaitOutcome(first.UID, cancellation.Aborted)} {
		if child.Cause.Kind != cancellation.CauseParent {
			t.Errorf("%s was %v", child.Subject.Ref(), child.Cause)
		}
	}
}

func TestAForcedMaintenanceIsCalledOff(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	for _, minor := range []int{3, 8} {
		t.Run(fmt.Sprint("1.", minor), func(t *testing.T) {
			m := newMaintained(t, harvester.Options{Minor: minor, Retry: time.Hour})
			vms := m.vms(kubevirt.VMOptions{}, kubevirt.VMOptions{Claims: []string{m.CreateClaim(testbed.Claim{Name: "local"}).Name}})
			m.Until("the VMs to be older than their stop", func() bool { return time.Since(vms[1].VMI().CreationTimestamp.Time) > 2*time.Second })
			vms[0].Hold(kubevirt.Transfer)
			m.enable(true)
			m.next(vms[0])
			m.awaitStopped(vms[1])
			m.abort()
			m.expectNote(m.finish(), "No VM had moved.")
			m.expectUndone(false, vms...)
		})
	}
}

// Before KubeVirt 1.7 an abort would only be followed by another migration.
func TestAMaintenanceWhoseMarksCannotBeCleared(t *testing.T) {
	testbed.Long(t)
	m := newRig(t, kubevirt.Options{Release: kubevirt.V1_1}).withHarvester(harvester.Options{Minor: 4, Retry: time.Hour})
	vms := m.vms(kubevirt.VMOptions{}, stopping(harvester.RestartAfterDisable, kubevirt.Always))
	release := vms[0].Hold(kubevirt.Transfer)
	m.enable(false)
	m.next(vms[0])
	m.abort()
	m.stepUntil(m.hasty, "the stopped VM to run", func(p belay.Progress) bool {
		return has(p.Blockers, evacuation.ReasonWillReturn, vms[0].Name) && !has(p.Blockers, maintenance.ReasonRestarting, vms[1].Name) && len(p.Actions) == 1
	})
	release()
	m.expectNote(m.finish(), "Moved already: vm1.")
	m.expect(vms[0], m.refuge, 1)
	m.expectUndone(false, vms[1])
}

func TestAnAbortGivesWayToANewMaintenance(t *testing.T) {
	testbed.Long(t)
	m := newMaintained(t, evictOnce)
	vm := m.vms(kubevirt.VMOptions{})[0]
	vm.Hold(kubevirt.Transfer)
	m.enable(false)
	m.next(vm)
	m.abort()
	first := m.token()
	m.enable(false)
	m.stepUntil(m.patient, "a second token", func(belay.Progress) bool { return m.token().Subject != first.Subject })
	m.expectNote(m.awaitOutcome(first.Subject.UID, cancellation.Aborted), "Maintenance has been asked for again. No VM had moved.")
	if !m.entering() || m.token().State != cancellation.Active {
		t.Fatalf("the new request did not stand: its token is %s", m.token().State)
	}
	m.abort()
	m.finish()
	m.expectUndone(false, vm)
}

func TestCrashPointsOfAMaintenancesAbort(t *testing.T) {
	testbed.Long(t)
	crash.Test(t, func(t *testing.T) crash.Scenario {
		m := serialRig(t, kubevirt.Options{}).withHarvester(evictOnce)
		vms := m.vms(kubevirt.VMOptions{}, stopping(harvester.RestartAfterDisable, kubevirt.Manual))
		vms[0].Hold(kubevirt.Transfer)
		return crash.Scenario{
			Cell: m.Cell, Roles: maintenanceRoles, Cached: []schema.GroupVersionResource{standin.Nodes, kubevirt.VMs, kubevirt.VMIs, kubevirt.VMIMs},
			Controller: func(ctx context.Context, host belay.Host) error {
				return m.serveMaintenance(ctx, host, maintenance.Options{Quiet: time.Second})
			},
			Play: func() {
				m.enable(false)
				m.next(vms[0])
				m.patchNode(fmt.Sprintf(`{"metadata":{"annotations":{%q:"wrong node"}}}`, cancellation.AnnotationAbort))
				token := m.awaitOutcome(m.token().Subject.UID, cancellation.Aborted)
				m.expectUndone(false, vms...)
				m.expect(vms[0], m.node, len(m.made(vms[0])))
				m.expectNote(token, "No VM had moved. Remove the node's abort annotation, or it aborts the next maintenance too.")
			},
		}
	})
}
