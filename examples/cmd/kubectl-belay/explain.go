package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/volume/explain"
)

func explainCommand(s *session) *cobra.Command {
	return &cobra.Command{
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
			t, err := parseAnyTarget(args, s.namespace)
			if err != nil {
				return err
			}
			tree, err := s.explain(ctx, t)
			if err != nil {
				return err
			}
			if err := s.result(tree, func() { fmt.Fprint(s.Out, tree) }); err != nil || len(tree.AllBlockers()) == 0 {
				return err
			}
			return exitQuietly(exitBlocked)
		}),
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
	s.warn(unread)
	tokens = slices.DeleteFunc(tokens, func(token cancellation.Token) bool { return !t.concerns(token) })
	if err != nil {
		if len(tokens) == 0 {
			return nil, err
		}
		tree = &explain.Tree{Object: t.ref(), Status: "gone"}
	}
	for _, token := range tokens {
		status := viewOf(token).status()
		if token.Subject.Ref() != t.ref() {
			status = "token of " + shortRef(token.Subject.Ref()) + ", " + status
		}
		tree.Children = append(tree.Children, &explain.Tree{Object: token.Lease, Status: status, Blockers: notIn(tree.AllBlockers(), token.Blockers)})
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
	explainer, err := explain.New(s.host, explain.Options{Evidence: s.evidence})
	if err != nil {
		return nil, err
	}
	switch t.kind {
	case kindVM, kindVMI:
		return explainer.VM(ctx, t.NamespacedName)
	case kindMigration:
		return explainer.Migration(ctx, t.NamespacedName)
	case kindClaim:
		return explainer.Claim(ctx, t.NamespacedName)
	case kindNode:
		return explainer.Node(ctx, t.Name)
	case kindDrain:
		return s.observeDrain(ctx, t)
	}
	return s.observeBackup(ctx, t)
}

func (s *session) observeDrain(ctx context.Context, t target) (*explain.Tree, error) {
	if _, err := s.get(ctx, t.as(kindNode)); err != nil {
		return nil, err
	}
	w, err := s.newWorkflows(workflowOptions{dryRun: true})
	if err != nil {
		return nil, err
	}
	report, err := w.drains.Explain(ctx, t.Name)
	if err != nil {
		return nil, err
	}
	tree := &explain.Tree{Object: t.ref(), Status: fmt.Sprintf("VMs asked to leave: %d", len(report.Evacuations))}
	for _, e := range report.Evacuations {
		branch := &explain.Tree{Object: e.VMI, Status: strings.TrimPrefix(e.String(), e.VMI.String()+": ")}
		for _, blocker := range report.Blockers {
			if blocker.Object == e.VMI || blocker.Object == e.Migration {
				branch.Blockers = append(branch.Blockers, blocker)
			}
		}
		tree.Children = append(tree.Children, branch)
	}
	tree.Blockers = notIn(tree.AllBlockers(), slices.Concat(report.Blockers, report.Warnings))
	return tree, nil
}

// observeBackup rehearses a step for the blockers, and an abort for whether one is
// still possible. It serves restores too.
func (s *session) observeBackup(ctx context.Context, t target) (*explain.Tree, error) {
	_, missing := s.get(ctx, t)
	if missing != nil && codeOf(missing) != exitNotFound {
		return nil, missing
	}
	w, err := s.newWorkflows(workflowOptions{dryRun: true, deleteVM: true})
	if err != nil {
		return nil, err
	}
	progress, err := w.step(ctx, t)
	if err != nil {
		return nil, err
	}
	tree := &explain.Tree{Object: t.ref(), Status: "gone", Blockers: progress.Blockers}
	if missing != nil {
		if len(tree.Blockers) == 0 {
			return nil, missing
		}
		return tree, nil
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
		return nil, err
	}
	return tree, nil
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
