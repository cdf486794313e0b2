package kubevirt

import (
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// Point is a place where a migration can be held. A hold stops progress only:
// KubeVirt still reacts to a deletion there as it would upstream.
type Point string

// The points, in the order that a migration meets them.
const (
	// Queued is Pending, with no target pod.
	Queued Point = "Queued"
	// TargetUnschedulable has a target pod that fits no node.
	TargetUnschedulable Point = "TargetUnschedulable"
	// TargetPending has the target pod bound and its volumes attached.
	TargetPending Point = "TargetPending"
	// HotplugPending has the target running and its hotplug pod Pending. Only a
	// VM with a hotplugged disk gets there.
	HotplugPending Point = "HotplugPending"
	// BeforeHandoff is Scheduled, with nothing in the VMI's state yet.
	BeforeHandoff Point = "BeforeHandoff"
	// BeforePorts is PreparingTarget.
	BeforePorts Point = "BeforePorts"
	// BeforeTransfer is TargetReady. An abort waits for the release.
	BeforeTransfer Point = "BeforeTransfer"
	// Transfer is Running, with a copy that does not end. An abort works.
	Transfer Point = "Transfer"
	// BeforeReport has the guest running on the target, and no status saying so.
	BeforeReport Point = "BeforeReport"

	// Unattended makes the migration controller overlook the VM, in any phase.
	// If the VMI goes meanwhile, its migration keeps its finalizer for good.
	Unattended Point = "Unattended"
)

type hold struct {
	// vm is empty for every VM.
	vm    string
	point Point
}

// fate is what a test has decided for one migration's transfer.
type fate struct{ loseAbort, postCopy, fail bool }

// script is what tests have asked for.
type script struct {
	mu     sync.Mutex
	holds  map[*hold]bool
	fates  map[types.UID]fate
	vms    map[string]VMOptions
	silent map[string]bool
	// unheard is the time skipped since each node's last heartbeat.
	unheard map[string]time.Duration
}

func (s *script) edit(change func(*script)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.holds == nil {
		s.holds, s.fates, s.vms = map[*hold]bool{}, map[types.UID]fate{}, map[string]VMOptions{}
		s.silent, s.unheard = map[string]bool{}, map[string]time.Duration{}
	}
	change(s)
}

func ask[T any](s *script, get func(*script) T) T {
	s.mu.Lock()
	defer s.mu.Unlock()
	return get(s)
}

func (k *KubeVirt) held(vm string, point Point) bool {
	return ask(&k.script, func(s *script) bool {
		for h := range s.holds {
			if h.point == point && (h.vm == "" || h.vm == vm) {
				return true
			}
		}
		return false
	})
}

func (k *KubeVirt) optionsOf(vm string) VMOptions {
	return ask(&k.script, func(s *script) VMOptions { return s.vms[vm] })
}

// Hold stops every migration of the world at a point, until released.
func (k *KubeVirt) Hold(point Point) (release func()) { return k.hold("", point) }

func (k *KubeVirt) hold(vm string, point Point) (release func()) {
	h := &hold{vm, point}
	k.script.edit(func(s *script) { s.holds[h] = true })
	return sync.OnceFunc(func() {
		k.script.edit(func(s *script) { delete(s.holds, h) })
		if point == TargetPending || point == HotplugPending {
			// Any release makes kubelet ask again about every hold.
			k.world.Hold(standin.PodStart, func(*corev1.Pod) bool { return false })()
		}
		if vm == "" {
			k.wakeAll()
		} else {
			k.wake(vm)
		}
	})
}

// holdsPod tells kubelet which target pods to keep Pending.
func (k *KubeVirt) holdsPod(pod *corev1.Pod) bool {
	if pod.Labels[LabelMigrationUID] == "" {
		return false
	}
	if isLauncher(pod) {
		return k.held(k.podKey(pod), TargetPending)
	}
	return k.held(k.podKey(pod), HotplugPending)
}

// SilenceHandler stops a node's virt-handler, and with it the node's heartbeat
// and any transfer that goes through it. Launchers and guests run on.
func (k *KubeVirt) SilenceHandler(node string) (restore func()) {
	set := func(silent bool) {
		k.script.edit(func(s *script) { s.silent[node] = silent })
		k.heartbeats.Add(node)
		k.handlers.AddAll()
	}
	set(true)
	return func() { set(false) }
}

func (k *KubeVirt) handlerUp(node string) bool {
	return k.world.Connected(node) && !ask(&k.script, func(s *script) bool { return s.silent[node] })
}
