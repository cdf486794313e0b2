package operation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"reflect"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/owner"
)

// How soon a step asks to be called again. An abort is looked at often at first,
// and less as the wait grows.
const (
	soonest = 200 * time.Millisecond
	latest  = 15 * time.Second
)

// pass is one look at one operation, and the writes that follow from it.
type pass struct {
	*Controller
	subject cancellation.Subject
	// abort is the caller's request to cancel.
	abort owner.Verdict

	status observed
	// token has no State if there is none.
	token    cancellation.Token
	now      time.Time
	progress belay.Progress
	// poll, if set, limits the pause of an abort.
	poll time.Duration
	// reading is how long it took to come to the writes.
	reading time.Duration
}

func (p *pass) run(ctx context.Context) (belay.Progress, error) {
	err := p.advance(ctx)
	// Nobody may be watching this process's log.
	if failure, _ := engine.Failed(err); len(failure.Blockers) > 0 && p.token.State != "" {
		err = errors.Join(err, p.owner().Report(ctx, p.d.Participant, engine.Distinct(p.progress.Blockers, failure.Blockers)))
	}
	pause := latest
	switch token := p.token; {
	case p.progress.Done:
		return p.progress, err
	case token.State == cancellation.Cancelled:
		pause = min(p.now.Sub(token.Cause.At)/4, cmp.Or(p.poll, latest))
	case token.State == cancellation.Active:
		if pause = token.Window / 3; !token.Deadline.IsZero() {
			pause = min(pause, token.Deadline.Sub(p.now))
		}
	}
	p.progress.RequeueAfter = max(soonest, min(pause, latest))
	return p.progress, err
}

func (p *pass) advance(ctx context.Context) (err error) {
	if err := p.owner().Read(ctx); err != nil || p.token.Settled() {
		p.progress.Done = p.token.Settled()
		return err
	}
	// Only Own has a participant in the last stage.
	if slices.ContainsFunc(p.token.Participants, func(r cancellation.Report) bool { return r.Stage == math.MaxInt32 }) {
		return fmt.Errorf("%s has another owner: give this operation a Name", p.token.Lease)
	}
	began := p.client.Clock.Now()
	if p.status, err = p.observe(ctx); err != nil {
		return err
	}
	s := &p.status
	if p.token.State == "" && (s.object == nil || s.Finished != "") {
		p.progress.Done = true
		return nil
	}
	var malformed error
	if s.object != nil {
		s.request, malformed = annotations.Parse(p.subject.Kind, s.object)
	}
	// If another process has settled it meanwhile, what was observed may be the next attempt.
	if err := p.own(ctx); err != nil || p.token.Settled() {
		p.progress.Done = p.token.Settled()
		return err
	}

	undo, unread := (*Undo)(nil), s.Incomplete
	if p.token.State == cancellation.Cancelled {
		undo, unread = s.undo(ctx)
	}
	plan := decide(*s, p.token, p.d.Participant, undo)
	if plan.outcome != "" {
		return p.settle(ctx, plan)
	}
	p.reading = p.client.Clock.Since(began)
	made, err := p.write(ctx, plan.Undo)
	if p.poll = plan.Poll; len(made.Actions) > 0 && !p.d.DryRun {
		p.poll = soonest
	}
	unusable, unread := engine.Failed(errors.Join(malformed, unread))
	p.progress.Actions = append(p.progress.Actions, made.Actions...)
	p.progress.Blockers = slices.Concat(made.Blockers, plan.Blockers, unusable.Blockers)
	if err != nil {
		return err
	}
	report := cancellation.Report{Participant: p.d.Participant, Stopped: plan.undone && !owner.Stopped(p.token, p.d.Participant.Name), Blockers: p.progress.Blockers}
	return errors.Join(unread, p.owner().Update(ctx, cancellation.Change{Report: &report}))
}

func (p *pass) settle(ctx context.Context, plan plan) error {
	// The object was read before its parts. If it has gone since, they may be those of an
	// abort that another process has half made, and not of work that is over.
	if seen := p.status.object; seen != nil {
		now, err := p.get(ctx, kube.Key(seen))
		if err != nil || now == nil || now.GetUID() != seen.GetUID() {
			return cmp.Or(err, kube.ErrChanged)
		}
	}
	if object := p.status.object; p.d.SpendsAbort && p.status.request.Abort {
		made, err := p.writer.InOrder(ctx, []engine.Write{{
			Action: belay.Action{Verb: "patch", Object: p.subject.Ref(), Detail: "to remove the abort annotation"},
			Target: p.resource.Reference(object), Confirm: engine.ByPreconditions,
			Do: func(ctx context.Context) error {
				_, err := p.resource.Patch(ctx, p.client, object, kube.Fields{"metadata": kube.Fields{"annotations": kube.Fields{annotations.AbortReason: nil}}})
				return err
			},
		}})
		p.progress.Actions, p.progress.Blockers = append(p.progress.Actions, made.Actions...), made.Blockers
		if err != nil {
			return err
		}
		if len(made.Blockers) > 0 {
			return p.owner().Report(ctx, p.d.Participant, made.Blockers)
		}
	}
	err := p.owner().Settle(ctx, plan.outcome, plan.note)
	p.progress.Done = err == nil
	return err
}

