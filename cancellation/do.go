package cancellation

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/telemetry"
)

// Do is a participant's whole part in an operation. It joins the token and calls work
// with the [Context]. If the token is cancelled before work has returned, Do waits
// until the earlier stages have stopped and calls undo, which must cope with work that
// was never begun. Work that has finished is not undone by a later cancel.
//
// Once the work is finished or undone, Do reports that the participant has stopped and
// returns nil. After an error, later stages still wait for the participant, so call Do
// again. That includes the end of ctx, and any other end that is no verdict.
func (m *Manager) Do(ctx context.Context, uid types.UID, participant Participant, work, undo func(context.Context) error) error {
	joined, err := m.Join(ctx, uid, participant)
	if err != nil {
		return err
	}
	defer joined.Leave()
	if joined.Token().Stopped(participant.Name) {
		return nil
	}
	if joined.Err() == nil {
		err = work(joined)
	}

	var cause Cause
	switch ended := context.Cause(joined); {
	case ended == nil:
	case joined.Token().State == Cancelled:
		err = joined.undoInTurn(ctx, undo)
	case ctx.Err() != nil, !errors.As(ended, &cause):
		return ended // If ctx is another token's Context, so is its Cause.
	case cause.Kind == CauseFinished:
		return nil
	case cause.Kind == CauseDeadline && joined.Token().State == Committed:
		err = nil // The work can be neither undone nor taken up again.
	default:
		return ended
	}
	if err != nil {
		return err
	}
	// The report is true even if the process has just been told to exit.
	reporting, cancel := kube.Fresh(context.WithoutCancel(ctx))
	defer cancel()
	if err := joined.ReportStopped(reporting); !errors.Is(err, ErrNotFound) {
		return err
	}
	return nil
}

func (c *Context) undoInTurn(ctx context.Context, undo func(context.Context) error) error {
	ctx, span := c.manager.span(ctx, "belay.cleanup", c.Token(), telemetry.Participant.String(c.participant.Name))
	defer span.End()
	if err := c.WaitForTurn(ctx); err != nil {
		return err
	}
	return undo(ctx)
}
