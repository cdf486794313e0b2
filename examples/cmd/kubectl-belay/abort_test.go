package main

import (
	"context"
	"slices"
	"sync"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/volume/explain"
)

func TestAbortWithNoController(t *testing.T) {
	site := newSite(t)
	o := newOperator(t, site.Cell, abortRoles...)
	o.run(exitNotFound, "abort", "vm/vm1").prints("nothing to abort: .* is not migrating")
	o.run(exitNotFound, "abort", "vmim/typo").prints("nothing to abort")

	m := site.Migrate("move", site.Nodes[1], kubevirt.Transfer)
	newOperator(t, site.Cell, testbed.Admin).run(exitFailed, "abort", "vmim/move", "--token-namespace", "nowhere").prints(`"nowhere" not found`, "--token-namespace")
	o.run(exitOK, "abort", "vmim/move", "--dry-run").prints("^would cancel ", "^would delete VirtualMachineInstanceMigration ")
	o.wroteNothing()

	o.run(exitOK, "abort", "vm/vm1", "--reason", "wrong target", "--wait").
		prints("^delete VirtualMachineInstanceMigration ", "^vmim/move: Aborted")
	site.CheckSettledOn(site.Nodes[0])
	if token := site.AwaitOutcome(m.UID); token.Cause.Reason != "wrong target" || token.Cause.By != programName {
		t.Errorf("the cause is %+v", token.Cause)
	}
	o.run(exitOK, "abort", "vmim/move").prints("^vmim/move: Aborted")
	o.run(exitOK, "list").prints(`vmim/move +Cancelled +Requested +\w+ +- +Aborted +-$`)
}

func TestStuckAbortIsExplainedAndResumed(t *testing.T) {
	site := newSite(t)
	o, reader := newOperator(t, site.Cell, abortRoles...), newOperator(t, site.Cell, explainRoles...)
	reader.run(exitOK, "explain", "vm/vm1").prints("^VirtualMachine .*/vm1", "PersistentVolumeClaim .*/root", "Engine")
	reader.run(exitOK, "explain", "pvc/root")
	reader.run(exitNotFound, "explain", "vm/typo")

	m := site.Migrate("move", site.Nodes[1], kubevirt.Transfer)
	restore := site.KubeVirt.SilenceHandler(site.Nodes[0])
	view := decoded[abortView](o.run(exitOK, "abort", "vmim/move", "--wait=false", "-o", "json"))
	if len(view.Tokens) != 1 || view.Tokens[0].State != cancellation.Cancelled || view.Tokens[0].Outcome != "" {
		t.Errorf("the tokens are %+v", view.Tokens)
	}
	o.run(exitBlocked, "abort", "vmim/move", "--timeout", "1s").prints("^vmim/move: Cancelled, with no outcome yet", "^  Remedy: ", "timeout of 1s passed")

	reader.run(exitBlocked, "explain", "vm/vm1").prints("! AbortPending: ", "Remedy: ", `token of vmim/move, Cancelled by kubectl-belay: "asked for by system:serviceaccount:`)
	tree := decoded[explain.Tree](reader.run(exitBlocked, "explain", "vmim/move", "-o", "json"))
	if tree.Object.Name != "move" || tree.Blockers[0].Reason != explain.ReasonAbortPending {
		t.Errorf("the tree is %s", &tree)
	}
	reader.run(exitBlocked, "explain", "node/"+site.Nodes[0]).prints("! PodRunning: ")
	reader.wroteNothing()
	newOperator(t, site.Cell, "explain").run(exitBlocked, "explain", "vm/vm1").prints("^warning: .*evidence", "^warning: .*forbidden", "! AbortPending: ")

	restore()
	o.run(exitOK, "abort", "vm/vm1").prints("^vmim/move: Aborted")
	site.CheckSettledOn(site.Nodes[0])
	site.Must(m.AwaitGone(site.Context()))
	reader.run(exitOK, "explain", "vmim/move").prints("outcome Aborted")
}

func TestAbortThatLosesTheRace(t *testing.T) {
	testbed.Long(t)
	site := newSite(t)
	site.Migrate("move", site.Nodes[1], kubevirt.Transfer).LoseAbort()
	newOperator(t, site.Cell, abortRoles...).run(exitRefused, "abort", "vmim/move").prints("^vmim/move: Migrated, since the abort came too late")
	site.CheckSettledOn(site.Nodes[1])
}

