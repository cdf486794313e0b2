package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/examples/internal/operations"
)

// aborter is one run of the command abort.
type aborter struct {
	*session
	progress             follower
	reason, operation    string
	wait, hold, deleteVM bool

	// rehearsal only ever makes dry runs.
	workflows, rehearsal workflows
	// aborted are the operations that were cancelled, as last read.
	aborted []cancellation.Token
	// evacuated is set if they include evacuations.
	evacuated evacuation.Report
	// onlyWatch is set if the work is another process's, or the user's rights have fallen short.
	onlyWatch bool
	// refused is why some of several operations were not cancelled.
	refused error
	// gone names those whose tokens went before an outcome was read.
	gone error
}

func abortCommand(s *session) *cobra.Command {
	a := &aborter{session: s, progress: follower{printer: &s.printer}}
	command := &cobra.Command{
		Use:   "abort KIND/NAME",
		Short: "Abort a migration, a drain, a maintenance, a backup or any other operation",
		Long: `Abort an operation, and wait for the verified outcome.

KIND is vmim, vmbackup or vmrestore; vm or vmi for that VM's migration; drain for every
evacuation of that node; or node for its maintenance mode, or else its drain. It can also
be an operation, with the name of its node, VM, claim or image:

  ` + strings.Join(operations.Names(), ", ") + `

While it waits it does the work itself, so no belay controller need run. One that
does run is no hindrance, and does whatever your own rights do not allow.

For any other KIND it cancels the object's tokens, and their owners do the work.`,
		Example: "  kubectl belay abort vm/db-0 --reason \"wrong target\"\n  kubectl belay abort drain/node-2 --hold\n  kubectl belay abort expansion/data --dry-run",
		Args:    cobra.MaximumNArgs(2),
		RunE:    s.connected(a.run),
	}
	flags := command.Flags()
	a.progress.bind(flags)
	flags.StringVar(&a.reason, "reason", "", "Why, for the token (default: who asked)")
	flags.StringVar(&a.operation, "operation", "", "Cancel only the token of the operation of this `name`")
	flags.BoolVar(&a.wait, "wait", true, "Carry on to the outcome. With --wait=false, leave that to a controller")
	flags.BoolVar(&a.hold, "hold", false, "Also clear the marks of evictions, so that KubeVirt starts no replacement (from KubeVirt 1.7, or Harvester 1.8)")
	flags.BoolVar(&a.deleteVM, "delete-vm", false, "Agree that aborting a restore deletes the VM that it made")
	return command
}

func (a *aborter) run(ctx context.Context, args []string) error {
	t, operation, err := parseOperation(args, a.namespace, a.operation)
	if a.operation = operation; err != nil {
		return err
	}
	if err := a.prepare(ctx, t); err != nil {
		return err
	}
	if err := a.cancel(ctx, t); err != nil {
		return err
	}
	if a.wait && !a.progress.dryRun {
		if err = a.progress.follow(ctx, a.step); err == nil {
			a.settleDrain(ctx)
		}
	}
	return errors.Join(err, a.gone, a.report(), a.refused)
}

func (a *aborter) prepare(ctx context.Context, t target) (err error) {
	switch {
	case a.deleteVM && t.kind != kindRestore:
		return fail(exitUsage, "--delete-vm is only for a vmrestore")
	case a.hold && (t.kind == kindBackup || t.kind == kindRestore || a.byToken(t)):
		return fail(exitUsage, "--hold is only for a migration or a drain")
	}
	if err := a.progress.check(); err != nil {
		return err
	}
	// Reading the cluster's clock fails for the same causes as opening a token.
	if _, err := a.tokens.Now(ctx); err != nil {
		return fmt.Errorf("cannot keep tokens in namespace %s (see --token-namespace): %w", a.tokenNamespace, err)
	}
	if a.reason == "" {
		a.reason = "asked for by " + a.user(ctx)
	}
	if a.rehearsal, err = a.newWorkflows(workflowOptions{dryRun: true, deleteVM: true}); err != nil {
		return err
	}
	a.workflows, err = a.newWorkflows(workflowOptions{dryRun: a.progress.dryRun, deleteVM: a.deleteVM})
	return err
}

// byToken reports whether the operation is not known by the target's kind alone.
func (a *aborter) byToken(t target) bool {
	return a.operation != "" || t.kind.unknown() || t.kind == kindClaim
}

func (a *aborter) cancel(ctx context.Context, t target) error {
	row, described := operations.Named(a.operation)
	switch described = described && row.Kind == t.kind.name; {
	case t.kind == kindNode && (described || a.operation == ""):
		return a.cancelNode(ctx, t)
	case described:
		return a.cancelDescribed(ctx, t, row.Name)
	case a.byToken(t):
		return a.cancelTokens(ctx, t)
	}
	switch t.kind {
	case kindDrain:
		return a.cancelDrain(ctx, t.Name)
	case kindVM, kindVMI:
		return a.cancelVM(ctx, t)
	case kindMigration:
		return a.cancelMigration(ctx, t)
	case kindRestore:
		// A cancel cannot be taken back, so the refusals come before it.
		if _, err := a.rehearsal.abort(ctx, t, a.reason); err != nil {
			return err
		}
		if !a.deleteVM {
			return fail(exitRefused, "aborting a restore deletes the VM that it made: add --delete-vm")
		}
	}
	return a.cancelOne(ctx, t)
}

