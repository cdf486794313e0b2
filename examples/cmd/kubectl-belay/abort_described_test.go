package main

import (
	"fmt"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/examples/internal/operations"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/testbed"
)

func TestAbortAMaintenance(t *testing.T) {
	testbed.Long(t)
	site := newSite(t)
	node, m := "node/"+site.Nodes[0], site.PrepareMaintenance(time.Hour)
	m.GoHalfWay()
	o := newOperator(t, site.Cell, append([]string{"maintenance"}, drainRoles...)...)
	o.run(exitOK, "abort", node, "--dry-run").prints("^would patch Node .* uncordon it", "^would patch VirtualMachine .*vm3: to start it", "^would call off Drain")
	o.wroteNothing()

	o.run(exitOK, "abort", node, "--wait=false").prints("Cancelled, with no outcome yet", "^warning: only a controller with the role maintenance")
	// The unfinished abort must not pass for that of the next request.
	site.Must(m.Enable(site.Context(), site.Nodes[0], false))
	o.run(exitOK, "abort", node).prints(`^node/\S+ \(maintenance-2\): Aborted`)
	site.CheckSettledOn(site.Nodes[0])
	if m.Stopped.RunsOn() == "" {
		t.Errorf("want it running: %s", m.Stopped)
	}
	o.run(exitOK, "list", "-A").prints(`\(maintenance-2\) .*Aborted.*\n\S+ +└─drain/.* ParentCancelled .*Aborted.*\n\S+ +└─vmim/.* ParentCancelled .*Aborted`)
	newOperator(t, site.Cell, explainRoles...).run(exitBlocked, "explain", node).prints(drawnTree)
	o.run(exitRefused, "wait", "maintenance/"+site.Nodes[0])
	o.run(exitNotFound, "abort", node)
}

func TestAbortRefusesAnUpgradeAndAFinishedMaintenance(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: 2})
	o := newOperator(t, cell, drainRoles...)
	for i, c := range []struct{ patch, says string }{
		{`{"spec":{"taints":[{"key":"kubevirt.io/drain","value":"draining","effect":"NoSchedule"}]}}`, "drained by an upgrade of Harvester"},
		{`{"metadata":{"annotations":{"harvesterhci.io/maintain-status":"completed"}}}`, "has reached maintenance mode"},
	} {
		_, err := cell.Kube.CoreV1().Nodes().Patch(cell.Context(), cell.Nodes[i], types.MergePatchType, []byte(c.patch), metav1.PatchOptions{})
		cell.Must(err)
		o.run(exitRefused, "abort", "node/"+cell.Nodes[i]).prints(c.says)
	}
	o.wroteNothing()
}

func TestEachOperationHasItsWord(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: -1})
	for _, row := range operations.All {
		o := newOperator(t, cell, append([]string{"tokens"}, row.Rights...)...)
		o.run(exitNotFound, "abort", row.Name+"/none").prints("there is no " + row.Kind + " ")
		o.run(exitUsage, "abort", row.Name+"/none", "--operation", "other")
		o.wroteNothing()
	}
}

func TestListAndExplainDrawTheTree(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: -1})
	tokens, o, node := newTokens(cell), newOperator(t, cell, explainRoles...), "a"
	maintenance := cancellation.Subject{Kind: "Node", Name: node, UID: "n"}.Operation("maintenance", 1)
	for _, spec := range []cancellation.Spec{
		{Subject: cancellation.Subject{Kind: kindMigration.name, Namespace: cell.Namespace, Name: "m", UID: "m"}, Parent: "d"},
		{Subject: cancellation.Subject{Kind: "Job", Namespace: cell.Namespace, Name: "other", UID: "j"}},
		{Subject: cancellation.Subject{Kind: "Drain", Name: node, UID: "d"}, Parent: maintenance.UID},
		{Subject: maintenance},
	} {
		_, err := tokens.Open(cell.Context(), spec)
		cell.Must(err)
	}
	o.run(exitOK, "list", "-A").prints(`^- +node/\S+ \(maintenance-1\) .*\n- +└─drain/.*\n\S+ +└─vmim/m `)
	if drawn := o.run(exitOK, "explain", "vmim/m").prints(drawnTree); strings.Contains(drawn.String(), "other") {
		t.Errorf("it shows a stranger:\n%s", drawn)
	}
}

const drawnTree = `^└─ Lease .*maintenance-\d.*\n   └─ Lease .*drain/.*\n      └─ Lease `

func TestACycleOfTokensIsListedOnce(t *testing.T) {
	var tokens []cancellation.Token
	for _, pair := range [][2]types.UID{{"a", "b"}, {"b", "a"}, {"c", "gone"}, {"d", "d"}} {
		tokens = append(tokens, cancellation.Token{Subject: cancellation.Subject{UID: pair[0]}, Parent: pair[1]})
	}
	var got string
	for _, n := range nest(tokens) {
		got += fmt.Sprint(n.Subject.UID, n.depth, " ")
	}
	if want := "c0 a0 b1 d0 "; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAbortAnImport(t *testing.T) {
	site := newSite(t)
	rig.CreateImage(site.Cell, "iso")
	o := newOperator(t, site.Cell, "tokens", "storage-import")
	o.run(exitOK, "abort", "import/iso", "--dry-run").prints("^would delete VirtualMachineImage ")
	o.wroteNothing()
	o.run(exitOK, "abort", "import", "iso").prints(`/iso \(import-1\): Aborted`)
	o.run(exitOK, "explain", "import/iso").prints("outcome Aborted")
}
