// Package sim is a deterministic model of one VM's migrations: Kubernetes,
// KubeVirt and Longhorn as they were recorded, with a ground truth of its own
// that says where the guest runs and where its disk is served.
//
// A [Schedule] decides every choice: which controller moves next, what fails,
// and what happens between two requests of the code under test. [Run] plays one,
// checks the safety rules throughout, ends the faults, and then expects every
// token to settle with the true outcome or to name a true blocker.
//
// The model has one Longhorn disk, whose data survives any node, and of hotplug pods
// only that a target's can go down. It assumes that a launcher whose guest has left
// exits, and is reported, before its handler has beaten twice.
package sim

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// The names of what there is only one of.
const (
	Namespace = "demo"
	VM        = "vm1"

	claimName, volumeName = "root", "pv-root"
)

// object is the part of anything stored that the API server keeps.
type object struct {
	name    string
	uid     types.UID
	version int
	created time.Time
	deleted *metav1.Time
	gone    bool

	// view and raw are how the present version reads, once asked for.
	view metav1.Object
	raw  *unstructured.Unstructured
}

func (o *object) deleting() bool { return o.deleted != nil }

// node is a machine, its Node, and the disk's presence there.
type node struct {
	object
	// The truth.
	off, cutOff, handlerDown, kubeletHung bool
	skew                                  time.Duration

	fenced, failingOver, releasedKnowingly bool
	// What the Node says.
	notReady, tainted, inUse bool
	sinceVersion             int
	since, heartbeat         time.Time

	// attachment is Kubernetes' VolumeAttachment, or nil.
	attachment *attachment
	// lock has its name instead, or is nil.
	lock *placeholder
	// ticket is in Longhorn's spec, and the other two in its status.
	ticket, answered, satisfied bool
	longhorn, manager           object
}

func (n *node) reachable() bool { return !n.off && !n.cutOff }

func (n *node) String() string {
	if n == nil {
		return ""
	}
	return n.name
}

type attachment struct {
	object
	attached bool
}

// pod is a launcher.
type pod struct {
	object
	vmi *vmi
	// migration is the one whose target it is or was, or nil.
	migration *migration
	node      *node
	phase     string

	// The truth. A doomed one was deleted by the code under test.
	running, doomed bool
	started         time.Time
}

const (
	pending, scheduling, running = "Pending", "Scheduling", "Running"
	succeeded, failed            = "Succeeded", "Failed"
)

func final(phase string) bool { return phase == succeeded || phase == failed }

// active reports whether the API shows a pod that has not stopped.
func (p *pod) active() bool { return p != nil && !p.gone && !final(p.phase) }

func (p *pod) runs() bool { return p != nil && p.running }

type vmi struct {
	object
	phase string
	node  *node
	state *kubevirt.MigrationState
	// barred is the UID in its label, or "".
	barred string

	// The truth: the launcher in which the guest runs, or nil.
	guest    *pod
	transfer *transfer
}

type migration struct {
	object
	phase kubevirt.Phase
	// released means that KubeVirt has copied the state and dropped its finalizer.
	released bool
	state    *kubevirt.MigrationState
	// decided is a write that virt-controller has resolved on, and not yet made.
	decided     func()
	annotations map[string]string

	vmi            *vmi
	source, target *pod
	hotplugDown    bool
	// The truth: the guest has run on the target.
	moved     bool
	cancelled bool
	// promised is the last outcome that a token has given.
	promised string
}

func (m *migration) final() bool { return final(string(m.phase)) }

// component is one that can stop.
type component uint8

const (
	virtController component = iota
	// virtAPI takes KubeVirt's webhooks, and so every write of KubeVirt's, with it.
	virtAPI
	scheduler
	attachDetach
	attacher
	longhornControllers
	longhornWebhook
	// network keeps a copy from ending.
	network
	components
)

var componentNames = [components]string{
	"virt-controller", "virt-api", "the scheduler", "attach/detach", "the attacher", "Longhorn's controllers", "Longhorn's webhook", "the copy",
}

