package kubevirt

import (
	"testing"
	"time"

	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// Orders that several scenarios share.
const (
	toHandoff = "vmim1 Pending > pod2 CREATED by=virt-controller > vmim1 Scheduling > vmim1 Scheduled > vmi1 state=vmim1 targetLabel by=virt-controller > vmim1 PreparingTarget"
	// Only a delay puts TargetReady before the start, so this needs a hold at BeforeTransfer.
	toRunning = "vmi1 ports by=virt-handler > vmim1 TargetReady > vmi1 started by=virt-handler > vmim1 Running"
	aborts    = "vmi1 abortRequested by=virt-controller > vmi1 abort=Aborting > vmi1 abort=Succeeded failed ended by=virt-handler > vmim1 Failed > vmim1 state=vmim1 > vmim1 GONE"
	// The migration does not wait for these.
	targetExits = "vmi1 failed > pod2 Succeeded > va@node-2 deleting > va@node-2 GONE"
	sourceExits = "vmi1 node-2 > pod1 Succeeded > va@node-1 deleting > va@node-1 GONE"
)

// Parts of ends that several scenarios share. Each goes on with the VMI's state.
const (
	onSource = "pod1 Running node-1; va@node-1 attached; vmi1 Running node-1 "
	onTarget = "vm Running; pod1 Succeeded node-1; va@node-2 attached; vmi1 Running node-2 ports started ended completed "

	cleanAbort = "ports started abortRequested abort=Succeeded failed ended "
	openAbort  = "state=vmim1 targetLabel ports started abortRequested"
)

func TestSuccess(t *testing.T) {
	replay(t, scenario{
		timeline: "01", name: "a migration succeeds",
		script: func(p *play) { p.migrate(2, kubevirt.BeforeTransfer).Release() },
		orders: []string{
			toHandoff, toRunning, sourceExits, "pod2 node-2 > va@node-2 CREATED > va@node-2 attached > pod2 Running > vmim1 Scheduled",
			"vmi1 node-2 ended > vmi1 completed > vmim1 Succeeded > vmim1 state=vmim1 > vmim1 -finalizer", "vmi1 completed > vmi1 -targetLabel",
		},
		never: []string{"pod1 deleting"},
		end:   onTarget + "state=vmim1; vmim1 Succeeded state=vmim1; pod2 Running node-2", guest: 2,
	})
}

func TestDeletionBeforeTheHandoff(t *testing.T) {
	const deletesTarget = "vmim1 deleting > pod2 deleting by=virt-controller > vmim1 Failed abortRequested > vmim1 GONE"
	replay(t, scenario{
		timeline: "02", name: "the target is pending",
		script: func(p *play) { p.abortAt(kubevirt.TargetPending) },
		orders: []string{deletesTarget, "va@node-2 attached > pod2 deleting > va@node-2 deleting > va@node-2 GONE"},
		never:  []string{"vmi1 state=vmim1"},
		end:    "vm Running;" + onSource, guest: 1,
	}, scenario{
		timeline: "02b", name: "the target is unschedulable",
		script: func(p *play) { p.abortAt(kubevirt.TargetUnschedulable) },
		orders: []string{deletesTarget},
		never:  []string{"vmi1 state=vmim1", "va@node-2 CREATED"},
		end:    "vm Running;" + onSource, guest: 1,
	})
}

func TestDeletionAfterTheHandoff(t *testing.T) {
	startsAnyway := func(timeline string, point kubevirt.Point, goesOn string) scenario {
		return scenario{
			timeline: timeline, name: "deleted at " + string(point) + ", it starts all the same",
			script: func(p *play) {
				start := p.vm.Hold(kubevirt.BeforeTransfer)
				m := p.abortAt(point)
				m.Release()
				p.Must(m.Await(p.ctx, kubevirt.BeforeTransfer))
				start()
			},
			orders: []string{"vmim1 abortRequested > " + goesOn + " > " + aborts, targetExits},
			never:  []string{"pod2 deleting"},
			end:    "vm Running; pod2 Succeeded node-2;" + onSource + cleanAbort + "state=vmim1", guest: 1,
		}
	}
	replay(t, startsAnyway("03", kubevirt.BeforePorts, toRunning), startsAnyway("03b", kubevirt.BeforeTransfer, "vmi1 started > vmim1 Running"), scenario{
		timeline: "03c", name: "the target gives up on a silent source",
		script: func(p *play) {
			p.abortAt(kubevirt.BeforeTransfer, p.silence(1)).Release()
			p.pass(400 * time.Second)
		},
		orders: []string{"vmim1 abortRequested > pod2 Failed > vmim1 Failed > vmim1 GONE", "pod2 Failed > va@node-2 GONE", "node-1 -schedulable by=virt-controller"},
		never:  []string{"vmi1 abortRequested", "pod2 deleting"},
		end:    "vm Running; pod2 Failed node-2;" + onSource + "state=vmim1 targetLabel ports", guest: 1,
	}, scenario{
		timeline: "03d", name: "the target pod is deleted before its ports",
		script: func(p *play) { p.deletePod(p.abortAt(kubevirt.BeforePorts, p.silence(2)).TargetPod()) },
		orders: []string{"pod2 deleting > vmi1 started ended failed completed by=virt-controller > vmim1 Failed > vmim1 GONE"},
		end:    "vm Running;" + onSource + "state=vmim1 targetLabel started ended failed completed", guest: 1,
	}, scenario{
		timeline: "03e", name: "the target pod is deleted after its ports",
		script: func(p *play) { p.deletePod(p.abortAt(kubevirt.BeforeTransfer, p.silence(1)).TargetPod()) },
		orders: []string{"pod2 deleting > vmim1 Failed > vmim1 GONE"},
		end:    "vm Running;" + onSource + "state=vmim1 targetLabel ports", guest: 1,
	})
}

func TestDeletionDuringTheTransfer(t *testing.T) {
	replay(t, scenario{
		timeline: "04", name: "the abort wins",
		script: func(p *play) { p.abortAt(kubevirt.Transfer) },
		orders: []string{"vmim1 deleting > " + aborts, "vmi1 abortRequested > vmim1 abortRequested", targetExits, "vm Migrating > vm Running"},
		never:  []string{"pod2 deleting", "vmi1 completed"},
		end:    "vm Running; pod2 Succeeded node-2;" + onSource + cleanAbort + "state=vmim1", guest: 1,
	}, scenario{
		timeline: "04b", name: "the abort loses",
		script: func(p *play) {
			// The guest switches as soon as the abort is asked for, and KubeVirt's
			// controller must be seen to relay it before a handler reports that.
			report := p.vm.Hold(kubevirt.BeforeReport)
			m := p.migrate(2, kubevirt.Transfer)
			m.LoseAbort()
			p.Must(m.Delete(p.ctx))
			p.await("vmim1 abortRequested")
			report()
		},
		orders: []string{"vmi1 abortRequested > vmi1 node-2 ended > vmi1 completed > vmim1 Succeeded > vmim1 GONE", sourceExits},
		end:    onTarget + "state=vmim1 abortRequested; pod2 Running node-2", guest: 2,
	})
}
