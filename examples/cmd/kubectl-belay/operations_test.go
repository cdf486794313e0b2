package main

import (
	"context"
	"testing"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed"
)

func TestAnOperationOfAnyKind(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: -1})
	ctx, tokens, o := cell.Context(), newTokens(cell), newOperator(t, cell, "tokens")
	export := cancellation.Subject{APIVersion: "v1", Kind: "ConfigMap", Namespace: cell.Namespace, Name: "export", UID: "1"}
	uploader := cancellation.Participant{Name: "uploader", Stage: 1}
	open := func(subject cancellation.Subject) {
		_, err := tokens.Open(ctx, cancellation.Spec{Subject: subject, Participants: []cancellation.Participant{uploader}})
		cell.Must(err)
	}
	settle := func(ctx context.Context, subject cancellation.Subject, outcome cancellation.Outcome) {
		_, err := tokens.Settle(ctx, subject.UID, outcome, "")
		cell.Must(err)
	}
	index := export.Operation("index", 2)
	namesake := cancellation.Subject{APIVersion: "example.com/v1", Kind: "ConfigMap", Namespace: cell.Namespace, Name: "export", UID: "2"}
	open(export)
	open(index)
	open(namesake)

	o.run(exitOK, "list").prints(`configmap/export \(index-2\) +Active`)
	o.run(exitOK, "list", "-o", "json").prints(`"name": "uploader",\s+"stage": 1`)
	o.run(exitOK, "explain", "configmap/export").prints("Active")
	o.run(exitNotFound, "abort", "secret/export").prints("has no such token")
	o.run(exitOK, "abort", "cm/export", "--dry-run").prints("would cancel")
	o.wroteNothing()

	abort := o.start("abort", "cm/export", "--operation", "index")
	abort.awaitOutput(cell, `"uploader" of stage 1 has not`)
	o.run(exitBlocked, "explain", "configmaps/export").prints("ParticipantLate")
	settle(ctx, index, cancellation.Aborted)
	abort.exits(exitOK).prints(`^configmap/export \(index-2\): Aborted`)
	o.run(exitRefused, "wait", "cm/export", "--operation", "index-2")

	o.run(exitBlocked, "wait", "cm/export", "--timeout", "1s")
	_, err := tokens.Commit(ctx, export.UID, "it is published")
	cell.Must(err)
	o.run(exitRefused, "abort", "configmap/export").prints("it is published")
	settle(ctx, export, cancellation.Completed)
	o.run(exitOK, "wait", "cm/export").prints("outcome Completed")
	if token, err := tokens.Get(ctx, namesake.UID); token.State != cancellation.Active {
		t.Errorf("another group's token is %s: %v", token.State, err)
	}
}