type world struct {
	Setup
	now     time.Time
	serial  int
	stopped [components]bool
	// policy holds the bar's policy and its binding by resource, while they exist.
	policy map[string]*policyObject
	// mirror holds, by resource, what the caches show of those that have stopped following.
	mirror map[string][]any

	nodes      []*node
	pods       []*pod
	vmi        *vmi
	migrations []*migration
	disk       disk
	tokens     leaseStore

	events    []Event
	actors    []func() bool
	choice    int
	program   Program
	processes []*process
	// suffered means that the Setup's mishap has struck. It may leave a late write.
	suffered bool
	late     *lateWrite
	// forged means that someone has edited a token's facts, after which only safety is promised.
	forged bool

	tracing bool
	result  Result
}

// newWorld has the guest running on the first of three nodes.
func newWorld(setup Setup) *world {
	w := &world{Setup: setup, policy: newPolicy(setup.Policy), mirror: map[string][]any{}, now: time.Date(2030, time.January, 1, 0, 0, 0, 0, time.UTC)}
	w.tokens.w = w
	for _, name := range []string{"a", "b", "c"} {
		w.nodes = append(w.nodes, &node{object: w.create(name), heartbeat: w.now, longhorn: w.create(name), manager: w.create("manager-" + name)})
	}
	home := w.nodes[0]
	w.vmi = &vmi{object: w.create(VM), phase: running, node: home}
	launcher := w.createPod(w.vmi, nil)
	launcher.node, launcher.phase, launcher.running, launcher.started = home, running, true, w.now
	w.vmi.guest = launcher
	home.attachment = &attachment{object: w.create(attachmentName(home)), attached: true}
	home.inUse, home.ticket, home.answered, home.satisfied = true, true, true, true
	w.disk = disk{object: w.create(volumeName), tickets: w.create(volumeName), node: home, current: home}
	w.disk.engines = []*engine{w.createEngine(home, true)}
	w.disk.engines[0].running = true
	w.now = w.now.Add(time.Minute)

	w.actors = []func() bool{
		w.syncMigrations, w.syncVMI, w.syncVM, w.tendGuest, w.tendSource, w.tendTarget, w.transfer, w.exitLaunchers,
		w.schedule, w.steer, w.answerTickets, w.syncVolume, w.syncEngines,
	}
	for _, n := range w.nodes {
		for _, act := range []func(*node) bool{w.kubelet, w.monitorNode, w.attachOrDetach, w.publish, w.failOver} {
			w.actors = append(w.actors, func() bool { return act(n) })
		}
	}
	return w
}

func (w *world) create(name string) object {
	w.serial++
	return object{name: name, uid: types.UID("uid-" + strconv.Itoa(w.serial)), version: w.serial, created: w.now}
}

func (w *world) createPod(owner *vmi, target *migration) *pod {
	p := &pod{object: w.create("launcher-" + strconv.Itoa(len(w.pods))), vmi: owner, migration: target, phase: pending}
	w.pods = append(w.pods, p)
	return p
}

// wrote gives the object a new version. Like did, it returns true: a move was made.
func (w *world) wrote(o *object, what string, with ...any) bool {
	w.serial++
	o.version, o.view, o.raw = w.serial, nil, nil
	if w.tracing {
		w.did(o.name[:min(len(o.name), 12)]+": "+what, with...)
	}
	return true
}

func (w *world) did(what string, with ...any) bool {
	if w.tracing {
		w.result.Trace = append(w.result.Trace, w.now.Format(time.TimeOnly)+" "+fmt.Sprintf(what, slices.Clone(with)...))
	}
	return true
}

func (w *world) markDeleted(o *object, by string) bool {
	if o.deleting() || o.gone {
		return false
	}
	o.deleted = &metav1.Time{Time: w.now}
	return w.wrote(o, "deleted by %s", by)
}

func (w *world) remove(o *object) bool {
	o.gone = true
	return w.wrote(o, "gone")
}

// move makes the first move that is due, asking the actors in turn from one of them.
func (w *world) move(from int) bool {
	for i := range w.actors {
		if w.actors[(from+i)%len(w.actors)]() {
			w.checkGuests()
			return true
		}
	}
	return false
}

func (w *world) findPod(match func(*pod) bool) *pod {
	if i := slices.IndexFunc(w.pods, match); i >= 0 {
		return w.pods[i]
	}
	return nil
}

func (w *world) guestOn(n *node) *pod {
	return w.findPod(func(p *pod) bool { return p.vmi.guest == p && p.node == n })
}
