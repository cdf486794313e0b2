package evacuation

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// batch bounds the writes of each kind in one step, so that they all follow
// closely on the reads that justify them.
const batch = 10

// actor makes the writes of one step. One that fails holds up no other.
type actor struct {
	*Controller
	*snapshot
	dry bool

	tally kube.Tally
}

// did counts a write's result.
func (a *actor) did(action belay.Action, err error) {
	if err == nil {
		a.tally.Add(belay.Progress{Done: true, Actions: []belay.Action{action}}, nil)
	} else {
		a.tally.Add(unreadable(err))
	}
}

// limit returns the first batch, and asks for another step if there is more.
func limit[T any](a *actor, items []T) []T {
	if len(items) <= batch || a.dry {
		return items
	}
	a.tally.Add(belay.Progress{RequeueAfter: soon}, nil)
	return items[:batch]
}

func (a *actor) result(blockers []belay.Blocker) (belay.Progress, error) {
	if len(blockers) > 0 {
		a.tally.Add(belay.Progress{RequeueAfter: pause, Blockers: blockers}, nil)
	}
	return a.tally.Result()
}

// open gives the drain its token, with these facts.
func (a *actor) open(ctx context.Context, facts map[string]string) (err error) {
	subject := cancellation.Subject{Kind: Kind, Name: a.node, UID: a.nextDrain}
	if a.drain.State == "" {
		a.drain = cancellation.Token{Subject: subject, State: cancellation.Active, Opened: a.now}
		if !a.dry {
			// Only the migrations have a health test, so a drain never lapses.
			spec := cancellation.Spec{Subject: subject, HealthTested: true, Facts: facts, Labels: map[string]string{LabelNodeUID: string(a.nodeUID)}}
			if a.drain, err = a.tokens.Open(ctx, spec); err != nil {
				return err
			}
		}
		a.did(belay.Action{Verb: "open a token for", Object: subject.Ref()}, nil)
	}
	switch {
	case a.drain.Settled():
		return fmt.Errorf("%s settled just now, so try again: %w", a.ref(), cancellation.ErrNotFound)
	case len(facts) == 0 || a.cancelled():
	case a.dry:
		a.drain.Facts = labels.Merge(a.drain.Facts, facts)
	default:
		a.drain, err = a.tokens.Update(ctx, a.drain.Subject.UID, cancellation.Change{Facts: facts})
	}
	return err
}

func (a *actor) adoptAll(ctx context.Context, moves []move) {
	for _, m := range limit(a, moves) {
		var err error
		if !a.dry {
			_, err = a.tokens.Update(ctx, m.uid, cancellation.Change{Parent: a.drain.Subject.UID})
		}
		a.did(belay.Action{Verb: "adopt", Object: m.ref(), Detail: "into " + a.ref().String()}, err)
	}
}

// abortAll lets an abort come too late.
func (a *actor) abortAll(ctx context.Context, aborts []abort) {
	for _, each := range limit(a, aborts) {
		if err := a.abort(ctx, each); err != nil && !tooLate(err) {
			a.tally.Add(unreadable(err))
		}
	}
}

func (a *actor) abort(ctx context.Context, each abort) error {
	if !a.dry {
		if _, err := a.migrations.Abort(ctx, each.key, each.why); err != nil {
			return err
		}
	}
	a.did(belay.Action{Verb: "abort", Object: each.ref(), Detail: each.why}, nil)
	return nil
}

func tooLate(err error) bool {
	return errors.Is(err, cancellation.ErrNothingToAbort) || errors.As(err, new(*cancellation.CommittedError))
}

// createAll returns the VMs that it made a migration for.
func (a *actor) createAll(ctx context.Context, p *plan) (made []*guest) {
	for _, g := range p.due {
		if len(made) == batch && !a.dry {
			a.tally.Add(belay.Progress{RequeueAfter: soon}, nil)
			break
		}
		switch launchers, err := a.launchers(ctx, g); {
		case err != nil:
			a.tally.Add(unreadable(err))
			return made
		case launchers > 1:
			p.block(rollingBack(g, "a second launcher has not stopped"))
		case launchers == 1 && a.create(ctx, g):
			made = append(made, g)
		}
	}
	return made
}

var errRaced = errors.New("another migration was made first")

func (a *actor) create(ctx context.Context, g *guest) bool {
	m := &kubevirt.Migration{ObjectMeta: metav1.ObjectMeta{
		Namespace: g.key.Namespace, Name: g.next, Annotations: map[string]string{annotationFrom: a.node, annotationBy: a.client.Name},
	}}
	m.Spec.VMIName = g.key.Name
	if a.drain.State == cancellation.Active {
		m.Annotations[annotationDrain] = string(a.drain.Subject.UID)
	}
	action := belay.Action{Verb: "create", Object: kubevirt.Migrations.RefTo(m), Detail: fmt.Sprintf("to move %s off %s", g.key.Name, a.node)}
	if a.dry {
		a.did(action, nil)
		return true
	}
	vmi := kubevirt.VMIs.Reference(&metav1.ObjectMeta{Namespace: g.key.Namespace, Name: g.key.Name, UID: g.uid})
	progress, err := a.refusals.Try(ctx, vmi, action, func() error {
		_, err := kubevirt.Migrations.Create(ctx, a.client, m)
		if apierrors.IsAlreadyExists(err) || kube.IsDenied(err) && strings.Contains(err.Error(), "in-flight migration detected") {
			return errRaced
		}
		return err
	})
	if errors.Is(err, errRaced) {
		progress, err = belay.Progress{RequeueAfter: soon}, nil
	}
	return a.tally.Add(progress, err)
}

// record settles the drain's token, or brings it up to date. Routine waits stay
// off it, where each change would raise a warning.
func (a *actor) record(ctx context.Context, p plan, made []*guest) {
	uid := a.drain.Subject.UID
	var err error
	if p.outcome != "" {
		if !a.dry {
			_, err = a.tokens.Settle(ctx, uid, p.outcome, p.note)
		}
		a.did(belay.Action{Verb: "settle", Object: a.ref(), Detail: string(p.outcome)}, err)
		return
	}
	if a.dry {
		return
	}
	refused, _ := a.tally.Result()
	blockers := slices.DeleteFunc(slices.Concat(refused.Blockers, p.blockers), func(b belay.Blocker) bool {
		return b.Reason == ReasonEvacuating || slices.ContainsFunc(a.children, func(t cancellation.Token) bool { return slices.Contains(t.Blockers, b) })
	})
	_, err = a.tokens.Update(ctx, uid, cancellation.Change{
		Renew: a.drain.Expires().Sub(a.now) < a.drain.Window/2, Facts: a.facts(made),
		Report: &cancellation.Report{Participant: cancellation.Participant{Name: "evacuation"}, Blockers: blockers},
	})
	if err != nil {
		a.tally.Add(unreadable(err))
	}
}

// warnOfRepeats is for those who read neither a token nor a step's result.
func (a *actor) warnOfRepeats() {
	for _, r := range a.repeats {
		if _, warned := a.warned.Get(r.uid); warned || a.dry || a.client.Events == nil {
			continue
		}
		a.warned.Add(r.uid, nil)
		message := repeated(a.snapshot, r).Message
		if a.drainKeyIsCordon() {
			message += " " + cordonDiagnosis(a.snapshot).String()
		}
		object := kubevirt.Migrations.Reference(&metav1.ObjectMeta{Namespace: r.key.Namespace, Name: r.key.Name, UID: r.uid})
		a.client.Events.Event(object, corev1.EventTypeWarning, string(ReasonRepeat), message)
	}
}