func TestPostCopyIsRefusedAndALostGuestReported(t *testing.T) {
	testbed.Long(t)
	site := newSite(t)
	o := newOperator(t, site.Cell, abortRoles...)
	m := site.Migrate("move", site.Nodes[1], kubevirt.Transfer)
	site.Must(m.PostCopy(site.Context()))
	o.run(exitRefused, "abort", "vmim/move", "--dry-run").prints("^error: .*post-copy")
	o.run(exitRefused, "abort", "vm/vm1").prints("^error: .*post-copy")
	if m.Object().DeletionTimestamp != nil {
		t.Error("the migration was deleted")
	}
	m.Release()
	site.Must(m.AwaitPhase(site.Context(), kubevirt.Succeeded))

	site.Must(site.Longhorn.AwaitRolledBack(site.Context(), site.Disk.Handle, site.Nodes[1]))
	site.Migrate("back", site.Nodes[2], kubevirt.Transfer)
	start := site.KubeVirt.StopController()
	abort := o.start("abort", "vmim/back")
	abort.awaitOutput(site.Cell, "waiting: ")
	site.VM.Crash()
	start()
	abort.exits(exitLost).prints("^vmim/back: Lost")
}

func TestAbortLeavesToAControllerWhatItMayNotDo(t *testing.T) {
	testbed.Long(t)
	site := newSite(t)
	site.Migrate("move", site.Nodes[1], kubevirt.Transfer)
	o := newOperator(t, site.Cell, "tokens", "migration-owner")
	abort := o.start("abort", "vmim/move")
	abort.awaitOutput(site.Cell, "left to a belay controller")

	host := site.Host(abortRoles...)
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: site.TokenNamespace})
	site.Must(err)
	controller, err := migration.New(host, tokens, migration.Options{Namespace: site.Namespace})
	site.Must(err)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	for _, run := range []func(context.Context) error{tokens.Run, controller.Run} {
		running.Go(func() { _ = run(t.Context()) })
	}
	abort.exits(exitOK).prints("^vmim/move: Aborted")
	site.CheckSettledOn(site.Nodes[0])
}

func TestAnAbortNamesTheLeaseInItsWay(t *testing.T) {
	site := newSite(t)
	site.VM.Hold(kubevirt.Transfer)
	site.Must(site.VM.Evict(site.Context()))
	m, err := site.VM.AwaitMigration(site.Context())
	site.Must(err)
	site.Must(m.Await(site.Context(), kubevirt.Transfer))
	leases, name := site.Kube.CoordinationV1().Leases(site.TokenNamespace), "harvester-cancellation-"+string(m.UID)
	_, err = leases.Create(site.Context(), &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	site.Must(err)

	o, remedy := newOperator(t, site.Cell, drainRoles...), "kubectl -n "+site.TokenNamespace+" delete lease "+name
	o.run(exitFailed, "abort", "vmim/"+m.Name).prints(remedy)
	o.run(exitBlocked, "abort", "drain/"+site.Nodes[0]).prints("^! InvalidInput: ", remedy)
	site.Must(leases.Delete(site.Context(), name, metav1.DeleteOptions{}))
	o.run(exitBlocked, "abort", "vmim/"+m.Name).prints(": Aborted")
}

func TestDrain(t *testing.T) {
	site := newSite(t)
	site.Must(site.KubeVirt.ServeSubresources(site.Context()))
	o, drain := newOperator(t, site.Cell, drainRoles...), "drain/"+site.Nodes[0]
	o.run(exitOK, "explain", drain).prints("VMs asked to leave: 0")
	o.run(exitNotFound, "explain", "drain/typo")
	o.run(exitNotFound, "abort", drain).prints("is not being evacuated")

	site.VM.Hold(kubevirt.Transfer)
	site.Must(site.VM.Evict(site.Context()))
	first, err := site.VM.AwaitMigration(site.Context())
	site.Must(err)
	site.Must(first.Await(site.Context(), kubevirt.Transfer))
	o.run(exitBlocked, "explain", drain).prints("started by KubeVirt for Eviction; it comes back after an abort")
	o.run(exitOK, "abort", "node/"+site.Nodes[0], "--hold", "--dry-run").prints("^would clear the eviction mark", "^would abort ")
	o.wroteNothing()

	o.run(exitBlocked, "abort", "vmim/"+first.Name).prints("it comes back after an abort", ": Aborted", "^! EvacuationWillReturn: ")
	site.KubeVirt.Skip(testbed.Patience)
	second, err := site.VM.AwaitMigration(site.Context(), first)
	site.Must(err)
	site.Must(second.Await(site.Context(), kubevirt.Transfer))

	o.run(exitOK, "abort", drain, "--hold").prints("an abort holds", "^vmim/"+second.Name+": Aborted")
	site.CheckSettledOn(site.Nodes[0])
	o.run(exitOK, "list", "-A").prints(drain + " +Cancelled .* Aborted")
	if slices.ContainsFunc(o.Writes(), func(w testbed.Write) bool { return w.Is("create", kubevirt.VMIMs) }) {
		t.Error("an abort made a migration")
	}
}
