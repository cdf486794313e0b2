package main

import (
	"slices"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func TestList(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: -1})
	ctx, tokens, o := cell.Context(), newTokens(cell), newOperator(t, cell, "tokens", "explain")
	o.run(exitOK, "list").prints("No tokens found")
	o.run(exitOK, "list", "-o", "json").prints(`"items": \[\]`)

	const hostile = "a\x1b[2J\r\nb\tc\x7f\u009b\u202e, é😀"
	for _, spec := range []cancellation.Spec{
		{Subject: cancellation.Subject{Kind: kindMigration.name, Namespace: cell.Namespace, Name: "late", UID: "1"}, Window: 3 * time.Hour, Timeout: time.Hour},
		{Subject: cancellation.Subject{Kind: kindMigration.name, Namespace: cell.Namespace, Name: "stuck", UID: "2"}},
		{Subject: cancellation.Subject{Kind: "Job", Namespace: "elsewhere", Name: "job", UID: "3"}},
	} {
		_, err := tokens.Open(ctx, spec)
		cell.Must(err)
	}
	_, err := tokens.Cancel(ctx, "2", cancellation.CauseRequested, hostile)
	cell.Must(err)
	_, err = tokens.Update(ctx, "2", cancellation.Change{Report: &cancellation.Report{
		Participant: cancellation.Participant{Name: "p"}, Blockers: []belay.Blocker{{Reason: "Odd\x1b", Message: hostile, Remedy: hostile}},
	}})
	cell.Must(err)
	broken := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "harvester-cancellation-" + "4", Labels: map[string]string{"cancellation.harvesterhci.io/token": "true"}}}
	_, err = cell.Kube.CoordinationV1().Leases(cell.TokenNamespace).Create(ctx, broken, metav1.CreateOptions{})
	cell.Must(err)

	listing := o.run(exitOK, "list").prints(`vmim/late +Active +- +\w+ +(5\d|60)m +- +-$`, `vmim/stuck +Cancelled +Requested .* Odd\\x1b$`, "^warning: .*"+broken.Name)
	if strings.Contains(listing.String(), "job") {
		t.Error("--namespace was ignored")
	}
	o.run(exitOK, "ls", "-A").prints("^elsewhere +job/job ")
	o.run(exitBlocked, "explain", "vmim/stuck").prints(`\(gone\)`, `Remedy: a\\x1b\[2J\\r\\nb\\tc\\x7f\\u009b\\u202e, é😀$`)
	for _, format := range []string{"json", "YAML"} {
		var list struct{ Items []tokenView }
		cell.Must(yaml.UnmarshalStrict([]byte(o.run(exitOK, "list", "-o", format).out.String()), &list))
		if !slices.IsSortedFunc(list.Items, func(a, b tokenView) int { return a.Opened.Compare(b.Opened) }) {
			t.Errorf("-o %s does not give the oldest first: %+v", format, list.Items)
		}
		// A new reading of the cluster's clock can date the second token before the first.
		slices.SortFunc(list.Items, func(a, b tokenView) int { return strings.Compare(a.Subject.Name, b.Subject.Name) })
		if len(list.Items) != 2 || list.Items[1].Reason != hostile || !list.Items[0].Expires.Equal(list.Items[0].Deadline) {
			t.Errorf("-o %s gives %+v", format, list.Items)
		}
	}
}

func TestDeadline(t *testing.T) {
	site := newSite(t)
	o := newOperator(t, site.Cell, "migration-owner")
	o.run(exitOK, "deadline").prints("^migration +13m20s +Fallback", "^node-down +5m0s +Fallback", "^Window: 5m0s")
	o.run(exitOK, "deadline", "vm/vm1").prints("^migration +5m0s +KubeVirtDefault .*150 s × 2 GB", "^Window: 5m0s")
	o.run(exitNotFound, "deadline", "vm/typo")

	site.Migrate("move", site.Nodes[1], kubevirt.Transfer)
	view := decoded[windowView](o.run(exitOK, "deadline", "vmim/move", "--node-down-timeout", "40s", "-o", "json"))
	if view.WindowSeconds != 40 || view.NodeDown.Source != "Caller" || view.Migration.Source != "VirtualMachineInstance" {
		t.Errorf("the window is %+v", view)
	}
	newOperator(t, site.Cell, "explain").run(exitFailed, "deadline", "vm/vm1").prints("^Window: ", "^error: .*vm-force-reset-policy.* is forbidden")
	o.wroteNothing()
}
