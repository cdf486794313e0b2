package evacuation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// batch bounds the migrations that one step makes, so that a cancel is soon seen.
const batch = 10

// executor makes the writes of one step. One that fails holds up no other.
type executor struct {
	*Controller
	*snapshot
	dry bool

	tally engine.Tally
}

// did counts a write's result.
func (a *executor) did(action belay.Action, err error) {
	if errors.Is(err, cancellation.ErrNotFound) {
		err = kube.ErrChanged
	}
	if a.tally.Check(err) {
		a.tally.Did(action)
	}
}

func (a *executor) result(blockers []belay.Blocker) (belay.Progress, error) {
	if len(blockers) > 0 {
		a.tally.Wait(pause, blockers...)
	}
	return a.tally.Result()
}

func (a *executor) owner() owner.Owner {
	subject := cancellation.Subject{Kind: drainKind, Name: a.node, UID: cmp.Or(a.drain.Subject.UID, a.nextDrain)}
	return owner.Owner{Tokens: a.tokens, Subject: subject, DryRun: a.dry, Token: &a.drain, Now: &a.now, Did: a.tally.Did}
}

// open gives the drain its token, with these facts.
func (a *executor) open(ctx context.Context, facts map[string]string) error {
	switch err := a.owner().Open(ctx, cancellation.Spec{Parent: a.parent, Facts: facts, Labels: map[string]string{labelNodeUID: string(a.nodeUID)}}); {
	case err != nil:
		return err
	case a.drain.Settled():
		return fmt.Errorf("%s settled just now, so try again: %w", a.ref(), kube.ErrChanged)
	case len(facts) == 0 || a.cancelled():
		return nil
	}
	return a.owner().Update(ctx, cancellation.Change{Facts: facts, Parent: a.newParent()})
}

// newParent is for a drain whose token was opened before its maintenance's.
func (s *snapshot) newParent() types.UID {
	if s.drain.Parent != "" || s.cancelled() {
		return ""
	}
	return s.parent
}

func (a *executor) adoptAll(ctx context.Context, moves []move) {
	for _, m := range moves {
		var err error
		if !a.dry {
			_, err = a.tokens.Update(ctx, m.uid, cancellation.Change{Parent: a.drain.Subject.UID})
		}
		a.did(belay.Action{Verb: "adopt", Object: m.ref(), Detail: "into " + a.ref().String()}, err)
	}
}

// abortAll lets an abort come too late.
func (a *executor) abortAll(ctx context.Context, aborts []abort) {
	for _, each := range aborts {
		if err := a.abort(ctx, each); !errors.Is(err, cancellation.ErrNothingToAbort) && !errors.As(err, new(*cancellation.CommittedError)) {
			a.tally.Check(err)
		}
	}
}

func (a *executor) abort(ctx context.Context, each abort) (err error) {
	if err = kube.NeedLive(ctx); err == nil && !a.dry {
		_, err = a.migrations.Abort(ctx, each.key, each.why)
	}
	if err == nil {
		a.tally.Did(belay.Action{Verb: "abort", Object: each.ref(), Detail: each.why})
	}
	return err
}

// createAll returns the VMs that it made a migration for.
func (a *executor) createAll(ctx context.Context, due []*guest) (made []*guest) {
	writer := a.writer
	if a.dry {
		writer = a.explainer
	}
	for _, g := range due {
		if len(made) == batch && !a.dry {
			a.tally.Wait(engine.Soon)
			break
		}
		if a.tally.Add(writer.Write(ctx, a.create(g))) {
			made = append(made, g)
		}
	}
	return made
}

func (a *executor) create(g *guest) engine.Write {
	m := &kubevirt.Migration{ObjectMeta: metav1.ObjectMeta{
		Namespace: g.key.Namespace, Name: g.next, Annotations: map[string]string{annotationFrom: a.node, annotationBy: a.client.Name},
	}}
	m.Spec.VMIName = g.key.Name
	if a.drain.State == cancellation.Active {
		m.Annotations[annotationDrain] = string(a.drain.Subject.UID)
	}
	return engine.Write{
		Action: belay.Action{Verb: "create", Object: kubevirt.Migrations.RefTo(m), Detail: fmt.Sprintf("to move %s off %s", g.key.Name, a.node)},
		Target: kubevirt.VMIs.Reference(&metav1.ObjectMeta{Namespace: g.key.Namespace, Name: g.key.Name, UID: g.uid}),
		Confirm: func(ctx context.Context) ([]belay.Blocker, error) {
			launchers, err := kubevirt.Launchers(ctx, a.client, g.key.Namespace, g.uid)
			switch launchers = slices.DeleteFunc(launchers, kube.PodStopped); {
			case err != nil:
				return nil, err
			case len(launchers) > 1:
				return []belay.Blocker{rollingBack(g, "a second launcher has not stopped")}, nil
			case len(launchers) == 0 || launchers[0].Spec.NodeName != a.node:
				return []belay.Blocker{routine(g.ref(), "It has no launcher on the node.")}, nil
			}
			return nil, nil
		},
		Do: func(ctx context.Context) error {
			_, err := kubevirt.Migrations.Create(ctx, a.client, m)
			if apierrors.IsAlreadyExists(err) || kube.IsDenied(err) && strings.Contains(err.Error(), "in-flight migration detected") {
				return kube.ErrChanged // Another migration was made first.
			}
			return err
		},
	}
}

// record settles the drain's token, or brings it up to date. Routine waits stay
// off it, where each change would raise a warning.
func (a *executor) record(ctx context.Context, p plan, made []*guest) {
	if p.outcome != "" {
		a.tally.Check(a.settle(ctx, p))
		return
	}
	refused, _ := a.tally.Result()
	blockers := slices.DeleteFunc(slices.Concat(refused.Blockers, p.blockers), func(b belay.Blocker) bool {
		return b.Reason == ReasonEvacuating || slices.ContainsFunc(a.children, func(t cancellation.Token) bool { return slices.Contains(t.Blockers, b) })
	})
	a.tally.Check(a.owner().Update(ctx, cancellation.Change{
		Renew: owner.RenewalDue(a.drain, a.now), Facts: a.facts(made), Parent: a.newParent(),
		Report: &cancellation.Report{Participant: cancellation.Participant{Name: "evacuation"}, Blockers: blockers},
	}))
}

// settle observes once more. The first reads of a snapshot can be older than the drain's
// token, and its list of migrations older than an eviction that has since been cleared.
func (a *executor) settle(ctx context.Context, p plan) error {
	if !a.dry {
		again, err := a.observe(ctx, a.node, false)
		if err != nil || again.drain.Subject.UID != a.drain.Subject.UID || decide(again).outcome != p.outcome {
			return cmp.Or(err, kube.ErrChanged)
		}
	}
	return a.owner().Settle(ctx, p.outcome, p.note)
}

// warnOfRepeats is for those who read neither a token nor a step's result.
func (a *executor) warnOfRepeats(ctx context.Context) {
	for _, r := range a.repeats {
		if _, warned := a.warned.Get(r.uid); warned || a.dry || kube.NeedLive(ctx) != nil {
			continue
		}
		a.warned.Add(r.uid, nil)
		message := repeated(a.snapshot, r).Message
		if a.drainKeyIsCordon() {
			message += " " + cordonDiagnosis(a.snapshot).String()
		}
		object := kubevirt.Migrations.Reference(&metav1.ObjectMeta{Namespace: r.key.Namespace, Name: r.key.Name, UID: r.uid})
		a.client.Event(object, corev1.EventTypeWarning, string(ReasonRepeat), message)
	}
}
