package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/examples/internal/operations"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/retry"
	harvesterviews "github.com/belay-k8s/belay/internal/upstream/harvester"
)

// This file is for the operations of package operations.

// parseOperation is parseAnyTarget, and also reads "expansion/data" as the claim data with
// that operation. It returns the operation that was named, there or by the flag.
func parseOperation(args []string, namespace, flag string) (target, string, error) {
	word, name, _ := strings.Cut(strings.Join(args, "/"), "/")
	if row, found := operations.Named(strings.ToLower(word)); found {
		if flag != "" && flag != row.Name {
			return target{}, "", fail(exitUsage, "%s is an operation, and --operation names another", word)
		}
		args, flag = []string{row.Kind + "/" + name}, row.Name
	}
	t, err := parseAnyTarget(args, namespace)
	return t, flag, err
}

// cancelNode aborts the node's maintenance if it is entering one, and otherwise its drain.
func (a *aborter) cancelNode(ctx context.Context, t target) error {
	client := &kube.Client{Host: a.host}
	node, err := kube.Nodes.Get(ctx, client, "", t.Name)
	if err != nil {
		return err
	}
	if node != nil && node.Annotations[annotations.MaintenanceWithdrawn] == "" {
		// Not everyone may read upgrades, and the taint is enough to tell.
		upgrades, _ := harvesterviews.Upgrades.List(ctx, client, "", kube.Label(harvesterviews.LabelLatestUpgrade, "true"))
		upgrade := "an upgrade of Harvester"
		at := slices.IndexFunc(upgrades, func(u *harvesterviews.Upgrade) bool { return u.Drains(t.Name) })
		if at >= 0 {
			upgrade = harvesterviews.Upgrades.RefTo(upgrades[at]).String()
		}
		if at >= 0 || harvesterviews.Upgrading(node) {
			return fail(exitRefused, "%s is being drained by %s, which would go on, and may shut down a VM whose evacuation is aborted: let the VMs migrate, or stop them", t.ref(), upgrade)
		}
	}
	if node != nil && harvesterviews.EnteringMaintenance(node) && !a.progress.dryRun {
		if err := a.finishEarlier(ctx, t, node.Annotations[annotations.MaintenanceWithdrawn] != ""); err != nil {
			return err
		}
	}
	err = a.cancelDescribed(ctx, t, annotations.MaintenanceOperation)
	switch {
	case !errors.Is(err, cancellation.ErrNothingToAbort):
	case node != nil && harvesterviews.InMaintenance(node):
		return fail(exitRefused, "%w", err)
	case a.operation == "":
		return a.cancelDrain(ctx, t.Name)
	}
	return err
}

// finishEarlier ends an abort that withdrew an earlier request, whose token would
// otherwise be taken for this one's.
func (a *aborter) finishEarlier(ctx context.Context, t target, withdrawn bool) error {
	return a.progress.follow(ctx, func(ctx context.Context) (belay.Progress, error) {
		tokens, err := a.tokens.Find(ctx, t.ref())
		// A refusal does not pass, and the abort itself reports it.
		if err != nil && !retry.Refused(err) {
			return belay.Progress{}, err
		}
		if !slices.ContainsFunc(tokens, func(token cancellation.Token) bool {
			_, described := operations.Of(token.Subject)
			return described && token.State == cancellation.Cancelled && !token.Settled() && (withdrawn || token.Facts["withdrawn"] != "")
		}) {
			return belay.Progress{Done: true}, nil
		}
		progress, err := a.workflows.described[annotations.MaintenanceOperation].Step(ctx, t.NamespacedName)
		progress.Done = false
		return progress, err
	})
}

func (a *aborter) cancelDescribed(ctx context.Context, t target, name string) error {
	progress, err := a.workflows.described[name].Abort(ctx, t.NamespacedName, a.reason)
	if err != nil && (a.progress.dryRun || codeOf(err) != exitFailed) {
		return err
	}
	if a.progress.note(progress); a.progress.dryRun {
		return nil
	}
	// The step that follows the cancel can fail although the cancel is recorded.
	tokens, unread := a.tokens.Find(ctx, t.ref())
	for _, token := range slices.Backward(tokens) {
		if row, found := operations.Of(token.Subject); found && row.Name == name {
			if token.State != cancellation.Cancelled || err != nil && token.Settled() {
				break
			}
			if a.warn(err); !a.wait && !token.Settled() {
				a.warn(fmt.Errorf("only a controller with the role %s finishes this abort: if none runs, run the command again without --wait=false", name))
			}
			a.aborted = append(a.aborted, token)
			return nil
		}
	}
	return cmp.Or(err, unread, fmt.Errorf("the token of %s has vanished: try again", t.ref()))
}

// stepToken takes a step of the token's operation, after one of each migration below it.
func (a *aborter) stepToken(ctx context.Context, token cancellation.Token) (belay.Progress, error) {
	t := targetOf(token.Subject.Ref())
	row, described := operations.Of(token.Subject)
	if !described {
		return a.workflows.step(ctx, t)
	}
	tokens, err := a.tokens.List(ctx)
	if err != nil && !kube.IsInvalid(err) {
		return belay.Progress{}, err
	}
	var below belay.Progress
	var errs []error
	for _, child := range descendants(tokens, token.Subject.UID) {
		if child.Subject.Kind == kindMigration.name && !child.Settled() {
			progress, err := a.workflows.step(ctx, targetOf(child.Subject.Ref()))
			below.Actions, below.Blockers, errs = append(below.Actions, progress.Actions...), append(below.Blockers, progress.Blockers...), append(errs, err)
		}
	}
	progress, err := a.workflows.described[row.Name].Step(ctx, t.NamespacedName)
	progress.Actions, progress.Blockers = append(below.Actions, progress.Actions...), append(progress.Blockers, below.Blockers...)
	return progress, errors.Join(append(errs, err)...)
}
