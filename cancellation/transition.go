package cancellation

import (
	"context"
	"fmt"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/telemetry"
)

// transition follows one write through its attempts, and then tells the log, the
// Events and OpenTelemetry what it changed. Only the winner of a race tells.
type transition struct {
	manager *Manager
	started time.Time
	// proposed is the last attempt's record, and before the token that it edited.
	proposed *record
	before   Token
	opened   bool
	// cancelling is the span of a cancel. It starts before the write, which
	// carries it to the other processes.
	cancelling  trace.Span
	traceparent string
}

func (t *transition) propose(ctx context.Context, before Token, r *record, opened bool) {
	t.proposed, t.before, t.opened = r, before, opened
	if r.token.State != Cancelled || !before.Cause.At.IsZero() {
		return
	}
	if t.cancelling == nil {
		ctx, t.cancelling = t.manager.span(ctx, "belay.cancel", r.token)
		t.traceparent = telemetry.Inject(ctx)
	}
	r.set(keyTraceparent, t.traceparent)
}

// unwritten notes an attempt that found nothing to write. The one before it lost
// its race, unless the token bears its time: then only the reply was lost.
func (t *transition) unwritten(found Token) {
	if t.proposed != nil && !t.wrote(found.decided()) && !t.wrote(found.SettledAt) && !t.wrote(found.Opened) {
		t.proposed = nil
	}
}

func (t *transition) wrote(at time.Time) bool { return at.Equal(t.proposed.now) }

func (t *transition) finish(ctx context.Context, after Token, err error) {
	if t.cancelling != nil {
		t.cancelling.SetAttributes(telemetry.State.String(string(after.State)), telemetry.Cause.String(string(after.Cause.Kind)))
		telemetry.End(t.cancelling, err)
	}
	if err != nil || t.proposed == nil {
		return
	}
	m, before := t.manager, t.before
	if t.opened {
		m.announce(ctx, after, corev1.EventTypeNormal, "TokenOpened", fmt.Sprintf("Opened %s with a window of %s.", after.Lease, after.Window))
	}
	if t.proposed.relabelled {
		m.announce(ctx, after, corev1.EventTypeWarning, "TokenInvalid", fmt.Sprintf("%s had lost the label %s, which is back.", after.Lease, labelToken))
	}
	if before.decided().IsZero() && after.State != Active {
		m.telemetry.Decided(ctx, string(after.State), string(after.Cause.Kind))
		if after.State == Cancelled {
			m.announce(ctx, after, corev1.EventTypeWarning, "TokenCancelled", fmt.Sprintf("Cancelled (%s): %q.", after.Cause.Kind, after.Cause.Reason))
		} else {
			m.announce(ctx, after, corev1.EventTypeNormal, "TokenCommitted", fmt.Sprintf("Past the point of no return: %q.", after.Commit.Reason))
		}
	}
	for _, report := range after.Participants {
		if report.Stopped && !before.stopped(report.Name) {
			m.mark(ctx, "belay.stopped", after, telemetry.Participant.String(report.Name))
		}
	}
	for _, blocker := range after.Blockers {
		if !slices.ContainsFunc(before.Blockers, func(b belay.Blocker) bool { return b.Reason == blocker.Reason && b.Object == blocker.Object }) {
			m.telemetry.Blocked(ctx, blocker.Reason)
			m.announce(ctx, after, corev1.EventTypeWarning, "TokenBlocked", fmt.Sprintf("%s Remedy: %s", blocker, blocker.Remedy))
		}
	}
	if after.Settled() && !before.Settled() {
		m.telemetry.Settled(ctx, string(after.Outcome), after.SettledAt.Sub(after.decided()))
		m.mark(ctx, "belay.settle", after, telemetry.Outcome.String(string(after.Outcome)))
		m.announce(ctx, after, corev1.EventTypeNormal, "TokenSettled", fmt.Sprintf("Settled as %s.", after.Outcome))
	}
}

// span starts a span in the trace of the token's cancel, if it has one, with a
// link to the caller's own.
func (m *Manager) span(ctx context.Context, name string, token Token, with ...attribute.KeyValue) (context.Context, trace.Span) {
	with = append(with, telemetry.Subject.String(token.Subject.Ref().String()), telemetry.Host.String(m.client.Name))
	opts := []trace.SpanStartOption{trace.WithAttributes(with...)}
	if link := trace.LinkFromContext(ctx); token.traceparent != "" && link.SpanContext.IsValid() {
		opts = append(opts, trace.WithLinks(link))
	}
	return m.telemetry.Start(token.Trace(ctx), name, opts...)
}

// mark records a moment as a span.
func (m *Manager) mark(ctx context.Context, name string, token Token, with ...attribute.KeyValue) {
	_, span := m.span(ctx, name, token, with...)
	span.End()
}

// announce logs a transition, and records it as an Event on the subject.
func (m *Manager) announce(ctx context.Context, token Token, eventType, reason, message string) {
	s := token.Subject
	m.client.Logger(ctx).Info(reason, "subject", s.Ref().String(), "uid", s.UID, "message", message)
	if m.client.Events != nil {
		uid, _ := leases.SplitUID(s.UID)
		subject := &corev1.ObjectReference{APIVersion: s.APIVersion, Kind: s.Kind, Namespace: s.Namespace, Name: s.Name, UID: uid}
		m.client.Events.Event(subject, eventType, reason, clip(message, maxReasonBytes))
	}
}

// heard records that a cancel has reached this process.
func (m *Manager) heard(ctx context.Context, token Token) {
	if now, ok := m.store.Estimate(); ok && !token.Cause.At.IsZero() {
		m.telemetry.Propagated(ctx, string(token.Cause.Kind), now.Sub(token.Cause.At))
	}
	m.mark(ctx, "belay.observe", token, telemetry.Cause.String(string(token.Cause.Kind)))
}
