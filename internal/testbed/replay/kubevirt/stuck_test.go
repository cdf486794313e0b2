package kubevirt

import (
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

const (
	stuckMigration = "vm Migrating; vmim1 Running deleting finalizer abortRequested; pod2 Running node-2; va@node-2 attached;"
	// stalledSuccessor waits for the source's handler, which is still silent.
	stalledSuccessor = "vm Running; vmim2 TargetReady finalizer; pod3 Running node-2; va@node-2 attached;" + onSource + "state=vmim2 targetLabel ports"
)

// stuck aborts a transfer whose source handler is silent.
func (p *play) stuck() (m *kubevirt.Migration, restore func()) {
	m = p.abortAt(kubevirt.Transfer, func() { restore = p.kv.SilenceHandler(p.node(1)) })
	return m, restore
}

func TestASilentSource(t *testing.T) {
	replay(t, scenario{
		timeline: "05", name: "nothing ends the migration",
		script: func(p *play) {
			p.stuck()
			_, err := p.vm.Migrate(p.ctx, kubevirt.MigrateOptions{})
			p.refused(err, "in-flight migration detected")
			p.pass(435 * time.Second)
		},
		orders: []string{"vmi1 abortRequested > vmim1 abortRequested > node-1 -schedulable by=virt-controller"},
		end:    stuckMigration + onSource + openAbort, guest: 1,
	}, scenario{
		timeline: "05b", name: "the target's launcher exits",
		script: func(p *play) {
			m, _ := p.stuck()
			p.Truth.Exit(m.TargetPod().UID, 0)
		},
		orders: []string{"pod2 Succeeded > vmim1 Failed > vmim1 GONE", "pod2 Succeeded > va@node-2 GONE"},
		end:    "vm Migrating; pod2 Succeeded node-2;" + onSource + openAbort, guest: 1,
	}, scenario{
		timeline: "05c", name: "the whole node is dead",
		script: func(p *play) {
			p.abortAt(kubevirt.Transfer, p.kill(1))
			p.giveUpOn(1)
			p.pass(440 * time.Second)
			p.await("node-1 -schedulable")
			p.runOut(1)
		},
		orders: []string{"vmim1 abortRequested > node-1 -schedulable > pod1 deleting"},
		end:    stuckMigration + "pod1 Running node-1 deleting; va@node-1 attached; vmi1 Running node-1 " + openAbort,
	})
}

func TestADeadTarget(t *testing.T) {
	const aborted = "vm Running;" + onSource + cleanAbort + "state=vmim1 targetLabel"
	abort := func(p *play) *kubevirt.Migration {
		m := p.abortAt(kubevirt.Transfer, p.kill(2))
		m.Release()
		p.await("vmim1 GONE")
		p.giveUpOn(2)
		return m
	}
	replay(t, scenario{
		timeline: "06", name: "the next migration waits for good", nodes: 3,
		script: func(p *play) {
			abort(p)
			p.migrate(3, "")
			p.await("vmim2 Pending")
			p.pass(455 * time.Second)
			p.await("node-2 -schedulable")
			p.runOut(2)
		},
		orders: []string{aborts + " > vmim2 Pending > node-2 -schedulable > pod2 deleting"},
		end:    aborted + "; vmim2 Pending finalizer; pod2 Running node-2 deleting; va@node-2 attached", guest: 1,
	}, scenario{
		timeline: "06b", name: "its pod is force-deleted",
		script: func(p *play) { p.forceDelete(abort(p).TargetPod()) },
		orders: []string{aborts + " > pod2 GONE"},
		end:    aborted, outlasted: "va@node-2", guest: 1,
	}, scenario{
		timeline: "06c", name: "it is put out of service", nodes: 3,
		script: func(p *play) {
			abort(p)
			p.migrate(3, "")
			p.await("vmim2 Pending")
			p.kubectl("taint", "node", p.node(2), "node.kubernetes.io/out-of-service:NoExecute")
		},
		orders: []string{"vmim2 Pending > pod2 deleting > pod2 Failed > pod3 CREATED > vmi1 state=vmim2 -failed > vmi1 node-3 > vmim2 Succeeded", "pod2 Failed > va@node-2 GONE"},
		end: "vm Running; vmi1 Running node-3 state=vmim2 ports started ended completed; vmim2 Succeeded state=vmim2;" +
			"pod1 Succeeded node-1; pod3 Running node-3; va@node-3 attached",
		guest: 3,
	}, scenario{
		timeline: "06d", name: "it dies before its ports",
		script: func(p *play) {
			target := p.abortAt(kubevirt.BeforePorts, p.kill(2)).TargetPod()
			p.deletePod(target)
			p.giveUpOn(2)
			p.pass(time.Minute)
			p.forceDelete(target)
		},
		orders: []string{"pod2 deleting > pod2 GONE > vmi1 started ended failed completed by=virt-controller > vmim1 Failed > vmim1 GONE"},
		end:    "vm Running; va@node-2 attached;" + onSource + "state=vmim1 targetLabel started ended failed completed", guest: 1,
	})
}

func TestAStrippedFinalizer(t *testing.T) {
	strip := func(p *play, m *kubevirt.Migration) {
		p.patch(kubevirt.VMIMs, p.Namespace, m.Name, `{"metadata":{"finalizers":null}}`)
		// A controller that still knew of it would fail the next one.
		p.Must(m.AwaitGone(p.ctx))
		m.Release()
		p.migrate(2, "")
		p.await("vmim2 Pending")
	}
	replay(t, scenario{
		timeline: "07", name: "the old target blocks the next migration",
		script: func(p *play) {
			m, _ := p.stuck()
			strip(p, m)
			p.patch(kubevirt.VMIs, p.Namespace, p.vm.Name, `{"status":{"migrationState":null}}`)
			unlabel := []byte(`{"metadata":{"labels":{"` + kubevirt.LabelTargetNode + `":null}}}`)
			_, err := p.Dynamic.Resource(kubevirt.VMIs).Namespace(p.Namespace).Patch(p.ctx, p.vm.Name, types.MergePatchType, unlabel, metav1.PatchOptions{})
			p.refused(err, "reserved kubevirt.io/ labels")
			p.pass(390 * time.Second)
			p.deletePod(m.TargetPod())
		},
		orders: []string{"vmim1 GONE > vmim2 Pending > pod2 deleting > pod3 CREATED > vmi1 state=vmim2 -abortRequested -started > vmim2 TargetReady"},
		never:  []string{"vmim1 Failed", "vmi1 -state"},
		end:    stalledSuccessor, guest: 1,
	}, scenario{
		timeline: "07b", name: "the handler returns",
		script: func(p *play) {
			m, restore := p.stuck()
			strip(p, m)
			restore()
		},
		orders: []string{"vmim2 Pending > vmi1 abort=Aborting > vmi1 abort=Succeeded > pod2 Succeeded > pod3 CREATED > vmi1 state=vmim2 -failed > vmim2 Succeeded"},
		end:    onTarget + "state=vmim2; vmim2 Succeeded state=vmim2; pod2 Succeeded node-2; pod3 Running node-2", guest: 2,
	})
}

func TestADeletedTargetPod(t *testing.T) {
	evict := func(p *play) (restore func()) {
		m, restore := p.stuck()
		p.deletePod(m.TargetPod())
		m.Release()
		p.await("vmim1 GONE")
		p.await("va@node-2 GONE")
		p.Must(p.vm.Evict(p.ctx))
		p.pass(time.Minute)
		if made := p.vm.Migrations(); len(made) > 0 {
			p.t.Errorf("an evacuation started while the state was open: %s", p.vm)
		}
		return restore
	}
	replay(t, scenario{
		timeline: "08", name: "the open state stops evacuation",
		script: func(p *play) {
			evict(p)
			p.migrate(2, "")
		},
		orders: []string{"pod2 deleting > vmim1 Failed > vmim1 GONE > vmi1 marked > vmim2 CREATED > pod3 CREATED > vmi1 state=vmim2 -started"},
		never:  []string{"vmi1 ended", "vmim2 CREATED by=virt-controller"},
		end:    stalledSuccessor + " marked", guest: 1,
	}, scenario{
		timeline: "08b", name: "it is force-deleted",
		script: func(p *play) {
			m, _ := p.stuck()
			p.forceDelete(m.TargetPod())
		},
		orders: []string{"pod2 GONE > vmim1 Failed > vmim1 GONE", "pod2 GONE > va@node-2 GONE"},
		end:    "vm Migrating;" + onSource + openAbort, guest: 1,
	}, scenario{
		timeline: "08c", name: "the handler returns, and evacuation starts",
		script: func(p *play) { evict(p)() },
		orders: []string{"vmi1 marked > vmi1 abort=Aborting > vmi1 abort=Succeeded ended > vmim2 CREATED by=virt-controller > vmi1 node-2 -marked > vmim2 Succeeded"},
		end:    onTarget + "state=vmim2; vmim2 Succeeded state=vmim2; pod3 Running node-2", guest: 2,
	})
}
