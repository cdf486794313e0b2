package kubevirt

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func hasDrainTaint(object metav1.Object) bool {
	node, ok := object.(*corev1.Node)
	return ok && slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == kubevirt.DrainTaint })
}

func TestADeletedEvacuation(t *testing.T) {
	const drainTaint = kubevirt.DrainTaint + ":NoSchedule"
	// untainted deletes the last of some evacuations once the drain taint has gone.
	untainted := func(count int) func(*play) {
		return func(p *play) {
			p.vm.Hold(kubevirt.Transfer)
			p.kubectl("taint", "node", p.node(1), drainTaint)
			last := p.nextEvacuation(kubevirt.Transfer, p.abortEvacuations(count-1, kubevirt.Transfer)...)
			p.kubectl("taint", "node", p.node(1), drainTaint+"-")
			p.Await("KubeVirt's cache to lose the taint", func(e testbed.Entry) bool {
				return e.Is(standin.Nodes, p.node(1)) && hasDrainTaint(e.Old) && !hasDrainTaint(e.Object)
			})
			p.Must(last.Delete(p.ctx))
		}
	}
	replay(t, scenario{
		timeline: "09", name: "it comes back even after an uncordon",
		script: func(p *play) {
			release := p.vm.Hold(kubevirt.Transfer)
			p.kubectl("cordon", p.node(1))
			p.Must(p.vm.Evict(p.ctx))
			aborted := p.abortEvacuations(3, kubevirt.Transfer)
			fourth := p.nextEvacuation(kubevirt.Transfer, aborted...)
			p.kubectl("uncordon", p.node(1))
			p.Must(fourth.Delete(p.ctx))
			p.nextEvacuation(kubevirt.Transfer, append(aborted, fourth)...)
			release()
		},
		orders: []string{"vmi1 marked > vmim1 CREATED > pod2 Succeeded > vmim2 CREATED > pod5 Succeeded > vmim5 CREATED by=virt-controller > vmi1 node-2 -marked"},
		end: onTarget + "state=vmim5; vmim5 Succeeded state=vmim5; pod6 Running node-2;" +
			"pod2 Succeeded node-2; pod3 Succeeded node-2; pod4 Succeeded node-2; pod5 Succeeded node-2",
		guest: 2,
	}, scenario{
		timeline: "09b", name: "it comes back while the drain taint stands",
		script: untainted(4),
		orders: []string{"pod2 Succeeded > vmim2 CREATED > pod4 Succeeded > vmim4 CREATED by=virt-controller > vmim4 GONE"},
		never:  []string{"vmi1 marked"},
		end: "vm Running; pod2 Succeeded node-2; pod3 Succeeded node-2; pod4 Succeeded node-2; pod5 Succeeded node-2;" +
			onSource + cleanAbort + "state=vmim4",
		guest: 1,
	}, scenario{
		timeline: "09c", name: "it comes back with no back-off",
		script: func(p *play) {
			p.vm.Hold(kubevirt.TargetUnschedulable)
			p.Must(p.vm.Evict(p.ctx))
			p.abortEvacuations(3, kubevirt.TargetUnschedulable)
		},
		orders: []string{"vmim1 Failed > vmim2 CREATED by=virt-controller > vmim2 Failed > vmim3 CREATED > vmim3 Failed > vmim4 CREATED > pod5 CREATED"},
		end:    "vm Running; vmim4 Scheduling finalizer; pod5 Pending;" + onSource + "marked", guest: 1,
	}, scenario{
		timeline: "09d", name: "it comes back once its target has stopped",
		script: func(p *play) {
			p.vm.Hold(kubevirt.Transfer)
			p.Must(p.vm.Evict(p.ctx))
			first := p.nextEvacuation(kubevirt.Transfer)
			p.vm.Hold(kubevirt.BeforePorts)
			p.Must(first.Delete(p.ctx))
			p.nextEvacuation(kubevirt.BeforePorts, first)
		},
		orders: []string{aborts, "pod2 Succeeded > vmim2 CREATED by=virt-controller > vmi1 state=vmim2 -failed"},
		end: "vm Running; vmim2 PreparingTarget finalizer; pod2 Succeeded node-2; pod3 Running node-2; va@node-2 attached;" +
			onSource + "marked state=vmim2 targetLabel",
		guest: 1,
	}, scenario{
		timeline: "09e", name: "it stays away once the drain taint has gone",
		script: untainted(1),
		orders: []string{aborts, targetExits},
		end:    "vm Running; pod2 Succeeded node-2;" + onSource + cleanAbort + "state=vmim1", guest: 1,
	})
}

func TestAForceDeletedSource(t *testing.T) {
	const (
		restarts  = "pod1 GONE > vmi1 Failed > vmi1 GONE > vmi2 CREATED > vmi2 Running"
		restarted = "vm Running; vmi2 Running node-2; va@node-2 attached;"
	)
	fence := func(p *play) {
		source := p.vm.Launcher()
		p.kill(1)()
		p.giveUpOn(1)
		p.forceDelete(source)
	}
	midMigration := func(timeline, runStrategy string, deleted bool) scenario {
		return scenario{
			timeline: timeline, name: "during a migration, " + runStrategy, runStrategy: runStrategy,
			script: func(p *play) {
				if deleted {
					p.abortAt(kubevirt.Transfer, p.kill(1))
				} else {
					p.migrate(2, kubevirt.Transfer)
				}
				fence(p)
			},
			orders: []string{restarts, "vmi1 Failed > vmim1 Failed > vmim1 GONE", "vmi1 deleting > pod2 deleting by=virt-controller > pod2 GONE > vmi1 GONE"},
			end:    restarted + "pod3 Running node-2; va@node-1 attached", guest: 2,
		}
	}
	replay(t, scenario{
		timeline: "10", name: "Always restarts the VM",
		script: fence, orders: []string{restarts},
		end: restarted + "pod2 Running node-2", outlasted: "va@node-1", guest: 2,
	}, scenario{
		timeline: "10b", name: "so does RerunOnFailure", runStrategy: kubevirt.RerunOnFailure,
		script: fence, orders: []string{restarts},
		end: restarted + "pod2 Running node-2; va@node-1 attached", guest: 2,
	}, midMigration("10c", kubevirt.Always, false), midMigration("10d", kubevirt.RerunOnFailure, false), midMigration("10e", kubevirt.Always, true), scenario{
		timeline: "10f", name: "a dead target holds up the restart", nodes: 3,
		script: func(p *play) {
			m := p.migrate(2, kubevirt.Transfer)
			p.kill(2)()
			p.giveUpOn(2)
			fence(p)
			p.await("pod2 deleting by=virt-controller")
			p.pass(40 * time.Second)
			p.forceDelete(m.TargetPod())
		},
		orders: []string{restarts, "pod2 GONE > vmi1 GONE > vmim1 GONE"},
		end:    "vm Running; vmi2 Running node-3; pod3 Running node-3; va@node-1 attached; va@node-2 attached; va@node-3 attached", guest: 3,
	}, scenario{
		timeline: "10g", name: "the VM is halted first",
		script: func(p *play) {
			source := p.vm.Launcher()
			p.abortAt(kubevirt.Transfer, p.kill(1))
			p.Must(p.vm.SetRunStrategy(p.ctx, kubevirt.Halted))
			p.await("vmim1 GONE")
			p.forceDelete(source)
		},
		orders: []string{"vmi1 deleting > pod2 deleting by=virt-controller > vmim1 Failed > vmim1 GONE > pod1 GONE > vmi1 GONE"},
		end:    "vm Stopped; va@node-1 attached",
	})
}
