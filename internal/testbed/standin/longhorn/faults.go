package longhorn

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// orAll returns the nodes or, given none, all of them.
func (l *Longhorn) orAll(nodes []string) []string {
	if len(nodes) == 0 {
		return l.w.Nodes
	}
	return nodes
}

// StopManagers crashes the managers of the nodes, or of all nodes, and returns
// once their pods are not Ready. They keep the volumes that they own. With none
// left, the webhooks and CSI calls fail too. Engines keep serving.
func (l *Longhorn) StopManagers(ctx context.Context, nodes ...string) error {
	nodes = l.orAll(nodes)
	l.mu.Lock()
	for _, node := range nodes {
		if _, already := l.stopped[node]; !already {
			l.stopped[node] = l.w.Hold(standin.PodStart, func(pod *corev1.Pod) bool { return pod.Spec.NodeName == node && isManager(pod) })
		}
	}
	l.mu.Unlock()
	l.managersChanged()
	for _, node := range nodes {
		if pod := l.pod(node, isManager); pod != nil {
			l.w.Truth.Exit(pod.UID, 1)
		}
	}
	return l.until(ctx, clusterSignal, func() bool {
		return !slices.ContainsFunc(nodes, func(node string) bool {
			pod := l.pod(node, isManager)
			return pod != nil && podReady(pod) && l.w.Connected(node)
		})
	})
}

// HangManagers stops the controllers of the nodes, or of all nodes. Their pods
// stay Ready, and the webhooks and CSI calls still work.
func (l *Longhorn) HangManagers(nodes ...string) {
	l.mu.Lock()
	for _, node := range l.orAll(nodes) {
		l.hung[node] = true
	}
	l.mu.Unlock()
	l.managersChanged()
}

// StartManagers undoes StopManagers and HangManagers, and returns once those of
// the nodes that are connected are Ready.
func (l *Longhorn) StartManagers(ctx context.Context, nodes ...string) error {
	var connected []string
	for _, node := range l.orAll(nodes) {
		l.mu.Lock()
		release := l.stopped[node]
		delete(l.stopped, node)
		delete(l.hung, node)
		l.mu.Unlock()
		if release != nil {
			release()
		}
		if l.w.Connected(node) {
			connected = append(connected, node)
		}
	}
	l.managersChanged()
	return l.awaitReady(ctx, connected...)
}

func (l *Longhorn) managersChanged() {
	l.syncWebhooks()
	l.wakeAll()
	l.cluster.Add("")
}

// FailInstanceManager force-deletes the node's instance-manager pod, which ends
// its engines and replicas if the node hears of it. It comes back while the node
// is Ready.
func (l *Longhorn) FailInstanceManager(ctx context.Context, node string) error {
	failed, pods := l.instanceManager(node), l.w.As("operator").Kube.CoreV1().Pods(l.w.LonghornNamespace)
	if err := pods.Delete(ctx, InstanceManagerPod(node), metav1.DeleteOptions{GracePeriodSeconds: ptr.To[int64](0)}); err != nil {
		return err
	}
	return l.until(ctx, clusterSignal, func() bool { return failed == "" || l.instanceManager(node) != failed })
}

type hold int

const (
	holdEngineStarts hold = iota
	holdDeletions
)

// HoldEngineStarts keeps engines from starting, until released.
func (l *Longhorn) HoldEngineStarts() (release func()) { return l.hold(holdEngineStarts) }

// HoldDeletions keeps deleted engines and replicas running, until released.
func (l *Longhorn) HoldDeletions() (release func()) { return l.hold(holdDeletions) }

func (l *Longhorn) hold(what hold) (release func()) {
	count := func(by int) {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.holds[what] += by
	}
	count(1)
	return sync.OnceFunc(func() { count(-1); l.wakeAll() })
}

func (l *Longhorn) held(what hold) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.holds[what] > 0
}

// Controller is one that can be paused.
type Controller int

const (
	// AttachmentController pauses between deciding on a volume's spec and writing it.
	AttachmentController Controller = iota
	// VolumeController pauses between reading a volume and acting on it.
	VolumeController
)

type pausePoint struct {
	controller Controller
	volume     string
}

// Pause lets a test choose the winner of a race.
type Pause struct {
	// Reached is closed once the controller has stopped.
	Reached chan struct{}
	// Resume lets it go on.
	Resume  func()
	resumed chan struct{}
}

// Pause stops a controller the next time that it works on the volume.
func (l *Longhorn) Pause(controller Controller, volume string) *Pause {
	pause := &Pause{Reached: make(chan struct{}), resumed: make(chan struct{})}
	pause.Resume = sync.OnceFunc(func() { close(pause.resumed) })
	l.mu.Lock()
	l.pauses[pausePoint{controller, volume}] = pause
	l.mu.Unlock()
	l.wake(volume)
	return pause
}

func (l *Longhorn) pauseAt(ctx context.Context, controller Controller, volume string) {
	l.mu.Lock()
	pause := l.pauses[pausePoint{controller, volume}]
	delete(l.pauses, pausePoint{controller, volume})
	l.mu.Unlock()
	if pause != nil {
		close(pause.Reached)
		select {
		case <-pause.resumed:
		case <-ctx.Done():
		}
	}
}

// quirks are a volume's departures from ordinary behaviour.
type quirks struct {
	// rebuilding names the replica that is write-only.
	rebuilding string
	// before17 selects the attachment rules of Longhorn 1.5 and 1.6.
	before17 bool
	// lostEngine keeps the volume controller from finishing a migration.
	lostEngine bool
	// lingering means that the engine's status is a lost node's last report.
	lingering bool
	// noBackend means that the last engine found no replica to open: exit status 61.
	noBackend bool
	// The volume has flapped so many times, and next does so at nextFlap.
	flaps    int
	nextFlap time.Time
}

func (l *Longhorn) quirksOf(volume string) quirks {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.quirks[volume]
}

func (l *Longhorn) setQuirks(volume string, edit func(*quirks)) {
	l.mu.Lock()
	q := l.quirks[volume]
	edit(&q)
	l.quirks[volume] = q
	l.mu.Unlock()
	l.wake(volume)
}

// StartRebuild makes the attached volume rebuild its replica on the node, until
// finish is called. The volume is degraded, and a migration's target waits.
func (l *Longhorn) StartRebuild(ctx context.Context, volume, node string) (finish func(), err error) {
	s := l.Cached(volume)
	i := slices.IndexFunc(s.Replicas, func(r *Replica) bool {
		return r.Spec.Active && r.Spec.NodeID == node && r.Status.CurrentState == running
	})
	if i < 0 || s.Volume.Spec.NumberOfReplicas < 2 {
		return nil, fmt.Errorf("a rebuild needs a running replica on %s, and another to copy from:\n%s", node, s)
	}
	name := s.Replicas[i].Name
	l.setQuirks(volume, func(q *quirks) { q.rebuilding = name })
	finish = func() { l.setQuirks(volume, func(q *quirks) { q.rebuilding = "" }) }
	return finish, l.Await(ctx, volume, func(s State) bool {
		return s.Volume.Status.Robustness == degraded && slices.ContainsFunc(s.Engines, func(e *Engine) bool { return e.Status.ReplicaModeMap[name] == modeWO })
	})
}

// CrashEngine ends the volume's engine process on the node. A guest there loses
// its disk, which the Truth records as a violation.
func (l *Longhorn) CrashEngine(volume, node string) {
	l.kill(volume, func(p *process) bool { return p.replicas != nil && p.node == node })
	l.wake(volume)
}
