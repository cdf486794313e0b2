package cancellation

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
)

// record is a token being edited. Its methods touch only the keys that they are
// about, so that whatever else the Lease holds survives, and do no I/O.
type record struct {
	lease *coordinationv1.Lease
	// token is the Lease as it was read, but for its verdict and its outcome,
	// which follow the edits.
	token Token
	now   time.Time
	by    string
	dirty bool
	// relabelled means that the Lease had lost labelToken.
	relabelled bool
}

// newLease returns the Lease of an active token, with no more than its subject
// and its times.
func newLease(spec Spec, now time.Time) *coordinationv1.Lease {
	lease := &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{
			Labels:     map[string]string{},
			Finalizers: []string{finalizerUnsettled},
			Annotations: map[string]string{
				keyVersion: formatVersion,
				keySubject: toJSON(spec.Subject),
				keyOpened:  formatTime(now),
				keyState:   string(Active),
			},
		},
		Spec: coordinationv1.LeaseSpec{
			HolderIdentity:       &spec.Subject.Name,
			LeaseDurationSeconds: ptr.To(wholeSeconds(spec.Window)),
			AcquireTime:          &metav1.MicroTime{Time: now},
			RenewTime:            &metav1.MicroTime{Time: now},
		},
	}
	for key, value := range spec.Labels {
		lease.Labels[key] = value
	}
	lease.Labels[labelToken] = "true"
	if spec.HealthTested {
		lease.Annotations[keyHealthTested] = "true"
	}
	return lease
}

// set removes the annotation if the value is empty.
func (r *record) set(key, value string) {
	if r.lease.Annotations[key] == value {
		return
	}
	if r.dirty = true; value == "" {
		delete(r.lease.Annotations, key)
	} else {
		r.lease.Annotations[key] = value
	}
}

func (r *record) cancel(cause Cause) {
	cause.Reason, cause.At = clip(cause.Reason, maxReasonBytes), r.now
	r.token.State, r.token.Cause = Cancelled, cause
	r.set(keyState, string(Cancelled))
	r.set(keyCause, string(cause.Kind))
	r.set(keyReason, cause.Reason)
	r.set(keyCancelledBy, cause.By)
	r.set(keyCancelledAt, formatTime(r.now))
	// The extra second makes it read as expired to a reader whose clock lags ours.
	expired := &metav1.MicroTime{Time: r.now.Add(-r.token.Window - time.Second)}
	r.lease.Spec.AcquireTime, r.lease.Spec.RenewTime = expired, expired
}

// cancelIfActive cancels in this host's name.
func (r *record) cancelIfActive(cause Cause) {
	if r.token.State == Active {
		cause.By = r.by
		r.cancel(cause)
	}
}

func (r *record) commit(reason, by string) {
	r.token.State, r.token.Commit = Committed, Commit{Reason: clip(reason, maxReasonBytes), By: by, At: r.now}
	r.set(keyState, string(Committed))
	r.set(keyCommitReason, r.token.Commit.Reason)
	r.set(keyCommittedBy, by)
	r.set(keyCommittedAt, formatTime(r.now))
}

// relabel puts back the label without which no watch or list sees the token.
func (r *record) relabel() {
	if r.lease.Labels[labelToken] != "true" {
		metav1.SetMetaDataLabel(&r.lease.ObjectMeta, labelToken, "true")
		r.dirty, r.relabelled = true, true
	}
}

// resolve records a pending request, and completes a verdict given by hand.
func (r *record) resolve() {
	switch t := r.token; {
	case t.State == Active:
		if cause, ok := t.Pending(r.now); ok {
			r.cancelIfActive(cause)
		}
	case t.State == Cancelled && t.Cause.At.IsZero():
		r.cancel(t.Cause)
	case t.State == Committed && t.Commit.At.IsZero():
		r.commit(t.Commit.Reason, t.Commit.By)
	default:
		r.set(keyState, string(t.State))
	}
}