// observe comes after the token is read, so that the object is no older than a verdict.
func (p *pass) observe(ctx context.Context) (s observed, err error) {
	object, err := p.get(ctx, types.NamespacedName{Namespace: p.subject.Namespace, Name: p.subject.Name})
	if err != nil {
		return s, err
	}
	seen := Seen[struct{}]{Subject: p.subject, Facts: maps.Clone(p.token.Facts), Token: p.token, Now: p.now}
	if uid, _ := leases.SplitUID(p.subject.UID); object != nil && object.GetUID() == uid {
		seen.Superseded, s.object = !p.d.Recurs && p.current(p.subject, object, nil) != p.subject, object
	}
	s.Status, err = p.describe(ctx, seen, s.object)
	return s, err
}

// undo returns nil if there is nothing that may be undone, or that is not known.
func (s observed) undo(ctx context.Context) (*Undo, error) {
	switch {
	case !s.abortable() || s.Incomplete != nil:
		return nil, s.Incomplete
	case s.Undo == nil:
		return nil, errors.New("the operation is cancelled, but its Status has no Undo")
	}
	undo, err := s.Undo(ctx)
	if err != nil {
		return nil, err
	}
	return &undo, nil
}

func (p *pass) owner() owner.Owner {
	return owner.Owner{
		Tokens: p.tokens, Subject: p.subject, DryRun: p.d.DryRun, Token: &p.token, Now: &p.now,
		Did: func(action belay.Action) { p.progress.Actions = append(p.progress.Actions, action) },
	}
}

// own brings the token up to date: it exists, holds the facts, and has any verdict that is due.
func (p *pass) own(ctx context.Context) error {
	s, o := p.status, p.owner()
	if s.Finished != "" {
		return nil
	}
	timeout := s.request.Timeout
	if timeout == 0 || p.d.Timeout > 0 && p.d.Timeout < timeout {
		timeout = p.d.Timeout
	}
	if s.Committed != "" {
		timeout = 0
	}
	// A pass that knows less must not remove another's facts.
	facts := maps.Clone(s.Facts)
	maps.DeleteFunc(facts, func(_, value string) bool { return value == "" })
	if err := o.Open(ctx, cancellation.Spec{Window: p.d.Window, Timeout: timeout, Facts: facts, Participants: []cancellation.Participant{p.d.Participant}}); err != nil {
		return err
	}
	if err := o.Update(ctx, cancellation.Change{Facts: facts, Timeout: timeout, Renew: s.Stalled == "" && owner.RenewalDue(p.token, p.now)}); err != nil {
		return err
	}
	return o.Decide(ctx, judge(s, p.abort, p.token.Window > 0 && !p.now.Before(p.token.Renewed.Add(p.token.Window))))
}

func untyped(r Resource) kube.Resource[metav1.PartialObjectMetadata] {
	return kube.Resource[metav1.PartialObjectMetadata]{GVR: r.GroupVersionResource, Kind: r.Kind}
}

func (p *pass) write(ctx context.Context, undo Undo) (made belay.Progress, err error) {
	if !undo.Unordered {
		return p.writer.InOrder(ctx, p.writes(undo))
	}
	for _, write := range p.writes(undo) {
		result, failure := p.writer.Write(ctx, write)
		made.Actions, made.Blockers, err = append(made.Actions, result.Actions...), append(made.Blockers, result.Blockers...), errors.Join(err, failure)
	}
	return made, err
}

// writes confirms each by observing and deciding again.
func (p *pass) writes(undo Undo) (writes []engine.Write) {
	again, reading := undo.Again, time.Duration(0)
	if again == nil {
		again, reading = p.undoAgain, p.reading
	}
	uid, _ := leases.SplitUID(p.subject.UID)
	for _, w := range undo.Writes {
		resource := untyped(w.resource)
		write := engine.Write{
			Action: w.Action, Target: p.resource.Reference(&metav1.ObjectMeta{Namespace: p.subject.Namespace, Name: p.subject.Name, UID: uid}),
			Confirm: func(ctx context.Context) ([]belay.Blocker, error) {
				now, err := again(ctx)
				if err == nil && !slices.ContainsFunc(now.Writes, func(wanted Write) bool { return wanted.Action == w.Action && reflect.DeepEqual(wanted.patch, w.patch) }) {
					err = kube.ErrChanged
				}
				return nil, err
			},
			Do: w.Do, Reading: reading,
		}
		if w.object != nil {
			write.Target, write.Do = resource.Reference(w.object), func(ctx context.Context) error {
				if w.Verb == "delete" {
					return resource.Delete(ctx, p.client, w.object)
				}
				_, err := resource.Patch(ctx, p.client, w.object, w.patch)
				return err
			}
		}
		writes = append(writes, write)
	}
	return writes
}

func (p *pass) undoAgain(ctx context.Context) (Undo, error) {
	s, err := p.observe(ctx)
	if err != nil {
		return Undo{}, err
	}
	undo, err := s.undo(ctx)
	return decide(s, p.token, p.d.Participant, undo).Undo, err
}
