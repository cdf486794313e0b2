package main

import (
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
)

func waitCommand(s *session) *cobra.Command {
	progress, operation := follower{printer: &s.printer}, ""
	command := &cobra.Command{
		Use:   "wait KIND/NAME",
		Short: "Wait for the outcome of an operation",
		Long: `Wait for the outcome of the operations on an object of any kind. It writes nothing.

The exit code is 0 if they ran to their end, 4 if one was aborted or superseded,
and 6 if one was lost.`,
		Example: "  kubectl belay wait configmap/export",
		Args:    cobra.MaximumNArgs(2),
		RunE: s.connected(func(ctx context.Context, args []string) error {
			t, operation, err := parseOperation(args, s.namespace, operation)
			if err = errors.Join(err, progress.check()); err != nil {
				return err
			}
			tokens, err := s.tokensOf(ctx, t, operation)
			if err != nil {
				return err
			}
			return s.awaitOutcomes(ctx, &progress, unsettled(tokens))
		}),
	}
	command.Flags().DurationVar(&progress.timeout, "timeout", 5*time.Minute, "How long to wait; 0 is for ever")
	command.Flags().StringVar(&operation, "operation", "", "Only the operation of this `name`")
	return command
}

func (s *session) awaitOutcomes(ctx context.Context, progress *follower, tokens []cancellation.Token) error {
	var gone error
	unfinished := progress.follow(ctx, func(ctx context.Context) (belay.Progress, error) {
		total := belay.Progress{Done: true}
		gone = nil
		for i := range tokens {
			if tokens[i].Settled() {
				continue // It may have been collected since.
			}
			token, err := s.tokens.Get(ctx, tokens[i].Subject.UID)
			if errors.Is(err, cancellation.ErrNotFound) {
				gone = errors.Join(gone, outcomeUnseen(tokens[i]))
				continue
			}
			if err != nil {
				return total, err
			}
			tokens[i], total.Done, total.Blockers = token, total.Done && token.Settled(), append(total.Blockers, waitsFor(token)...)
		}
		return total, nil
	})
	view, code := abortView{progressView: progress.view()}, exitOK
	for _, token := range tokens {
		view.Tokens = append(view.Tokens, viewOf(token))
		code = max(code, map[cancellation.Outcome]exitCode{cancellation.Aborted: exitRefused, "Superseded": exitRefused, cancellation.Lost: exitLost}[token.Outcome])
	}
	return errors.Join(unfinished, gone, s.result(view, func() {
		for _, token := range view.Tokens {
			s.say("%s: %s", nameOf(token.Subject), token.status())
		}
		s.sayBlockers(view.Blockers)
	}), exitQuietly(code))
}

// outcomeUnseen is for a token that has gone, as a deleted one does the moment it settles.
func outcomeUnseen(token cancellation.Token) error {
	return fail(exitBlocked, "the token of %s was deleted before its outcome was read: look for its Event TokenSettled", token.Subject.Ref())
}