func (a *aborter) cancelOne(ctx context.Context, t target) error {
	progress, err := a.workflows.abort(ctx, t, a.reason)
	if err != nil && (a.progress.dryRun || codeOf(err) != exitFailed) {
		return err
	}
	a.progress.note(progress)
	if a.progress.dryRun {
		return nil
	}
	// The step that follows the cancel can fail although the cancel is recorded.
	token, unread := a.latestToken(ctx, t.ref())
	if token.State != cancellation.Cancelled || err != nil && token.Settled() {
		return cmp.Or(err, unread, fmt.Errorf("the token of %s has vanished: try again", t.ref()))
	}
	a.warn(err)
	a.aborted = append(a.aborted, token)
	return nil
}

// step advances each cancelled operation. Only a token's outcome, or its removal, ends the wait.
func (a *aborter) step(ctx context.Context) (belay.Progress, error) {
	total := belay.Progress{Done: true, RequeueAfter: shortPause}
	var errs []error
	a.gone = nil
	for i, token := range a.aborted {
		if token.Settled() {
			continue
		}
		var progress belay.Progress
		var err error
		if !a.onlyWatch {
			progress, err = a.stepToken(ctx, token)
			errs = append(errs, a.leaveIfForbidden(progress, err))
		}
		total.Actions = append(total.Actions, progress.Actions...)
		if token, err = a.tokens.Get(ctx, token.Subject.UID); err == nil {
			a.aborted[i] = token
		} else if errors.Is(err, cancellation.ErrNotFound) && (a.onlyWatch || progress.Done) {
			a.gone = errors.Join(a.gone, outcomeUnseen(a.aborted[i]))
			continue
		}
		errs = append(errs, err)
		total.Done = total.Done && token.Settled()
		total.Blockers = slices.Concat(total.Blockers, progress.Blockers, token.Blockers)
		if a.onlyWatch {
			total.Blockers = append(total.Blockers, waitsFor(token)...)
		}
		total.RequeueAfter = max(total.RequeueAfter, progress.RequeueAfter)
	}
	if total.Done {
		total.Blockers = nil
	}
	return total, errors.Join(errs...)
}

// leaveIfForbidden stops the stepping, which would only go on overwriting the
// reports of a controller that has the rights.
func (a *aborter) leaveIfForbidden(progress belay.Progress, err error) error {
	forbidden := func(b belay.Blocker) bool { return b.Reason == belay.ReasonForbidden }
	if apierrors.IsForbidden(err) || slices.ContainsFunc(progress.Blockers, forbidden) {
		a.onlyWatch = true
		a.warn(errors.New("your rights do not cover the rest of the work, so it is left to a belay controller"))
	}
	return err
}

type abortView struct {
	Tokens      []tokenView             `json:"tokens,omitempty"`
	Evacuations []evacuation.Evacuation `json:"evacuations,omitempty"`
	progressView
}

// report prints the result, and returns the code of the worst part of it.
func (a *aborter) report() error {
	view := abortView{Evacuations: a.evacuated.Evacuations, progressView: a.progress.view()}
	view.Blockers = notIn(nil, slices.Concat(view.Blockers, a.undoing()))
	code := exitOK
	returns := slices.ContainsFunc(view.Evacuations, func(e evacuation.Evacuation) bool { return e.Returns })
	if (returns || slices.ContainsFunc(view.Blockers, badToken)) && !view.DryRun {
		code = exitBlocked
	}
	for _, token := range a.aborted {
		view.Tokens = append(view.Tokens, viewOf(token))
		code = max(code, codeOfOutcome(token.Outcome))
	}
	err := a.result(view, func() {
		for _, token := range view.Tokens {
			a.say("%s: %s", nameOf(token.Subject), ending(token))
		}
		a.sayBlockers(view.Blockers)
	})
	return errors.Join(err, exitQuietly(code))
}

func codeOfOutcome(outcome cancellation.Outcome) exitCode {
	switch outcome {
	case "", cancellation.Aborted:
		return exitOK
	case cancellation.Lost:
		return exitLost
	}
	return exitRefused
}

func ending(token tokenView) string {
	text := string(token.Outcome)
	switch {
	case text == "":
		return string(token.State) + ", with no outcome yet"
	case codeOfOutcome(token.Outcome) == exitRefused && token.Outcome != "Superseded":
		text += ", since the abort came too late"
	}
	if token.Note != "" {
		text += " (" + token.Note + ")"
	}
	return text
}