// settle gives an active token the verdict that the outcome implies.
func (r *record) settle(outcome Outcome, note string) {
	if !r.token.Settled() {
		if reason := "it ended as " + string(outcome); outcome == Aborted || outcome == Lost {
			r.cancelIfActive(Cause{Kind: CauseFailed, Reason: reason})
		} else if r.token.State == Active {
			r.commit(reason, r.by)
		}
		r.token.Outcome = outcome
		r.set(keyOutcome, string(outcome))
		r.set(keyNote, clip(note, maxReasonBytes))
		r.set(keySettledAt, formatTime(r.now))
		r.set(keyBlockers, "")
	}
	// A write that frees a deleted Lease is never stored, so no watcher would see
	// the outcome. Settle frees that one with a second write.
	if r.token.Deleted.IsZero() {
		r.dropFinalizer()
	}
}

func (r *record) dropFinalizer() {
	if i := slices.Index(r.lease.Finalizers, finalizerUnsettled); i >= 0 {
		r.lease.Finalizers, r.dirty = slices.Delete(r.lease.Finalizers, i, i+1), true
	}
}

// apply makes a change that has been validated.
func (r *record) apply(change Change) error {
	if r.token.Settled() {
		return nil
	}
	if r.token.State == Active {
		if err := r.setParent(change.Parent); err != nil {
			return err
		}
		r.setTimes(change)
	}
	if err := r.setFacts(change.Facts); err != nil {
		return err
	}
	for _, report := range change.reports() {
		if err := r.report(report); err != nil {
			return err
		}
	}
	return nil
}

func (r *record) setParent(parent types.UID) error {
	if parent == "" {
		return nil
	}
	if r.token.Parent != "" && r.token.Parent != parent {
		return fmt.Errorf("%s already has the parent %q", r.token.Lease, r.token.Parent)
	}
	r.token.Parent = parent
	r.set(keyParent, string(parent))
	return nil
}

func (r *record) setTimes(change Change) {
	if seconds := wholeSeconds(change.Window); seconds > 0 && seconds != *r.lease.Spec.LeaseDurationSeconds {
		r.lease.Spec.LeaseDurationSeconds, r.dirty = &seconds, true
		r.token.Window = time.Duration(seconds) * time.Second
	}
	if change.Renew {
		r.lease.Spec.RenewTime, r.dirty = &metav1.MicroTime{Time: r.now}, true
		r.token.Renewed = r.now
	}
	deadline := r.token.Opened.Add(change.Timeout).Truncate(time.Microsecond)
	if change.Timeout > 0 && (r.token.Deadline.IsZero() || deadline.Before(r.token.Deadline)) {
		r.token.Deadline = deadline
		r.set(keyDeadline, formatTime(deadline))
	}
	r.resolve()
}

func (r *record) setFacts(facts map[string]string) error {
	if len(facts) == 0 {
		return nil
	}
	for name, value := range facts {
		r.set(factPrefix+name, value)
	}
	if count, size := r.measure(factPrefix); count > maxFacts || size > maxFactBytes {
		return r.full("the facts that nobody needs", "%d facts of %d bytes are over the limit of %d facts and %d bytes", count, size, maxFacts, maxFactBytes)
	}
	return nil
}

// measure counts the annotations with the prefix, and their bytes without it.
func (r *record) measure(keyPrefix string) (count, size int) {
	for key, value := range r.lease.Annotations {
		if name, ok := strings.CutPrefix(key, keyPrefix); ok {
			count, size = count+1, size+len(name)+len(value)
		}
	}
	return count, size
}

// register adds the participant if it is new, and sets whether it has stopped. One that
// was expected is at work from now on, unless the token is cancelled.
func (r *record) register(p Participant, stopped bool) error {
	now := r.token.phases[p.Name]
	if now == expected && r.token.State != Cancelled {
		now = working
	}
	if i := slices.IndexFunc(r.token.Participants, func(known Report) bool { return known.Name == p.Name }); i >= 0 {
		if r.token.Participants[i].Stopped == stopped && now == r.token.phases[p.Name] {
			return nil
		}
		p.Stage = r.token.Participants[i].Stage
	} else if count, _ := r.measure(participantPrefix); count >= maxParticipants {
		return r.full("a participant that has stopped or does not exist", "it has no room for participant %q: the limit is %d", p.Name, maxParticipants)
	}
	r.store(p, stopped, now)
	return nil
}

