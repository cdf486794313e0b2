package failover

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/powersource"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// The model's timers are the real ones.
const (
	tick          = 2 * time.Second
	renewalPeriod = 10 * time.Second
	unknownAfter  = 50 * time.Second
)

// powerFault is a way for a power source to fail.
type powerFault int

const (
	sound powerFault = iota
	unreachable
	stuck
	// miswired answers for another machine, which is off.
	miswired
	// sluggish takes half a minute over a power-off, unless that is withdrawn.
	sluggish
	powerFaults
)

// machine is the truth about one node, and what the API server holds on it.
type machine struct {
	name           string
	off, cutOff    bool
	skew           time.Duration
	boots, lives   int
	controlPlane   bool
	heard, stopsAt time.Time
	faults         [2]powerFault
	asked          [2]bool
	told           [2]testimony
	// reachable is when a source that had long been unreachable was last repaired, and
	// failing since when each has been so.
	reachable time.Time
	failing   [2]time.Time
	// A kubelet that has booted renews its Lease for statusLag before it posts its status.
	statusLag time.Duration
	started   time.Time
	// guests are the pods whose containers run.
	guests map[string]bool

	// node is nil while it is deleted.
	node        *corev1.Node
	renewed     time.Time
	pods        []*corev1.Pod
	attachments []string
	tickets     []string
	evidence    *fencing.Evidence
	// evidenceOf is the outage that the evidence was stored in.
	evidenceOf string
	journal    *journal
	beliefs    powersource.Record
	lock       simLock
}

type simLock struct {
	holder string
	until  time.Time
}

// world is a cluster whose controllers are real only in what they decide and remember.
type world struct {
	clock       *clocktesting.FakeClock
	machines    []*machine
	controllers []*simController
	tokens      map[types.UID]*cancellation.Token
	planeLock   simLock
	// homeless are the VMs that wait for a node.
	homeless []string

	webhookDown, apiDown bool
	// mishap, if set, strikes at a write once countdown has run out.
	mishap    mishap
	countdown int

	failure error
	seen    map[string]int
}

func (w *world) fail(format string, args ...any) {
	if w.failure == nil {
		w.failure = fmt.Errorf("at %s: %s", w.clock.Since(epoch), fmt.Sprintf(format, args...))
	}
}

func (m *machine) alive() bool { return !m.off && !m.cutOff }

func (m *machine) powerOff() {
	m.off, m.stopsAt, m.asked = true, time.Time{}, [2]bool{}
	clear(m.guests)
}

func (m *machine) powerOn() {
	if m.off {
		m.off, m.boots, m.started = false, m.boots+1, time.Time{}
	}
}

func (m *machine) register() {
	m.lives++
	m.node = newNode(m.name, corev1.ConditionUnknown)
	m.node.UID = types.UID(fmt.Sprint(m.name, "-", m.lives))
	m.node.Annotations[kubevirt.AnnotationHeartbeat] = "recent"
	if m.controlPlane {
		m.node.Labels[labelControlPlane] = "true"
	}
}

func (m *machine) target() *fencing.Target {
	if m.node == nil {
		return nil
	}
	return &fencing.Target{Node: m.node, Renewed: m.renewed}
}

func (m *machine) outage() string {
	if m.node == nil {
		return fmt.Sprint(outageDeleted, m.renewed)
	}
	return m.target().Outage()
}

// validEvidence is what a Store would return.
func (m *machine) validEvidence() *fencing.Evidence {
	if m.evidence == nil || m.evidenceOf != m.outage() {
		return nil
	}
	return m.evidence
}

func (w *world) record(m *machine, strength fencing.Strength) {
	m.evidence, m.evidenceOf = &fencing.Evidence{Node: m.name, State: fencing.Off, Strength: strength, Time: w.clock.Now()}, m.outage()
}

func (m *machine) realBootID() string { return fmt.Sprint(m.boots) }

func (m *machine) hasPod(name string) bool {
	return slices.ContainsFunc(m.pods, func(pod *corev1.Pod) bool { return pod.Name == name })
}

func isLauncher(pod *corev1.Pod) bool {
	return len(pod.OwnerReferences) > 0 && pod.OwnerReferences[0].Kind == kubevirt.VMIs.Kind
}

