package cancellation

import (
	"context"
	"errors"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/kube"
)

// edit is one compare-and-swap on a token.
type edit struct {
	// open, if set, creates the token when there is none.
	open *Spec
	// subject, if the caller knows it, is warned even of a Lease that does not name it.
	subject Subject
	// apply runs after any pending request has been recorded.
	apply func(*record) error
	// adopt is a parent that apply attaches.
	adopt types.UID
	// skipParent spares reading the parent where it cannot change the verdict.
	skipParent bool
	// final marks what cannot be taken back, which no cached read may lead to.
	final bool
	// depth counts the descendants on whose behalf this token is read.
	depth int
}

// write is the only way in which a token changes.
func (m *Manager) write(ctx context.Context, uid types.UID, e edit) (Token, error) {
	name, err := m.leaseName(uid)
	if err != nil {
		return Token{}, err
	}
	if e.final {
		if err := kube.NeedLive(ctx); err != nil {
			return Token{}, err
		}
	}
	ctx, remembered := m.fromMemory(ctx)
	known, guess := m.cache.guess(uid)
	change := transition{manager: m, started: m.client.Clock.Now()}
	asked := change.started
	switch {
	case remembered && known == nil && e.open == nil:
		return Token{}, m.notFound(uid)
	case remembered:
		asked = time.Time{} // The server may not be asked at all.
	case e.apply == nil && e.open == nil:
		guess = nil // Most likely there is nothing to write, which takes a read to show.
	}
	stored, err := m.store.Edit(ctx, name, guess, func(attempt context.Context, current *coordinationv1.Lease) (*coordinationv1.Lease, error) {
		if current == nil && e.open == nil {
			return nil, nil
		}
		r, err := m.begin(attempt, name, current, e.open)
		if err != nil {
			return nil, err
		}
		before := r.token
		if err := m.revise(attempt, r, e, current == nil); err != nil || !r.dirty {
			change.unwritten(before)
			return nil, err
		}
		change.propose(ctx, before, r, current == nil)
		if apivalidation.ValidateAnnotationsSize(r.lease.Annotations) != nil {
			return nil, r.full("those that are not belay's", "its annotations would be over Kubernetes' limit of 256 KiB")
		}
		if current != nil {
			// One empty entry turns the server's field tracking off. It swells a token and
			// slows every write, to tell what the token records itself.
			r.lease.ManagedFields = make([]metav1.ManagedFieldsEntry, 1)
		}
		return r.lease, nil
	})
	var token Token
	switch {
	case err != nil:
	case stored == nil:
		m.cache.missing(uid, known)
		err = m.notFound(uid)
	default:
		token, err = decode(stored, m.opts.NamePrefix)
		m.cache.learn(uid, stored, token, err, asked)
	}
	m.cache.resetTimers(uid)
	change.finish(ctx, token, err)
	m.warn(ctx, e.subject, err)
	return token, err
}

// fromMemory reports whether the caller is a step that only waits, and can be answered
// without a request. Otherwise it returns a context for live reads.
func (m *Manager) fromMemory(ctx context.Context) (context.Context, bool) {
	if !kube.IsCached(ctx) {
		return ctx, false
	}
	m.cache.mu.RLock()
	defer m.cache.mu.RUnlock()
	if !m.cache.synced {
		return kube.Live(ctx), false
	}
	return ctx, true
}

// begin returns the record to edit: the current one, or else a new one.
func (m *Manager) begin(ctx context.Context, name string, current *coordinationv1.Lease, spec *Spec) (*record, error) {
	now, err := m.store.Now(ctx)
	if current != nil && namespaceTerminating(err) {
		// The clock cannot be read there. A time that has surely passed fires
		// nothing early, and lets the finalizer go.
		now, err = latest(current.CreationTimestamp.UTC(), deletedAt(current)), nil
	}
	if err != nil {
		return nil, err
	}
	r := &record{lease: current, now: now, by: clip(m.client.Name, 253)}
	if current == nil {
		r.lease, r.dirty = newLease(*spec, now), true
		r.lease.Namespace, r.lease.Name = m.opts.Namespace, name
	}
	r.token, err = decode(r.lease, m.opts.NamePrefix)
	return r, err
}

func namespaceTerminating(err error) bool {
	return apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause)
}

func (m *Manager) revise(ctx context.Context, r *record, e edit, isNew bool) error {
	if isNew {
		if err := r.apply(e.open.change()); err != nil {
			return err
		}
		for _, participant := range e.open.Participants {
			register := func(p Participant) error { return r.register(p, false) }
			if e.open.owned {
				register = r.expect
			}
			if err := register(participant); err != nil {
				return err
			}
		}
	}
	r.relabel()
	r.resolve()
	parent, attaching := r.token.Parent, isNew
	if parent == "" {
		parent, attaching = e.adopt, true
	}
	if parent != "" && r.token.State == Active && !e.skipParent {
		if attaching {
			if err := m.checkAncestry(ctx, r.token, parent); err != nil {
				return err
			}
			if err := r.setParent(parent); err != nil {
				return err
			}
		}
		if err := m.inherit(ctx, r, e.depth); err != nil {
			return err
		}
	}
	if e.apply == nil {
		return nil
	}
	return e.apply(r)
}

// inherit cancels the record if its parent is cancelled. A parent that is missing
// or malformed holds up no child, and a cycle made by hand ends at the limit.
func (m *Manager) inherit(ctx context.Context, r *record, depth int) error {
	if _, err := m.leaseName(r.token.Parent); err != nil || depth >= maxAncestors {
		return nil
	}
	parent, err := m.write(ctx, r.token.Parent, edit{depth: depth + 1})
	if err != nil && !unusable(err) {
		return err
	}
	if parent.State == Cancelled {
		r.cancelIfActive(Cause{Kind: CauseParent, Reason: fmt.Sprintf("%s: %s", parent.Subject.Ref(), parent.Cause.Reason)})
		r.token.traceparent = parent.traceparent
	}
	return nil
}

// checkAncestry refuses a parent that would make a cycle, or too long a line.
func (m *Manager) checkAncestry(ctx context.Context, child Token, parent types.UID) error {
	for ancestors := 1; parent != ""; ancestors++ {
		if parent == child.Subject.UID {
			return fmt.Errorf("%s would be its own ancestor", child.Lease)
		}
		if ancestors > maxAncestors {
			return fmt.Errorf("%s would have more than %d ancestors", child.Lease, maxAncestors)
		}
		token, err := m.Get(ctx, parent)
		if err != nil && !unusable(err) {
			return fmt.Errorf("read an ancestor of %s: %w", child.Lease, err)
		}
		parent = token.Parent
	}
	return nil
}

// unusable reports whether the server answered, but with no token to work on.
func unusable(err error) bool {
	var malformed *invalidError
	return errors.Is(err, ErrNotFound) || errors.As(err, &malformed)
}
