package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/belay-k8s/belay/cancellation/backup"
	"github.com/belay-k8s/belay/internal/policy"

	"github.com/spf13/cobra"

	authorizationv1 "k8s.io/api/authorization/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/volume/explain"
)

func explainCommand(s *session) *cobra.Command {
	command := &cobra.Command{
		Use:   "explain KIND/NAME",
		Short: "Show what is stuck, as a tree, with a remedy for each",
		Long: `Show what is stuck, as a tree, with a remedy for each.

KIND is vm, vmi, vmim, pvc, node, drain, vmbackup or vmrestore. A drain has its
node's name. For any other kind, it shows the object's tokens. It writes nothing,
and needs no belay controller.

It is a snapshot: what is merely under way shows too, so ask twice before acting.
The exit code is 5 if it shows a blocker.`,
		Example: "  kubectl belay explain vm/db-0\n  kubectl belay explain drain/node-2 -o yaml",
		Args:    cobra.MaximumNArgs(2),
		RunE: s.connected(func(ctx context.Context, args []string) error {
			t, _, err := parseOperation(args, s.namespace, "")
			if err != nil {
				return err
			}
			tree, err := s.explain(ctx, t)
			if err != nil {
				return err
			}
			view := explainView{Tree: tree, Policies: s.policiesInForce(ctx, t)}
			if err := s.result(view, func() {
				fmt.Fprint(s.Out, tree)
				s.sayHidden(tree.Hidden)
				s.sayPolicies(view.Policies)
			}); err != nil || len(tree.AllBlockers()) == 0 {
				return err
			}
			return exitQuietly(exitBlocked)
		}),
	}
	s.bindBundle(command.Flags())
	return command
}

type explainView struct {
	*explain.Tree
	// Policies is set for a VM or a migration, by someone who may ask.
	Policies *[]string `json:"policiesInForce,omitempty"`
}

func (s *session) policiesInForce(ctx context.Context, t target) *[]string {
	if s.bundle != nil || t.kind != kindVM && t.kind != kindVMI && t.kind != kindMigration {
		return nil
	}
	inForce := []string{}
	for _, p := range policy.Probe(ctx, s.host, s.tokenNamespace) {
		if p.State == policy.Unknown {
			return nil
		}
		if p.State == policy.InForce {
			inForce = append(inForce, p.Name)
		}
	}
	return &inForce
}

func (s *session) sayPolicies(inForce *[]string) {
	if inForce != nil {
		s.say("Admission policies in force: %s.", cmp.Or(strings.Join(*inForce, ", "), "none"))
	}
}

// explain adds the target's tokens to what the cluster shows. They may outlive it.
func (s *session) explain(ctx context.Context, t target) (*explain.Tree, error) {
	if t.kind.unknown() {
		return s.explainTokens(ctx, t)
	}
	tree, err := s.observe(ctx, t)
	if err != nil && codeOf(err) != exitNotFound {
		return nil, err
	}
	tokens, unread := s.tokens.List(ctx)
	if s.warn(unread); apierrors.IsForbidden(unread) && tree != nil {
		tree.Hidden = append(tree.Hidden, authorizationv1.ResourceAttributes{Resource: "leases.coordination.k8s.io", Namespace: s.tokenNamespace})
	}
	tokens = withFamily(tokens, t.concerns)
	if err != nil {
		if len(tokens) == 0 {
			return nil, err
		}
		tree = &explain.Tree{Object: t.ref(), Status: "gone"}
	}
	line := []*explain.Tree{tree}
	for _, token := range nest(tokens) {
		status := viewOf(token.Token).status()
		if name := nameOf(token.Subject); name != shortRef(t.ref()) {
			status = "token of " + name + ", " + status
		}
		blockers := notIn(tree.AllBlockers(), token.Blockers)
		if token.Subject.Kind != kindDrain.name && token.Subject.Kind != kindNode.name {
			redirect(blockers, tree)
		}
		parent, branch := line[token.depth], &explain.Tree{Object: token.Lease, Status: status, Blockers: blockers}
		parent.Children, line = append(parent.Children, branch), append(line[:token.depth+1], branch)
	}
	return tree, nil
}

// concerns reports whether a token is the target's own, or of work under way on it.
func (t target) concerns(token cancellation.Token) bool {
	subject := token.Subject.Ref()
	switch {
	case subject == t.ref():
		return true
	case token.Settled():
		return false
	case t.kind == kindVM || t.kind == kindVMI:
		return subject.Namespace == t.Namespace && token.Facts[factVM] == t.Name
	}
	return t.kind == kindNode && subject == t.as(kindDrain).ref()
}

func (s *session) observe(ctx context.Context, t target) (*explain.Tree, error) {
	explainer, err := s.explainer(ctx, 0)
	if err != nil {
		return nil, err
	}
	tree, err := explainer.Explain(ctx, t.ref())
	missing := apierrors.IsNotFound(err)
	if missing {
		err = fail(exitNotFound, "%v", err)
	}
	switch {
	case s.bundle != nil:
	case t.kind == kindDrain && err == nil:
		err = unlessForbidden(s.rehearseDrain(ctx, t, tree))
	case t.kind != kindBackup && t.kind != kindRestore:
	case err == nil:
		err = unlessForbidden(s.rehearseBackup(ctx, t, tree, true))
	case missing:
		// Its snapshots and uploads may have outlived it.
		gone := &explain.Tree{Object: t.ref(), Status: "gone"}
		if failure := unlessForbidden(s.rehearseBackup(ctx, t, gone, false)); failure != nil || len(gone.Blockers) > 0 {
			return gone, failure
		}
	}
	return tree, err
}