func (m *machine) remains() remains {
	r := remains{pods: slices.Clone(m.pods)}
	for _, name := range m.attachments {
		a := newAttachment(name)
		a.Node, a.NodeReady, a.Fenced, a.Volume = m.name, kube.NodeReady(m.node), m.validEvidence() != nil, volume.Volume{PV: name}
		if m.hasPod(name) {
			a.Pods = append(a.Pods, kube.Pods.Ref("default", name))
		}
		r.attachments = append(r.attachments, a)
	}
	for _, name := range m.tickets {
		r.tickets = append(r.tickets, ticket{id: name, object: kube.Volumes.Ref("", name)})
	}
	return r
}

// kubelet gives its signs of life before it starts any pod.
func (w *world) kubelet(m *machine) {
	now := w.clock.Now()
	if !m.alive() || w.apiDown {
		return
	}
	if m.node == nil {
		m.register()
	}
	status, boot := &m.node.Status, m.realBootID()
	if m.started.IsZero() {
		m.started = now
	}
	if m.bootID() != "" && m.bootID() != boot && now.Sub(m.started) < m.statusLag {
		m.heard, m.renewed = now, now.Add(m.skew)
		return
	}
	if !kube.NodeReady(m.node) || status.NodeInfo.BootID != boot {
		status.Conditions[0].Status, status.NodeInfo.BootID = corev1.ConditionTrue, boot
		status.Conditions[0].LastHeartbeatTime, m.heard = metav1.NewTime(now.Add(m.skew)), time.Time{}
	}
	if now.Sub(m.heard) >= renewalPeriod {
		m.heard, m.renewed = now, now.Add(m.skew)
	}
	if !m.hasPod("instance-manager") {
		m.pods = append(m.pods, newInstanceManager())
	}
	for _, pod := range m.pods {
		if isLauncher(pod) {
			m.guests[pod.Name] = true
		}
	}
}

// kubernetes plays the node lifecycle and attach/detach controllers, the scheduler
// and Longhorn. A detach takes the ticket first.
func (w *world) kubernetes(m *machine) {
	if m.node == nil || w.apiDown {
		return
	}
	if w.clock.Since(m.heard) > unknownAfter {
		m.node.Status.Conditions[0].Status = corev1.ConditionUnknown
	}
	if !w.webhookDown && (m.alive() || outOfService(m.node)) {
		m.attachments = slices.DeleteFunc(m.attachments, func(name string) bool { return !m.hasPod(name) && !slices.Contains(m.tickets, name) })
		m.tickets = slices.DeleteFunc(m.tickets, func(name string) bool { return !m.hasPod(name) && slices.Contains(m.attachments, name) })
	}
	if len(w.homeless) > 0 && m.alive() && kube.NodeReady(m.node) && !outOfService(m.node) {
		name := w.homeless[0]
		w.homeless = w.homeless[1:]
		m.pods, m.attachments, m.tickets = append(m.pods, newPod(name, kubevirt.VMIs.Kind)), with(m.attachments, name), with(m.tickets, name)
	}
}

// advance lets one tick pass.
func (w *world) advance() {
	w.clock.Step(tick)
	writers := map[string]string{}
	for _, m := range w.machines {
		if !m.stopsAt.IsZero() && !w.clock.Now().Before(m.stopsAt) {
			m.powerOff()
		}
		for i, fault := range m.faults {
			switch since := &m.failing[i]; {
			case fault == unreachable && since.IsZero():
				*since = w.clock.Now()
			case fault != unreachable && !since.IsZero():
				if fault != miswired && i < len(w.controllers[0].Fencers) && w.clock.Since(*since) > 3*renewalPeriod {
					m.reachable = w.clock.Now()
				}
				*since = time.Time{}
			}
		}
		w.kubelet(m)
		w.kubernetes(m)
		for guest := range m.guests {
			if writers[guest] != "" {
				w.fail("%s runs on %s and on %s", guest, writers[guest], m.name)
			}
			writers[guest] = m.name
		}
	}
	for _, c := range w.controllers {
		w.attend(c)
	}
}
