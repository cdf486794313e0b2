package cancellation

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/telemetry"
)

// Do is a participant's whole part in an operation. It waits for the token, for at most
// five minutes, and calls work with the [Context]. If the token is cancelled, Do waits
// until the earlier stages have stopped and calls undo, which must cope with work that is
// half done or never began. Either may be nil. A panic in either is an error.
//
// If [Manager.Own] opened the token, the operation is all or nothing. Work that fails
// cancels it, and work that has finished waits for the verdict and is undone on a cancel.
// On any other token, Do returns when the work has finished, and undoes nothing later.
//
// It returns nil once the work is finished or undone. After an error, call it again: that
// includes the end of ctx, and any other end that is no verdict. Meanwhile the token has
// a blocker, and later stages wait.
func (m *Manager) Do(ctx context.Context, uid types.UID, participant Participant, work, undo func(context.Context) error) error {
	ctx, err := enter(ctx, uid)
	if err != nil {
		return err
	}
	joined, err := m.joinWhenOpen(ctx, uid, participant)
	if err != nil {
		return err
	}
	defer joined.Leave()
	p := participation{Context: joined, work: work, undo: undo}
	if joined.Token().owned() {
		return p.participateOwned(ctx, p.awaitVerdict)
	}
	return p.participate(ctx)
}

const callLength = 12

// inside marks the contexts that Do and Own hand to work and undo.
type inside types.UID

// enter refuses a call that could only wait for the call that it is made from.
func enter(ctx context.Context, uid types.UID) (context.Context, error) {
	if ctx.Value(inside(uid)) != nil {
		return nil, errors.New("a call to Do or Own cannot be inside another for the same token, since each would wait for the other: run them side by side")
	}
	return context.WithValue(ctx, inside(uid), true), nil
}

func (m *Manager) joinWhenOpen(ctx context.Context, uid types.UID, participant Participant) (*Context, error) {
	join, err := m.prepareJoin(ctx, uid, participant)
	if err != nil {
		return nil, err
	}
	changed, call := make(chan struct{}, 1), rand.String(callLength)
	defer m.Subscribe(func(token Token) {
		if token.Subject.UID == uid {
			select {
			case changed <- struct{}{}:
			default:
			}
		}
	})()
	limit := m.client.Clock.NewTimer(defaultWindow)
	defer limit.Stop()
	for {
		if m.Check(uid) != Absent {
			token, err := m.persist(ctx, uid, edit{apply: func(r *record) error {
				if r.token.owned() && (r.token.phases[participant.Name] == "" || participant.Name == ownerName) {
					return fmt.Errorf("%s has no participant %q: list it in the owner's Spec.Participants", r.token.Subject.Ref(), participant.Name)
				}
				err := join(r)
				r.takeOver(participant.Name, call)
				return err
			}})
			if err == nil {
				return m.joined(ctx, token, participant, call), nil
			} else if !errors.Is(err, ErrNotFound) {
				return nil, err
			}
		}
		select {
		case <-changed:
		case <-limit.C():
			return nil, fmt.Errorf("waited %s for an owner to open %w", defaultWindow, m.notFound(uid))
		case <-ctx.Done():
			return nil, fmt.Errorf("wait for an owner to open %s: %w", m.leaseRef(uid), context.Cause(ctx))
		}
	}
}

// participation is one call to Do or Own. The contexts that its methods take are the caller's.
type participation struct {
	*Context
	work, undo func(context.Context) error
}

// participate is for a token whose owner knows nothing of this participant's work.
func (p participation) participate(ctx context.Context) (err error) {
	if p.Token().stopped(p.participant.Name) {
		return nil
	}
	if p.Err() == nil {
		err = p.doWork(ctx)
	}
	var cause Cause
	switch ended := context.Cause(p.Context); {
	case ended == nil:
	case p.Token().State == Cancelled:
		return p.undoInTurn(ctx)
	case ctx.Err() != nil, !errors.As(ended, &cause): // If ctx is another token's Context, so is its Cause.
		return p.fail(ctx, interrupted, ended)
	case cause.Kind == causeFinished:
		return nil
	case cause.Kind == CauseDeadline && p.Token().State == Committed:
		err = nil // The work can be neither undone nor taken up again.
	default:
		return p.fail(ctx, interrupted, ended)
	}
	if err != nil {
		return p.fail(ctx, "failed in its work", err)
	}
	return p.stop(ctx)
}

