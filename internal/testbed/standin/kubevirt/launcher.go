package kubevirt

import (
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// stage is how far QEMU has really got, whatever the handlers have reported.
type stage int

const (
	copying stage = iota
	postCopy
	switched
	// timedOut and broken leave the guest where it was.
	timedOut
	aborted
	broken
)

// transfer is the copy of one guest between two launchers.
type transfer struct {
	migration types.UID
	// source and target are the guest as it runs on either side.
	source, target standin.Guest
	config         Configuration
	memoryBytes    int64
	copiesDisks    bool

	stage stage
	// aborting is set once the source's handler has passed an abort on.
	aborting bool
	// expiry is set once the stage is timedOut.
	expiry expiry
}

// expiry is a limit of the launcher's that has run out.
type expiry struct {
	reason string
	// took is how long the transfer had lasted by then, skipped time included.
	took time.Duration
}

func (t transfer) timer(name string) string { return name + "/" + string(t.migration) }

// transferOf returns a copy of a VMI's latest transfer.
func (k *KubeVirt) transferOf(vmi types.UID) (transfer, bool) {
	k.transfersMu.Lock()
	defer k.transfersMu.Unlock()
	if t := k.transfers[vmi]; t != nil {
		return *t, true
	}
	return transfer{}, false
}

// setTransfer is called only from the VM's own reconcile.
func (k *KubeVirt) setTransfer(vmi types.UID, t transfer) {
	k.transfersMu.Lock()
	defer k.transfersMu.Unlock()
	k.transfers[vmi] = &t
}

// runLaunchers plays what goes on inside the pods, which needs no API server.
func (k *KubeVirt) runLaunchers(vmi *VMI, next *soonest) {
	truth := k.world.Truth
	t, ok := k.transferOf(vmi.UID)
	if ok {
		was := t.stage
		if t.stage = k.advance(vmi, t, next); t.stage == timedOut && was != timedOut {
			t.expiry = k.firstExpiry(t)
		}
		k.setTransfer(vmi.UID, t)
		k.checkDisks(t)
	}
	guest, _ := truth.Guest(string(vmi.UID))
	for _, pod := range k.launchers(vmi) {
		waiting := truth.Running(pod.UID) && pod.UID != guest.Pod && pod.UID != t.source.Pod && pod.UID != t.target.Pod
		if waiting && next.over(k.clock.remaining("domain/"+string(pod.UID), launcherTimeout)) {
			truth.Exit(pod.UID, 1)
		}
	}
	if !ok || t.stage != switched || !truth.Running(t.source.Pod) {
		return
	}
	// A launcher whose guest has left exits even if no handler tells it to.
	told := vmi.Final() || vmi.Status.NodeName == t.target.Node
	if told && next.over(k.world.Remaining(t.timer("source exit"), sourceExitDelay)) ||
		next.over(k.clock.remaining(t.timer("source empty"), emptySourceTimeout)) {
		truth.Exit(t.source.Pod, 0)
	}
}

func (k *KubeVirt) advance(vmi *VMI, t transfer, next *soonest) stage {
	truth := k.world.Truth
	fate := ask(&k.script, func(s *script) fate { return s.fates[t.migration] })
	// The stream goes through both handlers, which cut it once the state says failed.
	state := vmi.stateOf(t.migration)
	flowing := k.handlerUp(t.source.Node) && k.handlerUp(t.target.Node) && truth.Running(t.target.Pod) && (state == nil || !state.Failed)
	asked := k.abortKnown(vmi, t.migration)
	lostRace := fate.loseAbort && asked
	copied := next.over(k.world.Remaining(t.timer("copy"), transferDuration)) && flowing && (lostRace || !k.held(ownKey(vmi), Transfer))

	switch {
	case t.stage != copying && t.stage != postCopy:
		return t.stage
	case t.stage == postCopy && (fate.fail || !truth.Running(t.source.Pod) || !truth.Running(t.target.Pod)):
		// Each side has only part of the memory.
		truth.Exit(t.target.Pod, 1)
		return broken
	case t.stage == postCopy && copied:
		return switched
	case t.stage == postCopy:
		return postCopy
	case t.aborting && next.over(k.world.Remaining(t.timer("abort"), abortDuration)):
		return aborted
	case t.aborting:
		return copying
	case fate.fail || !truth.Running(t.source.Pod):
		return broken
	case !truth.Running(t.target.Pod) && k.world.Machine(t.target.Node).Powered() && !asked:
		// Only a machine that is on resets the connection.
		return broken
	case k.stalled(t, flowing, next):
		return timedOut
	}
	overdue := k.overdue(t, next)
	switch {
	case flowing && (fate.postCopy || overdue && *t.config.AllowPostCopy) && truth.RunGuest(t.target):
		return postCopy
	case overdue:
		return timedOut
	case copied && (lostRace || !asked) && truth.RunGuest(t.target):
		return switched
	}
	return copying
}

// abortKnown reports whether an abort is on its way to the source's handler.
func (k *KubeVirt) abortKnown(vmi *VMI, migration types.UID) bool {
	if state := vmi.stateOf(migration); state != nil && state.AbortRequested {
		return true
	}
	return k.attended(vmi) && k.migrations.find(ownKey(vmi), func(m *VMIM) bool {
		return m.UID == migration && m.DeletionTimestamp != nil && !m.Final()
	}) != nil
}

// attended reports whether virt-controller acts on the VMI's migrations.
func (k *KubeVirt) attended(vmi *VMI) bool {
	return !k.stopped.Load() && !k.held(ownKey(vmi), Unattended) && vmi.DeletionTimestamp == nil
}

func (t transfer) progressLimit() time.Duration {
	return time.Duration(*t.config.ProgressTimeout) * time.Second
}

// completionLimit counts the guest's size in decimal gigabytes, rounded up.
func (t transfer) completionLimit() time.Duration {
	const gigabyte = 1_000_000_000
	return time.Duration(*t.config.CompletionTimeoutPerGiB*((t.memoryBytes+gigabyte-1)/gigabyte)) * time.Second
}

func (k *KubeVirt) stalled(t transfer, flowing bool, next *soonest) bool {
	if flowing {
		k.clock.reset(t.timer("progress"))
		return false
	}
	return t.progressLimit() > 0 && next.over(k.clock.remaining(t.timer("progress"), t.progressLimit()))
}

func (k *KubeVirt) overdue(t transfer, next *soonest) bool {
	left := k.clock.remaining(t.timer("completion"), t.completionLimit())
	return t.completionLimit() > 0 && next.over(left)
}

// firstExpiry says which limit ran out first, since one Skip can pass both. A
// launcher acts once the whole seconds exceed a limit, and so a second after it.
func (k *KubeVirt) firstExpiry(t transfer) expiry {
	if left := k.clock.remaining(t.timer("progress"), t.progressLimit()); t.progressLimit() > 0 && left <= 0 {
		took := left - k.clock.remaining(t.timer("completion"), 0)
		if t.completionLimit() == 0 || took < t.completionLimit() {
			return expiry{fmt.Sprintf("Live migration stuck for %d seconds and has been aborted", *t.config.ProgressTimeout+1), took + time.Second}
		}
	}
	limit := t.completionLimit()
	return expiry{fmt.Sprintf("Live migration is not completed after %d seconds and has been aborted", limit/time.Second), limit + time.Second}
}
