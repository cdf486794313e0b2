package soak_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// moment is when an abort comes: at one of the stand-in's points, or one of these.
type moment = kubevirt.Point

const (
	never    moment = "never"
	racing   moment = "any moment"
	losing   moment = "Transfer, too late"
	postCopy moment = "post-copy"
)

var moments = []moment{
	never, never, racing, racing, racing, racing, losing, postCopy, kubevirt.BeforeReport, kubevirt.Queued, kubevirt.TargetPending,
	kubevirt.BeforeHandoff, kubevirt.BeforePorts, kubevirt.BeforePorts, kubevirt.BeforeTransfer, kubevirt.Transfer, kubevirt.Transfer,
}

// plan is one migration's fate.
type plan struct {
	at    moment
	means means
	// delay comes before an abort that races, and hop picks the target.
	delay  time.Duration
	hop    int
	orphan bool
}

func drawPlan(draw *rand.Rand) plan {
	p := plan{
		at: moments[draw.IntN(len(moments))], means: anyMoment[draw.IntN(len(anyMoment))],
		delay: between(draw, 0, 4*time.Second), hop: 1 + draw.IntN(2), orphan: draw.IntN(6) == 0,
	}
	switch special := draw.IntN(4) == 0; {
	case special && p.at == kubevirt.BeforePorts:
		p.means = byLapse
	case special && p.at == kubevirt.Transfer:
		p.means = byFailure
	}
	return p
}

func (p plan) String() string {
	return fmt.Sprintf("%s at %s (delay %s, orphaned ticket %t)", p.means.cause, p.at, p.delay, p.orphan)
}

// point is where the migration waits for its abort, if it does.
func (p plan) point() kubevirt.Point {
	switch p.at {
	case never, racing:
		return ""
	case losing, postCopy:
		return kubevirt.Transfer
	}
	return p.at
}

// outcome is empty where either would be right.
func (p plan) outcome() cancellation.Outcome {
	switch p.at {
	case racing:
		return ""
	case never, losing, postCopy, kubevirt.BeforeReport:
		return cancellation.Migrated
	}
	return cancellation.Aborted
}

// flight is a migration under way.
type flight struct {
	*guest
	m              *kubevirt.Migration
	source, target string
	// token is the Lease's annotations as last seen.
	token  atomic.Pointer[map[string]string]
	judged atomic.Bool
}

func (f *flight) nodeAfter(outcome cancellation.Outcome) string {
	return map[cancellation.Outcome]string{cancellation.Aborted: f.source, cancellation.Migrated: f.target}[outcome]
}

func (f *flight) over() bool {
	object := f.m.Object()
	return object == nil || object.Final()
}

func (w *world) migrate(ctx context.Context, g *guest, p plan) error {
	w.saboteur.flying.Add(1)
	defer w.saboteur.flying.Add(-1)
	if p.orphan {
		w.counts.add("fault: detaches do not reach Longhorn")
		w.saboteur.orphans.Store(g.disk.Handle, nil)
		defer w.saboteur.orphans.Delete(g.disk.Handle)
	}
	f := &flight{guest: g, source: g.RunsOn()}
	f.target = w.Nodes[(slices.Index(w.Nodes, f.source)+p.hop)%len(w.Nodes)]

	release := g.Hold(p.point())
	defer release()
	if p.outcome() == cancellation.Aborted {
		// It goes on after the request, but cannot finish before belay acts.
		defer g.Hold(kubevirt.Transfer)()
	}
	// Nothing happens to the migration before it is known.
	admit := g.Hold(kubevirt.Unattended)
	err := persist(ctx, "the migration to be admitted", func() (err error) {
		f.m, err = g.Migrate(ctx, kubevirt.MigrateOptions{To: f.target})
		return err
	})
	if err != nil {
		return err
	}
	w.flights.Store(f.m.UID, f)
	defer w.flights.Delete(f.m.UID)
	admit()

	if err := w.abort(ctx, f, p); err != nil {
		return err
	}
	// A lost race needs the abort to arrive.
	if p.at != losing {
		release()
	}
	if err := w.verify(ctx, f, p); err != nil {
		return err
	}
	return w.tidy(ctx, f, p)
}

func (w *world) abort(ctx context.Context, f *flight, p plan) (err error) {
	switch p.at {
	case never:
		return nil
	case racing:
		err = pause(ctx, p.delay)
	default:
		err = persist(ctx, string(p.point()), func() error { return f.m.Await(ctx, p.point()) })
	}
	if err == nil && p.at == postCopy {
		err = persist(ctx, "post-copy", func() error { return f.m.PostCopy(ctx) })
	}
	if err != nil {
		return err
	}
	if p.at == losing {
		f.m.LoseAbort()
	}
	return persist(ctx, "the abort to be taken", func() error {
		err := p.means.abort(ctx, w, f)
		if errors.As(err, new(*cancellation.CommittedError)) || p.at == racing && f.over() {
			return nil
		}
		return err
	})
}

// verify waits until the token and the ground truth agree that it is all over.
func (w *world) verify(ctx context.Context, f *flight, p plan) error {
	var token map[string]string
	var outcome cancellation.Outcome
	err := persist(ctx, "the migration to end", func() error {
		if seen := f.token.Load(); seen != nil {
			token = *seen
		}
		outcome = cancellation.Outcome(token[keyOutcome])
		switch {
		case !f.over():
			return fmt.Errorf("it is unfinished; its token has %v", token)
		case token == nil && f.RunsOn() == f.target:
			// A controller that was away opens none for what left nothing behind.
			outcome = cancellation.Migrated
		case token == nil:
			outcome = cancellation.Aborted
		case outcome == "":
			return fmt.Errorf("its token has no outcome: %v", token)
		}
		return w.atRest(f.guest, f.nodeAfter(outcome))
	})
	if err != nil {
		return err
	}
	if want := cmp.Or(p.outcome(), outcome); outcome != want {
		return fmt.Errorf("it ended as %s, want %s: %v", outcome, want, token)
	}
	if cause := cancellation.CauseKind(token[keyCause]); cause != "" && (cause != p.means.cause || p.at == never) {
		return fmt.Errorf("it was cancelled as %s: %v", cause, token)
	}
	if token == nil {
		w.counts.add(fmt.Sprintf("outcome: %s, with no token", outcome))
	} else {
		w.counts.add(fmt.Sprintf("outcome: %s, %s", outcome, cmp.Or(token[keyCause], "committed")))
	}
	return nil
}

// tidy readies the VM for its next migration. KubeVirt leaves stopped pods to
// Kubernetes' collector, which starts at 12,500 of them.
func (w *world) tidy(ctx context.Context, f *flight, p plan) error {
	return persist(ctx, "tidying", func() (err error) {
		if p.means.undo != nil && p.at != never {
			err = p.means.undo(ctx, w, f)
		}
		for _, pod := range f.Pods() {
			if stopped(pod) {
				err = errors.Join(err, ignoreGone(w.Kube.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{})))
			}
		}
		return err
	})
}

func ignoreGone(err error) error {
	if apierrors.IsNotFound(err) || errors.Is(err, cancellation.ErrNotFound) {
		return nil
	}
	return err
}
