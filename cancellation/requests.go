package cancellation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/leases"
)

// Open creates the subject's token, or returns the one that exists, whatever the
// spec says, as Resolve would. The child of a cancelled parent opens cancelled.
func (m *Manager) Open(ctx context.Context, spec Spec) (Token, error) {
	if err := spec.complete(); err != nil {
		return Token{}, err
	}
	return m.write(ctx, spec.Subject.UID, edit{open: &spec, subject: spec.Subject})
}

// Resolve reads the token and records any pending request as its verdict: a
// backdate, the Lease's deletion, the hard deadline, a cancelled parent, or a lapse
// where there is no health test. Every other write does the same first.
func (m *Manager) Resolve(ctx context.Context, uid types.UID) (Token, error) {
	subject, _ := ctx.Value(leases.SubjectKey{}).(Subject)
	return m.write(ctx, uid, edit{subject: subject})
}

// Cancel cancels the token. If it is cancelled already, the first cause stands. If
// it is committed, the error is a *CommittedError, beside the token.
//
// A lapse can lose to a renewal, so it is recorded with Lapse instead.
func (m *Manager) Cancel(ctx context.Context, uid types.UID, kind CauseKind, reason string) (Token, error) {
	if !kind.recordable() {
		return Token{}, fmt.Errorf("cancel %s: %q is not a way to cancel a token", m.leaseRef(uid), kind)
	}
	if kind == CauseLapsed {
		return Token{}, fmt.Errorf("cancel %s: a lapse is recorded with Lapse", m.leaseRef(uid))
	}
	token, err := m.write(ctx, uid, edit{final: true, skipParent: true, apply: func(r *record) error {
		r.cancelIfActive(Cause{Kind: kind, Reason: reason})
		return nil
	}})
	if err == nil && token.State == Committed {
		err = &CommittedError{Subject: token.Subject, Commit: token.Commit}
	}
	return token, err
}

// Lapse cancels the token if its window has run out. It is for an owner whose
// health test has failed. It loses to a renewal or a commit without an error, so
// look at the state that it returns.
func (m *Manager) Lapse(ctx context.Context, uid types.UID, reason string) (Token, error) {
	return m.write(ctx, uid, edit{final: true, apply: func(r *record) error {
		if !r.now.Before(r.token.expires()) {
			r.cancelIfActive(Cause{Kind: CauseLapsed, Reason: cmp.Or(reason, r.token.lapseCause().Reason)})
		}
		return nil
	}})
}

// Commit takes the token past its point of no return. If it is cancelled, or a
// request to cancel was pending, the error is its Cause, beside the token.
func (m *Manager) Commit(ctx context.Context, uid types.UID, reason string) (Token, error) {
	return refuseCancelled(m.write(ctx, uid, edit{final: true, apply: func(r *record) error {
		if r.token.State == Active {
			r.commit(reason, r.by)
		}
		return nil
	}}))
}

// Renew starts the window again. A health-tested token can be renewed however long
// ago its window ran out; a committed one needs no renewal. If the token is
// cancelled, the error is its Cause, beside the token.
func (m *Manager) Renew(ctx context.Context, uid types.UID) (Token, error) {
	return refuseCancelled(m.Update(ctx, uid, Change{Renew: true}))
}

func refuseCancelled(token Token, err error) (Token, error) {
	if err == nil && token.State == Cancelled {
		err = token.Cause
	}
	return token, err
}

// Update makes the change in one write, or in none if it changes nothing. A
// cancelled token is no error: look at the state that it returns.
//
// It also shows that the token is not abandoned, which takes a write once an hour.
func (m *Manager) Update(ctx context.Context, uid types.UID, change Change) (Token, error) {
	if err := change.validate(); err != nil {
		return Token{}, fmt.Errorf("update %s: %w", m.leaseRef(uid), err)
	}
	stops := slices.ContainsFunc(change.reports(), func(r Report) bool { return r.Stopped })
	return m.write(ctx, uid, edit{adopt: change.Parent, final: change.Parent != "" || stops, apply: func(r *record) error {
		err := r.apply(change)
		if !r.token.Settled() && r.now.Sub(lastAttended(r.token)) > min(time.Hour, m.opts.AbandonAfter/4) {
			r.set(keyAttended, formatTime(r.now))
		}
		return err
	}})
}

// Settle records the verified outcome with an optional note, clears the blockers
// and drops the finalizer. The first outcome stands. A token that is still Active
// is cancelled as CauseFailed by Aborted or Lost, and committed by any other.
func (m *Manager) Settle(ctx context.Context, uid types.UID, outcome Outcome, note string) (Token, error) {
	if err := outcome.validate(); err != nil {
		return Token{}, fmt.Errorf("settle %s: %w", m.leaseRef(uid), err)
	}
	token, err := m.write(ctx, uid, edit{final: true, apply: func(r *record) error {
		r.settle(outcome, note)
		return nil
	}})
	if err == nil && !token.Deleted.IsZero() {
		err = m.free(ctx, token)
	}
	return token, err
}

// free drops the finalizer from the token's Lease, once it has a verdict.
func (m *Manager) free(ctx context.Context, seen Token) error {
	_, err := m.write(ctx, seen.Subject.UID, edit{skipParent: true, apply: func(r *record) error {
		if r.token.leaseUID == seen.leaseUID {
			r.dropFinalizer()
		}
		return nil
	}})
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	return err
}
