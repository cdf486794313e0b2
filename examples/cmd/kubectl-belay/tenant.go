package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	harvesterviews "github.com/belay-k8s/belay/internal/upstream/harvester"
	kubevirtviews "github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// forTenants lets someone abort who has no right to tokens. They annotate their own
// object, a controller does the work, and its Events tell them the outcome.
func forTenants(s *session, abort *cobra.Command) *cobra.Command {
	withTokens := abort.RunE
	abort.RunE = func(command *cobra.Command, args []string) error {
		err := withTokens(command, args)
		// An abort first reads the cluster's clock, by creating a Lease that has no name.
		if !apierrors.IsForbidden(err) || kube.ObjectOf(err) != kube.Leases.Ref(s.tokenNamespace, "") {
			return err
		}
		t, other := parseTarget(args, s.namespace, kindVM, kindVMI, kindMigration, kindBackup, kindRestore)
		if other != nil || command.Flags().Changed("operation") {
			return err
		}
		return newTenant(s, command.Flags()).abort(command.Context(), t)
	}
	return abort
}

type tenant struct {
	*session
	client               *kube.Client
	progress             follower
	reason               string
	wait, hold, deleteVM bool
	outcomes             []tenantOutcome
}

// tenantOutcome is the part of a tokenView that Events give.
type tenantOutcome struct {
	Subject cancellation.Subject `json:"subject"`
	Outcome cancellation.Outcome `json:"outcome,omitempty"`
}

func newTenant(s *session, flags *pflag.FlagSet) *tenant {
	t := &tenant{session: s, client: &kube.Client{Host: s.host}, progress: follower{printer: &s.printer}}
	t.progress.dryRun, _ = flags.GetBool("dry-run")
	t.progress.timeout, _ = flags.GetDuration("timeout")
	t.reason, _ = flags.GetString("reason")
	t.wait, _ = flags.GetBool("wait")
	t.hold, _ = flags.GetBool("hold")
	t.deleteVM, _ = flags.GetBool("delete-vm")
	return t
}

func (a *tenant) abort(ctx context.Context, t target) error {
	switch {
	case a.hold:
		return fail(exitRefused, "--hold takes rights to tokens and nodes, which you lack")
	case t.kind == kindRestore && !a.deleteVM:
		return fail(exitRefused, "aborting a restore deletes the VM that it made: add --delete-vm")
	}
	t, operations, err := a.unfinished(ctx, t)
	if err != nil {
		return err
	}
	if len(operations) == 0 {
		return fmt.Errorf("%w: %s has nothing unfinished", cancellation.ErrNothingToAbort, t.ref())
	}
	reason := cmp.Or(a.reason, "asked for by "+a.user(ctx))
	for _, operation := range operations {
		if err := a.annotate(ctx, t.kind, operation, reason); err != nil {
			return err
		}
	}
	if a.wait && !a.progress.dryRun {
		err = a.progress.follow(ctx, a.readEvents)
	}
	code := exitOK
	view := struct {
		Tokens []tenantOutcome `json:"tokens"`
		progressView
	}{a.outcomes, a.progress.view()}
	printed := a.result(view, func() {
		for _, o := range a.outcomes {
			if !a.progress.dryRun {
				a.say("%s: %s", shortRef(o.Subject.Ref()), ending(tokenView{Outcome: o.Outcome, State: "Asked to abort"}))
			}
		}
		a.sayBlockers(view.Blockers)
	})
	for _, o := range a.outcomes {
		code = max(code, codeOfOutcome(o.Outcome))
	}
	return errors.Join(err, printed, exitQuietly(code))
}

// unfinished returns the operations to abort, and the target with their kind.
func (a *tenant) unfinished(ctx context.Context, t target) (target, []metav1.Object, error) {
	var found []metav1.Object
	if t.kind == kindVM || t.kind == kindVMI {
		migrations, err := kubevirtviews.MigrationsOf(ctx, a.client, t.Namespace, t.Name)
		for _, m := range migrations {
			if !m.Final() {
				found, t.kind = append(found, m), kindMigration
			}
		}
		return t, found, err
	}
	object, err := a.get(ctx, t)
	if err != nil {
		return t, nil, err
	}
	var finished bool
	switch t.kind {
	case kindMigration:
		m, _ := kubevirtviews.Migrations.Decode(object)
		finished = m != nil && m.Final()
	case kindBackup:
		b, _ := harvesterviews.Backups.Decode(object)
		finished = b != nil && (b.WasReady() || b.Imported())
	case kindRestore:
		r, _ := harvesterviews.Restores.Decode(object)
		finished = r != nil && r.Status.Complete
	}
	if !finished {
		found = append(found, object)
	}
	return t, found, nil
}

func (a *tenant) annotate(ctx context.Context, k kind, operation metav1.Object, reason string) error {
	subject := cancellation.Subject{APIVersion: k.groupVersion.String(), Kind: k.name, Namespace: operation.GetNamespace(), Name: operation.GetName(), UID: operation.GetUID()}
	if !a.progress.dryRun {
		// The UID keeps the request off a later object of that name.
		patch, err := json.Marshal(kube.Fields{"metadata": kube.Fields{"uid": subject.UID, "annotations": kube.Fields{cancellation.AnnotationAbort: reason}}})
		if err == nil {
			_, err = a.host.Client.Resource(k.resource()).Namespace(subject.Namespace).Patch(ctx, subject.Name, types.MergePatchType, patch, metav1.PatchOptions{FieldManager: programName})
		}
		if err != nil {
			return fmt.Errorf("you may not use the tokens in namespace %s, and annotating %s failed: %w", a.tokenNamespace, subject.Ref(), err)
		}
	}
	a.outcomes = append(a.outcomes, tenantOutcome{Subject: subject})
	a.progress.note(belay.Progress{Actions: []belay.Action{{Verb: "annotate", Object: subject.Ref(), Detail: "to have a belay controller abort it"}}})
	return nil
}

// readEvents is done once a controller has reported every outcome.
func (a *tenant) readEvents(ctx context.Context) (belay.Progress, error) {
	progress := belay.Progress{Done: true}
	for i, o := range a.outcomes {
		var events []*corev1.Event
		opts := metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("involvedObject.uid", string(o.Subject.UID)).String()}
		if _, err := kube.Pages(ctx, a.host.Client.Resource(kube.Events.GVR).Namespace(o.Subject.Namespace), opts, func(obj metav1.Object) {
			if event, err := kube.Events.Decode(obj); err == nil && strings.HasPrefix(event.Reason, "Token") {
				events = append(events, event)
			}
		}); err != nil {
			return progress, fmt.Errorf("read the Events of %s: %w", o.Subject.Ref(), err)
		}
		if at := slices.IndexFunc(events, func(e *corev1.Event) bool { return e.Reason == "TokenSettled" }); at >= 0 {
			a.outcomes[i].Outcome = cancellation.Outcome(strings.TrimSuffix(strings.TrimPrefix(events[at].Message, "Settled as "), "."))
			continue
		}
		blocker := belay.Blocker{
			Reason: cancellation.ReasonParticipantLate, Object: o.Subject.Ref(), Message: "No belay controller has reported its outcome.",
			Remedy: "Run `kubectl belay explain` on it. If it has no Event about a token, ask an administrator whether a belay controller runs.",
		}
		if len(events) > 0 {
			// An Event's name ends in its time.
			blocker.Message += " The latest news is: " + slices.MaxFunc(events, func(a, b *corev1.Event) int { return strings.Compare(a.Name, b.Name) }).Message
		}
		progress.Done, progress.Blockers = false, append(progress.Blockers, blocker)
	}
	return progress, nil
}
