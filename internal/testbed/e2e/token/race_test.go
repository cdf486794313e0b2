package token_test

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed"
)

// call is an operation on a token. Its id is the reason that it gives.
type call struct{ verb, id string }

// verdict is what a call saw: the state, and the id of the call that decided it.
type verdict struct {
	state cancellation.State
	by    string
}

const byTime = "time"

type modelState struct {
	verdict
	expired bool
}

// model is the token as one register. A health-tested token starts out expired,
// and lapses only by a call. Any other lapses the moment it is made to expire.
func model(healthTested bool) porcupine.Model {
	return porcupine.Model{
		Init: func() any { return modelState{verdict{state: cancellation.Active}, healthTested} },
		Step: func(state, input, output any) (bool, any) {
			s, c := state.(modelState), input.(call)
			if s.state == cancellation.Active {
				switch {
				case c.verb == "cancel", c.verb == "lapse" && s.expired:
					s.verdict = verdict{cancellation.Cancelled, c.id}
				case c.verb == "commit":
					s.verdict = verdict{cancellation.Committed, c.id}
				case c.verb == "expire":
					s.verdict = verdict{cancellation.Cancelled, byTime}
				case c.verb == "renew":
					s.expired = false
				}
			}
			return output == nil || output == s.verdict, s
		},
	}
}

// linearizable lets a renewal that reports a verdict have landed before it too: if
// its reply was lost, it was sent again.
func linearizable(healthTested bool, history []porcupine.Operation) bool {
	all := slices.Clone(history)
	for _, op := range history {
		if seen, _ := op.Output.(verdict); op.Input.(call).verb == "renew" && seen.state != cancellation.Active {
			op.Output = nil
			all = append(all, op)
		}
	}
	return porcupine.CheckOperations(model(healthTested), all)
}

func TestModelAcceptsARenewalWhoseReplyWasLost(t *testing.T) {
	cancelled := verdict{cancellation.Cancelled, "c"}
	if !linearizable(true, []porcupine.Operation{
		{Input: call{"renew", "a"}, Call: 0, Return: 5, Output: cancelled},
		{Input: call{"lapse", "b"}, Call: 1, Return: 2, Output: verdict{state: cancellation.Active}},
		{Input: call{"cancel", "c"}, Call: 3, Return: 4, Output: cancelled},
	}) {
		t.Error("it does not")
	}
}

func TestModelRejectsWrongHistories(t *testing.T) {
	active := verdict{state: cancellation.Active}
	for name, history := range map[string][]porcupine.Operation{
		"two verdicts": {
			{Input: call{"cancel", "a"}, Call: 0, Return: 3, Output: verdict{cancellation.Cancelled, "a"}},
			{Input: call{"commit", "b"}, Call: 1, Return: 2, Output: verdict{cancellation.Committed, "b"}},
		},
		"a lapse over a renewal": {
			{Input: call{"lapse", "a"}, Call: 0, Return: 3, Output: verdict{cancellation.Cancelled, "a"}},
			{Input: call{"renew", "b"}, Call: 1, Return: 2, Output: active},
		},
		"a stale read": {
			{Input: call{"cancel", "a"}, Call: 0, Return: 1, Output: verdict{cancellation.Cancelled, "a"}},
			{Input: call{"resolve", "b"}, Call: 2, Return: 3, Output: active},
		},
	} {
		if linearizable(true, history) {
			t.Errorf("the model accepts %s", name)
		}
	}
}

func verdictOf(token cancellation.Token, healthTested bool) verdict {
	if token.Cause.Kind == cancellation.CauseLapsed && !healthTested {
		return verdict{token.State, byTime}
	}
	return verdict{token.State, token.Cause.Reason + token.Commit.Reason}
}

// expire makes the window run out.
func (c cell) expire(uid types.UID) error {
	patch := fmt.Sprintf(`{"spec":{"renewTime":%q}}`, time.Now().Add(-time.Hour).UTC().Format(metav1.RFC3339Micro))
	_, err := c.Kube.CoordinationV1().Leases(c.TokenNamespace).Patch(c.Context(), leaseName(uid), types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	return err
}

func (c cell) perform(m *cancellation.Manager, uid types.UID, op call, healthTested bool) any {
	var token cancellation.Token
	var err error
	switch ctx := c.Context(); op.verb {
	case "cancel":
		token, err = m.Cancel(ctx, uid, cancellation.CauseRequested, op.id)
	case "commit":
		token, err = m.Commit(ctx, uid, op.id)
	case "renew":
		token, err = m.Renew(ctx, uid)
	case "lapse":
		token, err = m.Lapse(ctx, uid, op.id)
	case "resolve":
		token, err = m.Resolve(ctx, uid)
	case "expire":
		if err = c.expire(uid); err == nil {
			return nil
		}
	}
	if err != nil && !errors.As(err, new(cancellation.Cause)) && !errors.As(err, new(*cancellation.CommittedError)) {
		c.t.Errorf("%s of %s: %v", op.verb, uid, err)
	}
	return verdictOf(token, healthTested)
}

// Six managers race on each token. Half write from their caches, and one reply in
// eight is lost.
func TestRacesHaveOneVerdict(t *testing.T) {
	t.Parallel()
	c, random := newCell(t), rand.New(rand.NewPCG(3, 1))
	client := c.Client("tokens")
	var writes, clock atomic.Int64
	client.After(func(testbed.Write) error {
		if writes.Add(1)%8 == 0 {
			return io.ErrUnexpectedEOF
		}
		return nil
	})
	var managers, running []*cancellation.Manager
	for range 3 {
		running = append(running, c.running(client.Host(), cancellation.Options{}))
		managers = append(managers, running[len(running)-1], c.manager(client.Host(), cancellation.Options{}))
	}

	rounds, winners := 20, map[string]int{}
	if os.Getenv("BELAY_LONG") != "" {
		rounds = 100
	}
	for round := 0; round < rounds || len(winners) < 3; round++ {
		if round == 500 {
			t.Fatalf("cancels, commits and lapses did not all win a race: %v", winners)
		}
		uid, healthTested := types.UID(fmt.Sprint("race-", round)), round%2 == 0
		c.ok(managers[0].Open(c.Context(), cancellation.Spec{Subject: subject(uid), HealthTested: healthTested}))
		verbs := []string{"cancel", "commit", "renew", "renew", "resolve", "lapse", "lapse", "expire"}
		if healthTested {
			c.Must(c.expire(uid))
			verbs[len(verbs)-1] = "lapse"
		}
		history := make([]porcupine.Operation, 3*len(managers))
		for i := range history {
			history[i] = porcupine.Operation{ClientId: i / 3, Input: call{verbs[random.IntN(len(verbs))], fmt.Sprint(i)}}
		}
		history[len(history)-1].Input = call{"commit", "last"}
		var racers sync.WaitGroup
		for i, m := range managers {
			racers.Go(func() {
				for j := 3 * i; j < 3*i+3; j++ {
					history[j].Call = clock.Add(1)
					history[j].Output = c.perform(m, uid, history[j].Input.(call), healthTested)
					history[j].Return = clock.Add(1)
				}
			})
		}
		racers.Wait()
		if !linearizable(healthTested, history) {
			t.Fatalf("the history of %s is not linearizable: %+v", uid, history)
		}
		final := c.ok(managers[1].Get(c.Context(), uid))
		winners[string(final.State)+" "+string(final.Cause.Kind)]++
		for _, m := range running {
			c.Until("every cache to show the verdict", func() bool { return m.Check(uid) == final.State })
		}
	}
	t.Logf("verdicts: %v", winners)
}
