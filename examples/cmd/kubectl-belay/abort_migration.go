package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/internal/kube"
)

// cancelMigration treats an evacuation as one, so as to say whether it comes back.
func (a *aborter) cancelMigration(ctx context.Context, t target) error {
	migration, err := a.get(ctx, t)
	if codeOf(err) == exitNotFound {
		// Its pods and attachments may have outlived it.
		return a.cancelOne(ctx, t)
	} else if err != nil {
		return err
	}
	vmi := vmiOf(migration)
	e, err := a.evacuationOf(ctx, vmi)
	switch {
	case err != nil:
		return err
	case e.Migration == t.ref():
		return a.cancelEvacuation(ctx, vmi)
	}
	return a.cancelOne(ctx, t)
}

func (a *aborter) cancelVM(ctx context.Context, vm target) error {
	e, err := a.evacuationOf(ctx, vm)
	if err != nil {
		return err
	}
	migrations, err := a.migrationsOf(ctx, vm)
	if err != nil {
		return err
	}
	if e.StartedBy != "" || len(e.Triggers) > 0 && (a.hold || len(migrations) == 0) {
		if err := a.cancelEvacuation(ctx, vm); err != nil {
			return err
		}
	} else if len(migrations) == 0 {
		return fmt.Errorf("%w: %s is not migrating", cancellation.ErrNothingToAbort, vm.ref())
	}
	for _, migration := range migrations {
		if migration != e.Migration {
			if err := a.cancelOne(ctx, targetOf(migration)); err != nil {
				return err
			}
		}
	}
	return nil
}

// migrationsOf returns the VM's unfinished migrations, and any that have gone but
// are not yet cleaned up.
func (a *aborter) migrationsOf(ctx context.Context, vm target) (migrations []belay.Ref, err error) {
	tokens, err := a.tokens.List(ctx)
	if err != nil && !kube.IsInvalid(err) {
		return nil, err
	}
	for _, token := range tokens {
		if token.Subject.Kind == kindMigration.name && token.State == cancellation.Cancelled && vm.concerns(token) {
			migrations = append(migrations, token.Subject.Ref())
		}
	}
	list, err := a.host.Client.Resource(kindMigration.resource()).Namespace(vm.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, fmt.Errorf("list the migrations of namespace %s: %w", vm.Namespace, err)
	}
	for _, migration := range list.Items {
		ref := belay.Ref{Kind: kindMigration.name, Namespace: vm.Namespace, Name: migration.GetName()}
		phase, _, _ := unstructured.NestedString(migration.Object, "status", "phase")
		if vmiOf(&migration).Name == vm.Name && phase != "Succeeded" && phase != "Failed" && !slices.Contains(migrations, ref) {
			migrations = append(migrations, ref)
		}
	}
	return migrations, nil
}

// evacuationOf returns the zero value if the VM is not being evacuated. Looking
// takes rights over the whole cluster, so only --hold insists on it.
func (a *aborter) evacuationOf(ctx context.Context, vm target) (evacuation.Evacuation, error) {
	report, err := a.rehearsal.drains.AbortVM(ctx, vm.NamespacedName, evacuation.AbortOptions{})
	switch {
	case len(report.Evacuations) > 0:
		return report.Evacuations[0], nil
	case err == nil || errors.Is(err, cancellation.ErrNothingToAbort):
	case a.hold:
		return evacuation.Evacuation{}, err
	default:
		a.warn(fmt.Errorf("cannot tell whether a drain will start the migration again: %w", err))
	}
	return evacuation.Evacuation{}, nil
}

func (a *aborter) cancelEvacuation(ctx context.Context, vm target) error {
	report, err := a.workflows.drains.AbortVM(ctx, vm.NamespacedName, evacuation.AbortOptions{Reason: a.reason, Hold: a.hold})
	if err != nil {
		return err
	}
	return a.adopt(ctx, report)
}

func (a *aborter) cancelDrain(ctx context.Context, node string) error {
	report, err := a.workflows.drains.Abort(ctx, node, evacuation.AbortOptions{Reason: a.reason, Hold: a.hold})
	if err != nil {
		return err
	}
	return a.adopt(ctx, report)
}

// adopt finds the tokens of the migrations that an evacuation's abort reached,
// whether just now or in an earlier run that did not finish.
func (a *aborter) adopt(ctx context.Context, report evacuation.Report) error {
	a.evacuated = report
	for _, e := range report.Evacuations {
		a.say("%s", e)
	}
	for _, warning := range report.Warnings {
		a.warn(fmt.Errorf("%s Remedy: %s", warning, warning.Remedy))
	}
	a.progress.note(belay.Progress{Actions: report.Actions})
	if a.progress.dryRun {
		return nil
	}
	tokens, err := a.tokens.List(ctx)
	if err != nil && !kube.IsInvalid(err) {
		return err
	}
	wholeDrain := report.Token.State == cancellation.Cancelled
	for _, token := range tokens {
		named := slices.ContainsFunc(report.Evacuations, func(e evacuation.Evacuation) bool { return e.Migration == token.Subject.Ref() })
		if named || wholeDrain && token.Parent == report.Token.Subject.UID && !token.Settled() {
			a.aborted = append(a.aborted, token)
		}
	}
	return nil
}

// settleDrain takes the drain's step only if that is its last. Any other could
// start migrations, which is not what someone who aborts has asked for.
func (a *aborter) settleDrain(ctx context.Context) {
	if a.evacuated.Token.State == "" || a.onlyWatch {
		return
	}
	report, err := a.workflows.drains.Explain(ctx, a.evacuated.Node)
	if err == nil && report.Done && !report.Token.Settled() {
		report.Progress, err = a.workflows.drains.Step(ctx, a.evacuated.Node)
		a.progress.note(report.Progress)
	}
	a.warn(err)
}

// undoing returns what keeps an evacuation's cancel from holding. The report's
// other blockers are those of its migrations, and date from before their abort.
func (a *aborter) undoing() []belay.Blocker {
	return slices.DeleteFunc(slices.Clone(a.evacuated.Blockers), func(b belay.Blocker) bool {
		holdFailed := b.Object.Kind == kindVMI.name && b.Reason == belay.ReasonForbidden
		return b.Reason != evacuation.ReasonWillReturn && b.Reason != evacuation.ReasonHoldUnavailable && !holdFailed && !badToken(b)
	})
}

// badToken reports whether the blocker is a Lease on which no cancel could be recorded.
func badToken(b belay.Blocker) bool {
	return b.Reason == belay.ReasonInvalidInput && b.Object.Kind == "Lease"
}
