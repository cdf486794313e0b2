package cancellation

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/belay-k8s/belay/internal/retry"
)

// The owner is a participant too, of the last stage.
const (
	ownerName  = "owner"
	ownerStage = math.MaxInt32
)

// phase is how far a participant's work has come. Only a token that Own opened has them.
type phase string

const (
	// expected: it has not begun. After a cancel it never will, so nobody waits for it.
	expected phase = "expected"
	working  phase = "working"
	done     phase = "done"
)

func with[V any](old map[string]V, key string, value V) map[string]V {
	changed := map[string]V{}
	maps.Copy(changed, old)
	changed[key] = value
	return changed
}

func (t Token) owned() bool { return t.phases[ownerName] != "" }

// in returns the participants that have not stopped, and are in one of the phases.
func (t Token) in(phases ...phase) []Report {
	return slices.DeleteFunc(slices.Clone(t.Participants), func(r Report) bool { return r.Stopped || !slices.Contains(phases, t.phases[r.Name]) })
}

// Own is the owner's whole part in an operation that processes carry out themselves. It
// opens the token, keeps it alive, and cancels it if the subject is deleted or gets
// AnnotationAbort. It calls work, while each of spec.Participants runs [Manager.Do].
//
// When all have finished, the outcome is Completed. After a cancel, or a failure of
// anyone's work, each undoes its work in its stage, the owner last, and the outcome is
// Aborted. Own then returns the settled token, and the error of its own work if that failed.
//
// After any other error, call it again, in any process: finished work is not repeated. A
// call that is still running is then told to stop, and so is an earlier Do of the same name.
// An owner that is away aborts nothing; set spec.Timeout to bound the operation. For a
// settled token, Own calls neither function. To try again, use [Subject.Operation].
//
// It needs get and watch on the subject. If that has no APIVersion it is not read, and the
// outcome is forgotten after Options.Retention.
func (m *Manager) Own(ctx context.Context, spec Spec, work, undo func(context.Context) error) (Token, error) {
	uid, owner := spec.Subject.UID, Participant{Name: ownerName, Stage: ownerStage}
	if slices.ContainsFunc(spec.Participants, func(p Participant) bool { return p.Name == ownerName || p.Stage >= ownerStage }) {
		return Token{}, fmt.Errorf("own %s: the participant %q and the stages from %d are the owner's", spec.Subject.Ref(), ownerName, ownerStage)
	}
	spec.Participants, spec.HealthTested, spec.owned = append(slices.Clip(spec.Participants), owner), true, true
	ctx, err := enter(ctx, uid)
	if err == nil {
		err = spec.complete()
	}
	if err != nil {
		return Token{}, err
	}
	join, err := m.prepareJoin(ctx, uid, owner)
	if err != nil {
		return Token{}, err
	}

	var attending wait.Group
	defer attending.Wait()
	background, leave := context.WithCancel(ctx)
	defer leave()
	subject := m.watchSubject(background, spec)
	wanted, err := subject.read(ctx)
	if err != nil {
		return Token{}, err
	}
	call := rand.String(callLength)
	token, err := m.persist(ctx, uid, edit{open: &spec, subject: spec.Subject, apply: func(r *record) error {
		if !r.token.owned() {
			return fmt.Errorf("%s has another owner: give this operation a name, with Subject.Operation", r.token.Lease)
		}
		if subject != nil {
			r.set(keyResource, subject.resource.GVR.Resource)
		}
		// A later release of the owner may list more.
		for _, participant := range spec.Participants {
			if err := r.expect(participant); err != nil {
				return err
			}
		}
		err := errors.Join(wanted.apply(r), join(r))
		r.takeOver(ownerName, call)
		return err
	}})
	if err != nil || token.Settled() {
		return token, err
	}
	p := participation{Context: m.joined(ctx, token, owner, call), work: work, undo: undo}
	defer p.Leave()
	attending.Start(func() { p.keepAlive(background) })
	attending.Start(func() { subject.follow(background) })

	err = p.participateOwned(ctx, func(ctx context.Context) error { return p.complete(ctx, subject) })
	if token = p.Token(); token.State == Cancelled && token.phases[ownerName] == expected {
		err = participation{Context: p.Context}.undoInTurn(ctx)
	}
	if token = p.Token(); token.State == Cancelled && token.stopped(ownerName) {
		err = errors.Join(err, p.record(ctx, p.onThisToken(func(r *record) error {
			r.settle(Aborted, "")
			return nil
		})))
	}
	if token = p.Token(); err == nil && !token.Settled() {
		err = fmt.Errorf("%s vanished, or was edited, before its outcome was recorded", token.Lease)
	}
	return token, err
}