func (p participation) doWork(ctx context.Context) error {
	err := p.call(p.Context, p.work)
	if ctx.Err() != nil {
		<-p.Done() // The work may have heard of the shutdown first, which is no failure.
	}
	return err
}

const interrupted = "was interrupted"

func (p participation) undoInTurn(ctx context.Context) error {
	ctx, span := p.manager.span(ctx, "belay.cleanup", p.Token(), telemetry.Participant.String(p.participant.Name))
	defer span.End()
	late := func(t Token) []Report { return t.late(p.participant.Stage) }
	if err := p.awaitOthers(ctx, "stop", late, late); err != nil {
		return err
	}
	if p.replaced(p.Token()) {
		return errReplaced
	}
	if err := p.call(ctx, p.undo); err != nil {
		return p.fail(ctx, "failed to undo its work", err)
	}
	return p.stop(ctx)
}

// awaitOthers returns once nobody is awaited. It gives up when a window has passed and
// one of them is overdue, since that one may be waiting for this very call to return.
func (p participation) awaitOthers(ctx context.Context, to string, awaited, overdue func(Token) []Report) error {
	for {
		limit := p.manager.client.Clock.NewTimer(p.Token().Window)
		err := p.await(ctx, to, awaited, limit.C())
		if limit.Stop(); !errors.Is(err, errWindowPassed) {
			return err
		}
		if token := p.Token(); len(overdue(token)) > 0 {
			return p.block(ctx, err, token.lateBlockers(overdue(token), to)...)
		}
	}
}

func (p participation) call(ctx context.Context, f func(context.Context) error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("participant %q panicked: %v", p.participant.Name, value)
			p.manager.client.Logger(ctx).Error(err, "Recovered from a panic", "stack", string(debug.Stack()))
		}
	}()
	if f == nil {
		return nil
	}
	return f(ctx)
}

func (p participation) stop(ctx context.Context) error {
	if err := p.record(ctx, p.reporting(Report{Stopped: true})); !errors.Is(err, ErrNotFound) {
		return err
	}
	return nil
}

// fail leaves the error's text out of the blocker. Many can read a Lease, and it may hold a secret.
func (p participation) fail(ctx context.Context, what string, err error) error {
	return p.block(ctx, err, belay.Blocker{
		Reason: ReasonParticipantFailed, Object: p.Token().Lease,
		Message: fmt.Sprintf("Participant %q, in %q, %s.", p.participant.Name, p.manager.client.Name, what),
		Remedy:  "Read that controller's log, clear the cause, and have it run again.",
	})
}

// block shows why the call returns err. It tries once, since the cause may be the API server.
func (p participation) block(ctx context.Context, err error, blockers ...belay.Blocker) error {
	ctx, cancel := kube.Fresh(context.WithoutCancel(ctx))
	defer cancel()
	if _, unwritten := p.manager.write(ctx, p.Token().Subject.UID, p.reporting(Report{Blockers: blockers})); unwritten != nil && !errors.Is(unwritten, errReplaced) {
		p.manager.client.Logger(ctx).Error(unwritten, "Cannot record a participant's blocker")
	}
	return err
}

func leftByDo(b belay.Blocker) bool {
	return b.Reason == ReasonParticipantFailed || b.Reason == ReasonParticipantLate
}

// record makes a report that is true even if the process has just been told to exit.
func (p participation) record(ctx context.Context, e edit) error {
	uid := p.Token().Subject.UID
	token, err := p.manager.persist(ctx, uid, e)
	if err != nil && ctx.Err() != nil {
		ctx, cancel := kube.Fresh(context.WithoutCancel(ctx))
		defer cancel()
		token, err = p.manager.write(ctx, uid, e)
	}
	p.manager.cache.mu.Lock()
	defer p.manager.cache.unlock()
	if err == nil && p.entry.gone { // The cache has stopped following it.
		p.entry.token = token
	}
	return err
}
