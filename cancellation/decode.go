package cancellation

import (
	"cmp"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/kube"
)

// decode reads a token from its Lease. Its only error is an *invalidError.
func decode(lease *coordinationv1.Lease, namePrefix string) (Token, error) {
	d := decoder{annotations: lease.Annotations}
	token := d.token(lease, namePrefix)
	if d.err != nil {
		return Token{}, unreadable(lease, namePrefix, d.err)
	}
	return token, nil
}

// handEdited reports whether the verdict was edited by hand, and resolve has yet to
// complete it or put it back.
func handEdited(lease *coordinationv1.Lease, token Token) bool {
	return lease.Annotations[keyState] != string(token.State) || (token.State != Active && token.decided().IsZero())
}

func deletedAt(lease *coordinationv1.Lease) time.Time {
	if lease.DeletionTimestamp == nil {
		return time.Time{}
	}
	return lease.DeletionTimestamp.UTC()
}

// decoder keeps the first fault that it finds.
type decoder struct {
	annotations map[string]string
	err         error
}

func (d *decoder) fail(err error) {
	if d.err == nil {
		d.err = err
	}
}

func (d *decoder) reject(key, want string) { d.fail(badAnnotation(key, d.annotations[key], want)) }

func (d *decoder) token(lease *coordinationv1.Lease, namePrefix string) Token {
	if d.annotations[keyVersion] != formatVersion {
		d.reject(keyVersion, "a format version that this release knows ("+formatVersion+")")
		return Token{}
	}
	t := Token{
		Lease:        kube.Leases.RefTo(lease),
		Window:       time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0)) * time.Second,
		Opened:       d.time(keyOpened),
		Deadline:     d.time(keyDeadline),
		HealthTested: d.flag(keyHealthTested),
		Parent:       types.UID(d.annotations[keyParent]),
		Outcome:      Outcome(d.annotations[keyOutcome]),
		Note:         d.annotations[keyNote],
		SettledAt:    d.time(keySettledAt),
		Deleted:      deletedAt(lease),
		Released:     d.annotations[keyOutcome] == "" && !slices.Contains(lease.Finalizers, finalizerUnsettled),
		leaseUID:     lease.UID,
		traceparent:  d.annotations[keyTraceparent],
		resource:     lease.Annotations[keyResource],
		attended:     d.time(keyAttended),
	}
	d.json(keySubject, &t.Subject, "a JSON object")
	if t.Subject.UID == "" || lease.Name != namePrefix+string(t.Subject.UID) {
		d.reject(keySubject, "a subject whose UID ends the Lease's name")
	}
	if t.Opened.IsZero() {
		d.reject(keyOpened, "an RFC 3339 time")
	}
	if t.Window <= 0 {
		d.fail(errors.New("it has no spec.leaseDurationSeconds"))
	}
	if t.Renewed = t.Opened; lease.Spec.RenewTime != nil {
		t.Renewed = lease.Spec.RenewTime.UTC()
	}
	d.verdict(&t)
	if t.State == Active && t.Settled() {
		d.reject(keyOutcome, "absent, as it must be while the state is Active")
	}
	t.Backdated = t.State == Active && (lease.Spec.AcquireTime == nil || !lease.Spec.AcquireTime.Time.Equal(t.Opened))
	d.members(&t)
	return t
}

// verdict trusts the time of a verdict over the state, so that overwriting the
// state by hand can cancel an active token but cannot undo a verdict.
func (d *decoder) verdict(t *Token) {
	committed, cancelled := d.time(keyCommittedAt), d.time(keyCancelledAt)
	switch state := strings.ToLower(strings.TrimSpace(d.annotations[keyState])); {
	case !committed.IsZero(), cancelled.IsZero() && state == "committed":
		t.State = Committed
		t.Commit = Commit{Reason: d.annotations[keyCommitReason], By: d.annotations[keyCommittedBy], At: committed}
	case !cancelled.IsZero(), state == "cancelled", state == "canceled":
		t.State = Cancelled
		t.Cause = Cause{Kind: CauseKind(d.annotations[keyCause]), Reason: d.annotations[keyReason], By: d.annotations[keyCancelledBy], At: cancelled}
		if !t.Cause.Kind.recordable() {
			t.Cause.Kind, t.Cause.Reason = CauseRequested, cmp.Or(t.Cause.Reason, string(t.Cause.Kind), "the state was set by hand")
		}
	case state == "active":
		t.State = Active
	default:
		d.reject(keyState, "Active, Cancelled or Committed")
	}
}

// members reads the facts, the participants and their blockers.
func (d *decoder) members(t *Token) {
	for key, value := range d.annotations {
		if name, ok := strings.CutPrefix(key, factPrefix); ok {
			if t.Facts == nil {
				t.Facts = map[string]string{}
			}
			t.Facts[name] = value
		} else if name, ok := strings.CutPrefix(key, participantPrefix); ok {
			var stored storedParticipant
			d.json(key, &stored, `a JSON object such as {"stage":1,"stopped":true}`)
			t.Participants = append(t.Participants, Report{Participant: Participant{Name: name, Stage: stored.Stage}, Stopped: stored.Stopped})
			if stored.Phase != "" {
				t.phases, t.calls = with(t.phases, name, stored.Phase), with(t.calls, name, stored.Call)
			}
		}
	}
	slices.SortFunc(t.Participants, func(a, b Report) int {
		return cmp.Or(cmp.Compare(a.Stage, b.Stage), cmp.Compare(a.Name, b.Name))
	})
	var blockers []storedBlocker
	d.json(keyBlockers, &blockers, "a JSON list of blockers")
	for _, stored := range blockers {
		if !slices.Contains(t.Blockers, stored.Blocker) {
			t.Blockers = append(t.Blockers, stored.Blocker)
		}
		if i := slices.IndexFunc(t.Participants, func(r Report) bool { return r.Name == stored.Participant }); i >= 0 {
			t.Participants[i].Blockers = append(t.Participants[i].Blockers, stored.Blocker)
		}
	}
}

func (d *decoder) time(key string) time.Time {
	text, ok := d.annotations[key]
	if !ok {
		return time.Time{}
	}
	parsed, err := time.Parse(time.RFC3339, text)
	if err != nil {
		d.reject(key, "an RFC 3339 time")
	}
	return parsed.UTC()
}

func (d *decoder) flag(key string) bool {
	text, ok := d.annotations[key]
	if ok && text != "true" && text != "false" {
		d.reject(key, "true or false")
	}
	return text == "true"
}

func (d *decoder) json(key string, into any, want string) {
	if text, ok := d.annotations[key]; ok && json.Unmarshal([]byte(text), into) != nil {
		d.reject(key, want)
	}
}
