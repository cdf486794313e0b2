package operation

import (
	"context"
	"errors"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/owner"
)

func TestWhatFollowsFromAVerdict(t *testing.T) {
	object := &metav1.ObjectMeta{Name: "export"}
	active, committed := cancellation.Token{State: cancellation.Active}, cancellation.Token{State: cancellation.Committed}
	cancelled := cancellation.Token{State: cancellation.Cancelled}
	late := cancellation.Token{State: cancellation.Cancelled, Participants: []cancellation.Report{{Participant: cancellation.Participant{Name: "first"}}}}
	deletes := func(context.Context) (u Undo, _ error) {
		u.Delete(Resource{Kind: "Job"}, object, "")
		return u, nil
	}
	nothing := func(context.Context) (Undo, error) { return Undo{}, nil }
	unread := errors.New("unread")
	for name, tc := range map[string]struct {
		observed
		token cancellation.Token
		want  string
	}{
		"running":                {observed{object: object, Status: Status{Undo: deletes, Blockers: []belay.Blocker{{Reason: "Slow"}}}}, active, "Slow"},
		"cancelled":              {observed{object: object, Status: Status{Undo: deletes}}, cancelled, "delete"},
		"an earlier stage works": {observed{object: object, Status: Status{Undo: deletes}}, late, "ParticipantLate"},
		"a later stage works":    {observed{Status: Status{Undo: nothing}}, cancellation.Token{State: cancellation.Cancelled, Participants: []cancellation.Report{{Participant: cancellation.Participant{Name: "last", Stage: 2}}}}, "ParticipantLate"},
		"undone":                 {observed{Status: Status{Undo: nothing}}, cancelled, "Aborted"},
		"a part was not read":    {observed{Status: Status{Undo: nothing, Incomplete: unread}}, cancelled, ""},
		"no way to undo":         {observed{}, cancelled, ""},
		"finished first":         {observed{object: object, Status: Status{Undo: deletes, Finished: "x"}}, cancelled, "Completed"},
		"failed first":           {observed{object: object, Status: Status{Undo: deletes, Finished: "x", Lost: true}}, cancelled, "Lost"},
		"committed first":        {observed{object: object, Status: Status{Undo: deletes, Committed: "x"}}, cancelled, "OperationCommitted"},
		"asked too late":         {observed{object: object, request: annotations.Request{Abort: true}, Status: Status{Committed: "x", TooLate: belay.Blocker{Reason: "Booted"}}}, committed, "Booted"},
		"gone past return":       {observed{Status: Status{Undo: nothing}}, committed, "Lost"},
	} {
		undo, _ := tc.undo(context.Background())
		p := decide(tc.observed, tc.token, cancellation.Participant{Name: "self", Stage: 1}, undo)
		var got []string
		for _, w := range p.Writes {
			got = append(got, w.Verb)
		}
		for _, b := range p.Blockers {
			got = append(got, string(b.Reason))
		}
		if got := strings.Join(got, " ") + string(p.outcome); got != tc.want {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestOnlyWorkThatIsStalledLapses(t *testing.T) {
	for _, tc := range []struct {
		Status
		expired bool
		want    cancellation.State
	}{
		{Status{}, true, ""},
		{Status{Stalled: "x"}, false, ""},
		{Status{Stalled: "x"}, true, cancellation.Cancelled},
		{Status{Withdrawn: "x"}, false, cancellation.Cancelled},
		{Status{Stalled: "x", Committed: "x"}, true, cancellation.Committed},
	} {
		if got := judge(observed{Status: tc.Status, object: &metav1.ObjectMeta{}}, owner.Verdict{}, tc.expired); got.State != tc.want {
			t.Errorf("%+v: got %+v", tc, got)
		}
	}
}
