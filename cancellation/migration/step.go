package migration

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// Step advances the VirtualMachineInstanceMigration of that name, which may be
// gone, and any earlier one of the same name that has not settled. Call it when
// the migration or its token changes, and again after Progress.RequeueAfter.
//
// It is done when the token has its outcome or, without the role Owner, when this
// process's roles have nothing left to do.
func (c *Controller) Step(ctx context.Context, key types.NamespacedName) (belay.Progress, error) {
	return engine.Step(ctx, c.client, func(ctx context.Context) (belay.Progress, error) {
		subjects, current, err := c.named(ctx, key)
		if err != nil {
			return belay.Progress{RequeueAfter: latest}, err
		}
		return c.stepAll(ctx, subjects, current, "")
	})
}

// StepVMI is Step for a handler of VirtualMachineInstances. It advances the
// migration in the VMI's state, even one that was deleted before it had a token.
func (c *Controller) StepVMI(ctx context.Context, key types.NamespacedName) (belay.Progress, error) {
	vmi, err := kubevirt.VMIs.Get(engine.Peek(ctx, c.client), c.client, key.Namespace, key.Name)
	if vmi == nil || vmi.Status.MigrationState == nil {
		return engine.Result(belay.Progress{Done: true}, err)
	}
	uid := vmi.Status.MigrationState.MigrationUID
	if uid == "" || c.isFinished(key.Namespace, uid) {
		return belay.Progress{Done: true}, nil
	}
	return engine.Step(ctx, c.client, func(ctx context.Context) (belay.Progress, error) {
		name, err := c.nameOf(ctx, vmi, uid)
		if err != nil {
			return belay.Progress{RequeueAfter: latest}, err
		}
		current, err := kubevirt.Migrations.Get(ctx, c.client, key.Namespace, name)
		if err != nil {
			return belay.Progress{RequeueAfter: latest}, err
		}
		return c.stepAll(ctx, []cancellation.Subject{subject(key.Namespace, name, uid)}, current, key.Name)
	})
}

// Abort cancels the migration of that name, opening its token if need be, and
// takes one step. It does not wait: the token's outcome says how it ended.
//
// Past the point of no return the error is a *cancellation.CommittedError, which
// says why. If there is no such migration, or it has finished and left nothing
// behind, the error wraps cancellation.ErrNothingToAbort. Aborting twice is no
// error. Where the name has been reused, the latest migration is meant: its token is
// the last that cancellation.Manager.Find returns.
func (c *Controller) Abort(ctx context.Context, key types.NamespacedName, reason string) (belay.Progress, error) {
	subjects, current, err := c.named(ctx, key)
	if err != nil {
		return belay.Progress{RequeueAfter: latest}, err
	}
	if len(subjects) == 0 {
		return owner.NothingToAbort("there is no %s", subject(key.Namespace, key.Name, "").Ref())
	}
	p := c.newPass(subjects[len(subjects)-1], current)
	p.abort = owner.Cancel(cancellation.CauseRequested, reason)
	return p.owner().Aborted(p.run(ctx))
}

func (c *Controller) stepAll(ctx context.Context, subjects []cancellation.Subject, current *kubevirt.Migration, vmi string) (belay.Progress, error) {
	var tally engine.Tally
	for _, s := range subjects {
		if !c.isFinished(s.Namespace, s.UID) {
			p := c.newPass(s, current)
			p.vmiName = vmi
			tally.Add(p.run(ctx))
		}
	}
	return tally.Result()
}

// named returns the migrations that have had the name, the latest last: those with
// a token, and the one that exists or else any whose pods remain. It also returns the
// one that exists.
func (c *Controller) named(ctx context.Context, key types.NamespacedName) ([]cancellation.Subject, *kubevirt.Migration, error) {
	named := subject(key.Namespace, key.Name, "")
	tokens, err := c.tokens.Find(ctx, named.Ref())
	if err != nil {
		return nil, nil, err
	}
	migration, err := kubevirt.Migrations.Get(ctx, c.client, key.Namespace, key.Name)
	var existing []types.UID
	switch {
	case migration != nil && (c.plays(Owner) || !migration.Final()):
		existing = append(existing, migration.UID)
	case migration == nil && err == nil && c.plays(Owner) && !slices.ContainsFunc(tokens, func(t cancellation.Token) bool { return !t.Settled() }):
		var pods []*corev1.Pod
		pods, err = kube.Pods.List(ctx, c.client, key.Namespace, kube.Annotated(kubevirt.LabelMigrationUID, kubevirt.AnnotationMigrationName, key.Name))
		for _, pod := range pods {
			uid := types.UID(name(string(kubevirt.MigrationOf(pod))))
			if !slices.ContainsFunc(tokens, func(t cancellation.Token) bool { return t.Subject.UID == uid }) {
				existing = append(existing, uid)
			}
		}
		if len(existing) > 0 {
			// The pods may be those of a migration that was made just now.
			migration, err = kubevirt.Migrations.Get(ctx, c.client, key.Namespace, key.Name)
		}
	}
	return owner.Subjects(named, "", tokens, existing...), migration, err
}

// nameOf finds the name of the VMI's migration. One that has left no trace of its
// name goes by its UID.
func (c *Controller) nameOf(ctx context.Context, vmi *kubevirt.VMI, uid types.UID) (string, error) {
	token, err := c.tokens.Get(ctx, uid)
	if !errors.Is(err, cancellation.ErrNotFound) && !kube.IsInvalid(err) {
		return token.Subject.Name, err
	}
	migrations, err := kubevirt.MigrationsOf(ctx, c.client, vmi.Namespace, vmi.Name)
	if err != nil {
		return "", err
	}
	for _, migration := range migrations {
		if migration.UID == uid {
			return migration.Name, nil
		}
	}
	launchers, err := kubevirt.Launchers(ctx, c.client, vmi.Namespace, vmi.UID)
	for _, pod := range launchers {
		if found := name(pod.Annotations[kubevirt.AnnotationMigrationName]); kubevirt.MigrationOf(pod) == uid && found != "" {
			return found, nil
		}
	}
	return string(uid), err
}

// isFinished is false whenever a token might say otherwise.
func (c *Controller) isFinished(namespace string, uid types.UID) bool {
	finishedIn, _ := c.finished.Get(uid)
	return finishedIn == namespace && c.tokens.Check(uid) == cancellation.Absent
}

func subject(namespace, name string, uid types.UID) cancellation.Subject {
	return cancellation.Subject{APIVersion: kubevirt.GroupVersion.String(), Kind: kubevirt.Migrations.Kind, Namespace: namespace, Name: name, UID: uid}
}