// store keeps the token's phases up to date, so that edits can follow each other.
func (r *record) store(p Participant, stopped bool, now phase) {
	if now != "" {
		r.token.phases = with(r.token.phases, p.Name, now)
	}
	r.set(participantPrefix+p.Name, toJSON(storedParticipant{Stage: p.Stage, Stopped: stopped, Phase: now, Call: r.token.calls[p.Name]}))
}

// expect enrols a participant whose work the owner waits for, unless it has been.
func (r *record) expect(p Participant) error {
	if r.token.phases[p.Name] != "" || r.token.State == Cancelled || r.token.Settled() {
		return nil
	}
	if err := r.register(p, false); err != nil {
		return err
	}
	r.store(p, false, expected)
	r.token.Participants = append(r.token.Participants, Report{Participant: p})
	return nil
}

// takeOver makes the call the one that speaks for the participant.
func (r *record) takeOver(name, call string) {
	for _, known := range r.token.in(expected, working, done) {
		if known.Name == name && !r.token.Settled() {
			r.token.calls = with(r.token.calls, name, call)
			r.store(known.Participant, false, r.token.phases[name])
		}
	}
}

// finish records that the participant's work is done, and waits for the verdict.
func (r *record) finish(p Participant) {
	if r.token.State != Cancelled && !r.token.Settled() {
		r.store(p, false, done)
	}
}

func (r *record) report(report Report) error {
	if err := r.register(report.Participant, report.Stopped || r.token.stopped(report.Name)); err != nil {
		return err
	}
	return r.setBlockers(report)
}

func (r *record) setBlockers(report Report) error {
	var all []storedBlocker
	if text, ok := r.lease.Annotations[keyBlockers]; ok {
		if err := json.Unmarshal([]byte(text), &all); err != nil {
			return err
		}
	}
	all = slices.DeleteFunc(all, func(b storedBlocker) bool { return b.Participant == report.Name })
	all = append(all, fitBlockers(report.Name, report.Blockers)...)
	slices.SortStableFunc(all, func(a, b storedBlocker) int { return strings.Compare(a.Participant, b.Participant) })
	if len(all) == 0 {
		r.set(keyBlockers, "")
	} else {
		r.set(keyBlockers, toJSON(all))
	}
	return nil
}

// fitBlockers keeps as many of the first blockers as there is room for, and
// always one. The last that it keeps says how many it left out.
func fitBlockers(participant string, blockers []belay.Blocker) []storedBlocker {
	var kept []storedBlocker
	size := 0
	for i, blocker := range blockers {
		stored := storedBlocker{Blocker: blocker, Participant: participant}
		stored.Reason = belay.Reason(clip(string(blocker.Reason), 63))
		stored.Object = belay.Ref{Kind: clip(blocker.Object.Kind, 317), Namespace: clip(blocker.Object.Namespace, 63), Name: clip(blocker.Object.Name, 253)}
		for limit := maxReasonBytes; ; limit /= 2 { // Escaping can make text six times as long.
			stored.Message, stored.Remedy = clip(blocker.Message, limit), clip(blocker.Remedy, limit)
			if len(toJSON(stored)) <= maxBlockerBytes {
				break
			}
		}
		if size += len(toJSON(stored)); size > maxBlockerBytes {
			kept[i-1].Message += fmt.Sprintf(" (%d more blockers are not shown.)", len(blockers)-i)
			break
		}
		kept = append(kept, stored)
	}
	return kept
}

// toJSON is for this package's stored types, which always marshal.
func toJSON(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}

func wholeSeconds(d time.Duration) int32 { return int32((d + time.Second - 1) / time.Second) }