// participateOwned does the work, has conclude wait for the verdict, and undoes the work on a cancel.
func (p participation) participateOwned(ctx context.Context, conclude func(context.Context) error) error {
	name := p.participant.Name
	if p.Token().stopped(name) {
		return nil
	}
	var failed, err error
	if p.Token().phases[name] != done && p.Err() == nil {
		switch failed = p.doWork(ctx); {
		case p.Err() != nil:
			failed = nil // It was told to stop, so neither success nor failure counts.
		case failed != nil:
			err = p.record(ctx, p.onThisToken(func(r *record) error {
				r.cancelIfActive(Cause{Kind: CauseFailed, Reason: fmt.Sprintf("the work of participant %q failed", name)})
				return nil
			}))
		default:
			err = p.record(ctx, p.onThisToken(func(r *record) error {
				r.finish(p.participant)
				return nil
			}))
		}
	}
	switch token := p.Token(); {
	case p.replaced(token):
		return errReplaced
	case err != nil, token.State == Cancelled, token.Settled():
	case token.phases[name] == done:
		err = conclude(ctx)
	case failed != nil:
		return p.fail(ctx, "failed in its work, past the point of no return", failed)
	default:
		return p.fail(ctx, interrupted, context.Cause(p.Context))
	}
	if token := p.Token(); err == nil && token.State == Cancelled && token.phases[name] != expected {
		err = p.undoInTurn(ctx)
	}
	return errors.Join(failed, err)
}

// stoppedUnfinished names a participant that was reported as stopped with its work unfinished.
func (t Token) stoppedUnfinished() string {
	for _, r := range t.Participants {
		if r.Stopped && (t.phases[r.Name] == expected || t.phases[r.Name] == working) {
			return r.Name
		}
	}
	return ""
}

func neverJoined(t Token) []Report { return t.in(expected) }

func (p participation) awaitVerdict(ctx context.Context) error {
	return p.awaitOthers(ctx, "finish", func(t Token) []Report {
		if t.State != Active {
			return nil
		}
		// It is the owner that commits.
		return slices.DeleteFunc(t.in(expected, working, done), func(r Report) bool { return r.Name != ownerName && t.phases[r.Name] == done })
	}, neverJoined)
}

// complete settles the token once all have finished, unless it is cancelled first.
func (p participation) complete(ctx context.Context, subject *subjectWatch) error {
	unfinished := func(t Token) []Report {
		if t.State == Cancelled || t.State == Active && t.stoppedUnfinished() != "" {
			return nil
		}
		return t.in(expected, working)
	}
	for {
		if err := p.awaitOthers(ctx, "finish", unfinished, neverJoined); err != nil {
			return err
		}
		if token := p.Token(); token.State == Cancelled || token.Settled() {
			return nil
		}
		// The watch may lag, and nothing can be undone after this.
		wanted, err := subject.read(ctx)
		if err != nil {
			return err
		}
		err = p.record(ctx, p.onThisToken(func(r *record) error {
			if err := wanted.apply(r); err != nil || r.token.State == Cancelled || len(unfinished(r.token)) > 0 {
				return err
			}
			outcome, note := Completed, ""
			if name := r.token.stoppedUnfinished(); name != "" {
				outcome, note = Lost, fmt.Sprintf("participant %q stopped before it had finished", name)
				if r.cancelIfActive(Cause{Kind: CauseFailed, Reason: note}); r.token.State == Cancelled {
					return nil
				}
			}
			for _, finished := range r.token.in(done) {
				r.store(finished.Participant, true, done)
			}
			r.settle(outcome, note)
			return nil
		}))
		if err != nil {
			return err
		}
	}
}

// keepAlive renews the token while it is active, which shows that its owner runs.
func (p participation) keepAlive(ctx context.Context) {
	m, token := p.manager, p.Token()
	for retry.Sleep(ctx, m.client.Clock, token.Window/2) && p.Token().State == Active {
		err := m.urgent.persist(ctx, m.client, func() error {
			_, err := m.write(ctx, token.Subject.UID, p.onThisToken(func(r *record) error { return r.apply(Change{Renew: true}) }))
			return err
		})
		if err != nil && ctx.Err() == nil {
			m.client.Logger(ctx).Error(err, "Cannot renew a token")
		}
	}
}
