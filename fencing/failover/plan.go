package failover

import (
	"fmt"
	"reflect"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/powersource"
	"github.com/belay-k8s/belay/internal/storagefence"
)

// verb is a kind of write, spelt as belay.Action shows it.
type verb string

const (
	saveJournal   verb = "note"
	deleteJournal verb = "delete notes on"
	saveBeliefs   verb = "note the power sources of"

	openToken   verb = "open token for"
	cancelToken verb = "cancel token of"
	commitToken verb = "commit token of"
	settleToken verb = "settle token of"

	takeLocks    verb = "lock"
	keepLocks    verb = "renew lock on"
	releaseLocks verb = "unlock"

	powerOff       verb = "power off"
	powerOn        verb = "power on"
	recordEvidence verb = "record evidence for"
	revokeEvidence verb = "revoke evidence for"
	removeVoid     verb = "remove void evidence for"

	markUnknown       verb = "set Ready=Unknown on"
	addTaint          verb = "taint"
	removeTaint       verb = "untaint"
	backdateHeartbeat verb = "backdate KubeVirt's heartbeat on"
	deleteNode        verb = "delete"

	cancelMigration verb = "cancel token of migration"
	forceDeletePod  verb = "force-delete"
	markPodUnready  verb = "set Ready=False on"
	releaseVolumes  verb = "release volumes of"
	unlockTicket    verb = "remove lock"

	copyAddresses      verb = "note the storage addresses of"
	beginFence         verb = "fence the storage of"
	saveFence          verb = "note the storage fence of"
	addStorageTaint    verb = "taint for a storage fence"
	removeStorageTaint verb = "untaint after a storage fence"
	fenceVolume        verb = "fence a volume of"
	releaseFencedPod   verb = "force-delete fenced"
	stopFencedPod      verb = "delete fenced"
	markUnmounted      verb = "mark volumes unmounted on"
)

// needsEvidence reports whether the write would harm a node that runs.
func (v verb) needsEvidence() bool {
	switch v {
	case markUnknown, addTaint, backdateHeartbeat, deleteNode, forceDeletePod, markPodUnready:
		return true
	}
	return false
}

// needsFence reports whether the write rests on a fence at the storage.
func (v verb) needsFence() bool {
	return v == fenceVolume || v == releaseFencedPod || v == stopFencedPod || v == markUnmounted
}

// atOnce is how many neighbouring writes of this kind are made together.
func (v verb) atOnce() int {
	switch {
	case v == forceDeletePod || v == markPodUnready || v == cancelMigration:
		return kube.AtOnce
	case v.needsFence():
		// Each has a dozen reads of its own, and all must fit its time limit at 5 requests a second.
		return 3
	}
	return 1
}

// write is one action, and whichever of the other fields its verb needs.
type write struct {
	verb   verb
	object belay.Ref
	detail string
	// optional means that the later writes are made even if this one is refused.
	optional bool

	journal journal
	beliefs powersource.Record
	fencer  int
	pod     *corev1.Pod
	handle  string
	token   types.UID
	outcome cancellation.Outcome

	fence storagefence.Fence
	// backend is a driver's write. first means that its workload's fence has not begun.
	backend   *engine.Write
	first     bool
	volumes   []storagefence.Volume
	unmounted []corev1.UniqueVolumeName
}

func (w write) action() belay.Action {
	if w.backend != nil {
		return w.backend.Action
	}
	return belay.Action{Verb: string(w.verb), Object: w.object, Detail: w.detail}
}

// plan is a decision: writes to make in order, and what to report.
type plan struct {
	writes   []write
	blockers []belay.Blocker
	done     bool
	// warnings hold nothing up. checked means that a living node's power sources
	// were read, and gave no cause for one.
	warnings []belay.Blocker
	checked  bool
	// wait is how long until the next step, even if done. Zero means never.
	wait time.Duration
	// retry is the least wait if a write fails.
	retry time.Duration

	node  belay.Ref
	saved journal

	// What tendStorage gathers from the workloads.
	fenceChanges bool
	released     []*corev1.Pod
	unmounted    []corev1.UniqueVolumeName
}

// soon is the wait when a step's own writes let the next one go on.
const soon = 5 * time.Millisecond

// add appends a write, whose object is the node unless it names one.
func (p *plan) add(w write) {
	if w.pod != nil {
		w.object = kube.Pods.RefTo(w.pod)
	} else if w.object == (belay.Ref{}) {
		w.object = p.node
	}
	p.writes = append(p.writes, w)
}

// note saves the journal at this point of the plan, if it has changed.
func (p *plan) note(j journal, what string) {
	if !reflect.DeepEqual(j, p.saved) {
		p.saved = j
		p.add(write{verb: saveJournal, journal: j, detail: what})
	}
}

// noteIfAble is note for what serves only the verification.
func (p *plan) noteIfAble(j journal, what string) {
	before := len(p.writes)
	if p.note(j, what); len(p.writes) > before {
		p.writes[before].optional = true
	}
}

// block adds a blocker about the node.
func (p *plan) block(reason belay.Reason, remedy, format string, args ...any) {
	p.blockers = append(p.blockers, belay.Blocker{Reason: reason, Object: p.node, Message: fmt.Sprintf(format, args...), Remedy: remedy})
}

// decide is the whole policy. It does no I/O and reads no clock.
func decide(p policy, s snapshot) plan {
	p = p.forLease(s.lateAfter)
	out := plan{node: s.ref(), saved: s.journal}
	at, known := s.phase(p), s.beliefs
	if s.beliefs = p.learn(s); at != phaseRelease {
		out.saveBeliefs(p, known, s.beliefs)
	}
	tended := plan{node: s.ref(), saved: s.journal}
	tended.tendStorage(p, s)
	s.journal, out.saved, out.fenceChanges = tended.saved, tended.saved, tended.fenceChanges
	switch at {
	case phaseHealthy:
		out.done = true
		out.removeStale(s)
		if s.node != nil {
			out.wait = p.LookAfter - s.silentFor
		}
	case phaseOutageEnded:
		out.endOutage(s, "the node gave a sign of life")
	case phaseFence:
		out.fence(p, s)
	case phaseRelease:
		if !out.revokeIfOn(p, s) {
			out.release(p, s)
		}
		// Last, so that it holds up no release.
		out.saveBeliefs(p, known, s.beliefs)
	case phaseReturn:
		out.decideReturn(p, s)
	}
	if s.alive(p) && s.readings != nil {
		out.warnOfSources(p, s)
		// The readings may have taken long enough for the node to turn late.
		out.checked, out.wait = len(out.warnings) == 0, soon
	}
	out.withStorage(s, tended)
	return out
}

// pace is a wait that grows with the age of what is waited for. Its limit keeps
// the locks renewed.
func pace(least, age time.Duration) time.Duration { return min(max(least, age/10), lockRenewal) }