// unlessForbidden is for a rehearsal, which takes a controller's rights and only adds detail.
func unlessForbidden(err error) error {
	if apierrors.IsForbidden(err) {
		return nil
	}
	return err
}

// faults are the reasons that no wait ends.
var faults = []belay.Reason{
	belay.ReasonFencingRequired, explain.ReasonUnschedulable, explain.ReasonOverQuota, explain.ReasonTargetLacksDisk, explain.ReasonMigrationsFailing,
	explain.ReasonReportsError, explain.ReasonNoProgress, explain.ReasonContainerFailing, explain.ReasonComponentDown,
	explain.ReasonReplicaUnschedulable, explain.ReasonBackupTargetDown, explain.ReasonSnapshotStale,
}

// redirect points a workflow's advice to wait at a fault that it does not know of.
func redirect(blockers []belay.Blocker, found *explain.Tree) {
	known := found.AllBlockers()
	at := slices.IndexFunc(known, func(b belay.Blocker) bool { return slices.Contains(faults, b.Reason) })
	for i, b := range blockers {
		if at >= 0 && (strings.HasPrefix(b.Remedy, "Wait") || b.Reason == backup.ReasonFailing || b.Reason == backup.ReasonFinishing) {
			blockers[i].Remedy = fmt.Sprintf("Clear %s on %s first.", known[at].Reason, known[at].Object)
		}
	}
}

// rehearseDrain adds who asks each VM to leave, and whether an abort would hold.
func (s *session) rehearseDrain(ctx context.Context, t target, tree *explain.Tree) error {
	w, err := s.newWorkflows(workflowOptions{dryRun: true})
	if err != nil {
		return err
	}
	report, err := w.drains.Explain(ctx, t.Name)
	if err != nil {
		return err
	}
	blockers := permitted(report.Blockers)
	tree.Status += fmt.Sprintf(", VMs asked to leave: %d", len(report.Evacuations))
	for _, e := range report.Evacuations {
		at := slices.IndexFunc(tree.Children, func(child *explain.Tree) bool {
			return child.Object == e.VMI || child.Object == targetOf(e.VMI).as(kindVM).ref()
		})
		if at < 0 {
			at, tree.Children = len(tree.Children), append(tree.Children, &explain.Tree{Object: e.VMI})
		}
		branch := tree.Children[at]
		own := slices.DeleteFunc(notIn(branch.Blockers, blockers), func(b belay.Blocker) bool { return b.Object != e.VMI && b.Object != e.Migration })
		redirect(own, branch)
		branch.Status, branch.Blockers = strings.TrimPrefix(e.String(), e.VMI.String()+": "), append(branch.Blockers, own...)
	}
	tree.Blockers = append(tree.Blockers, notIn(tree.AllBlockers(), slices.Concat(blockers, report.Warnings))...)
	return nil
}

// permitted drops what only says that the caller lacks a controller's rights.
func permitted(blockers []belay.Blocker) []belay.Blocker {
	return slices.DeleteFunc(blockers, func(b belay.Blocker) bool { return b.Reason == belay.ReasonForbidden })
}

// rehearseBackup rehearses a step for the blockers, and an abort for whether one is
// still possible. It serves restores too.
func (s *session) rehearseBackup(ctx context.Context, t target, tree *explain.Tree, exists bool) error {
	w, err := s.newWorkflows(workflowOptions{dryRun: true, deleteVM: true})
	if err != nil {
		return err
	}
	progress, err := w.step(ctx, t)
	if err != nil {
		return err
	}
	refused := slices.ContainsFunc(progress.Blockers, func(b belay.Blocker) bool { return b.Reason == belay.ReasonForbidden })
	blockers := notIn(tree.AllBlockers(), permitted(progress.Blockers))
	redirect(blockers, tree)
	if tree.Blockers = append(tree.Blockers, blockers...); !exists || refused {
		return nil
	}
	var committed *cancellation.CommittedError
	switch _, err := w.abort(ctx, t, ""); {
	case err == nil:
		tree.Status = "unfinished, can be aborted"
	case errors.Is(err, cancellation.ErrNothingToAbort):
		tree.Status = "finished"
	case errors.As(err, &committed):
		tree.Status = "unfinished, cannot be aborted: " + committed.Commit.Reason
	default:
		return err
	}
	return nil
}

// notIn returns the blockers whose reason and object are not among the known ones.
func notIn(known, blockers []belay.Blocker) (others []belay.Blocker) {
	for _, blocker := range blockers {
		same := func(b belay.Blocker) bool { return b.Reason == blocker.Reason && b.Object == blocker.Object }
		if !slices.ContainsFunc(known, same) && !slices.ContainsFunc(others, same) {
			others = append(others, blocker)
		}
	}
	return others
}
