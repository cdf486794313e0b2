package main

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/examples/internal/fencingconfig"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

const second = fencingconfig.Duration(time.Second)

func TestAttestAndFailOver(t *testing.T) {
	site := newSite(t)
	o, node := newOperator(t, site.Cell, "attest", "evidence-reader"), site.Nodes[0]
	attest := []string{"fence", "node/" + node, "--attest", "--reason", "pulled the cord"}
	o.run(exitOK, "fence", node).prints(": not fenced")
	o.run(exitNotFound, "fence", "typo", "--attest", "--reason", "off", "--yes").prints("needs --node-deleted")
	o.run(exitRefused, append(attest, "--yes")...).prints("is Ready")

	site.Machine(node).PowerOff()
	site.MarkUnknown(node)
	for _, o.typed = range []string{"", "y\n", site.Nodes[1] + "\n"} {
		o.run(exitRefused, attest...).prints("second writer", "not confirmed")
	}
	o.run(exitOK, append(attest, "--dry-run")...).prints("^would record evidence for Node ", ": not fenced")
	o.wroteNothing()

	rescuer := newOperator(t, site.Cell, "failover")
	rescuer.run(exitOK, "fence", node, "--failover", "--dry-run").prints("^! (NodeSilent|FencingRequired): ")
	rescuer.wroteNothing()

	o.typed = node + "\r\n"
	o.run(exitOK, attest...).prints(": fenced: Off", `Recorded by system:.*"pulled the cord"`)
	o.run(exitOK, "fence", node, "--revoke").prints(": not fenced")
	view := decoded[fenceView](o.run(exitOK, append(attest, "-o", "json")...))
	if e := view.Evidence; e == nil || e.Strength != fencing.Attested || e.By == programName {
		t.Errorf("the evidence is %+v", e)
	}

	rescuer.run(exitRefused, "fence", node, "--failover").prints("not confirmed")
	rescuer.run(exitOK, "fence", node, "--failover", "--yes").prints("^force-delete Pod ")
	site.Must(site.VM.AwaitRunning(site.Context(), ""))
	if site.VM.RunsOn() == node {
		t.Error("the VM has not moved")
	}
}

func TestAttestForADeletedNode(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: 1})
	o, attest := newOperator(t, cell, "attest", "evidence-reader"), []string{"--attest", "--node-deleted", "--reason", "scrapped", "--yes"}
	o.run(exitRefused, append([]string{"fence", cell.Nodes[0]}, attest...)...).prints("exists")
	o.run(exitOK, append([]string{"fence", "scrapped"}, attest...)...)
	o.run(exitOK, "fence", "scrapped").prints(": fenced: ")
	o.run(exitOK, "fence", "scrapped", "--revoke").prints(": not fenced")
	o.run(exitNotFound, "fence", "scrapped")
}

func TestPowerOffThroughTheFencingFile(t *testing.T) {
	t.Parallel()
	site := rig.NewSite(testbed.NewCell(t, testbed.CellOptions{Heartbeat: time.Second}))
	o, node := newOperator(t, site.Cell, "failover", "fencer-power"), site.Nodes[0]
	file := site.AddBMCs(fencingconfig.Config{PowerOff: true, PowerOn: new(bool), LookAfter: 3 * second, UnreadyGrace: second})
	site.Machine(node).CutOff()
	site.MarkUnknown(node)
	o.typed = node + "\n"
	o.run(exitOK, "fence", node, "--failover", "--fencing-config", file).prints("will be powered off", "^power off Node ", ": fenced: .*redfish")
	site.Must(site.VM.AwaitRunning(site.Context(), ""))
	o.run(exitNotFound, "fence", site.Nodes[1], "--call-off").prints("no power-off")
}

func TestStoredBeliefAndDistrust(t *testing.T) {
	t.Parallel()
	site := &rig.Site{Cell: testbed.NewCell(t, testbed.CellOptions{Nodes: 2, Heartbeat: time.Second})}
	o, node := newOperator(t, site.Cell, "failover"), site.Nodes[0]
	o.run(exitNotFound, "fence", node, "--clear-distrust").prints("no power source")
	_, err := site.Kube.CoreV1().ConfigMaps(site.EvidenceNamespace).Create(site.Context(), &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: "power-sources." + node},
		Data:       map[string]string{"version": "1", "sources": `{"node":"` + node + `","sources":{"redfish":{"distrust":"it lied"}}}`},
	}, metav1.CreateOptions{})
	site.Must(err)
	o.run(exitOK, "fence", node, "--clear-distrust", "--dry-run").prints("^would clear distrust", `"redfish" is distrusted: it lied`)
	if view := decoded[fenceView](o.run(exitOK, "fence", node, "--clear-distrust", "-o", "json")); len(view.Sources) > 0 {
		t.Errorf("the sources are %+v", view.Sources)
	}

	// One run reads the BMC while the node lives, and a later one relies on that.
	rescuer, file := newOperator(t, site.Cell, "failover", "fencer-power"), site.AddBMCs(fencingconfig.Config{LookAfter: 3 * second})
	failOver := []string{"fence", node, "--failover", "--yes", "--fencing-config", file}
	rescuer.run(exitOK, failOver...).prints(`"redfish" has read on`)
	site.Machine(node).PowerOff()
	site.MarkUnknown(node)
	rescuer.run(exitOK, failOver...).prints(": fenced: .*redfish")
}

func TestCallOffAPowerOff(t *testing.T) {
	testbed.Long(t)
	site := newSite(t)
	o, node := newOperator(t, site.Cell, "failover", "fencer-power"), site.Nodes[0]
	file := site.AddBMCs(fencingconfig.Config{PowerOff: true, LookAfter: 2 * second, UnreadyGrace: 3600 * second})
	site.Machine(node).CutOff()
	site.MarkUnknown(node)
	failover := o.start("fence", node, "--failover", "--yes", "--fencing-config", file)
	site.Until("the token", func() bool {
		tokens, _ := newTokens(site.Cell).List(site.Context())
		return slices.ContainsFunc(tokens, func(t cancellation.Token) bool { return t.Subject.Name == node })
	})
	newOperator(t, site.Cell, "tokens", "evidence-reader").run(exitOK, "fence", node, "--call-off", "--reason", "only the switch is down")
	failover.awaitOutput(site.Cell, `called off: "only the switch is down"`)
	failover.interrupt()
	failover.exits(exitBlocked).prints(": not fenced", "run the command again")
	if site.VM.RunsOn() != node {
		t.Error("the guest was stopped")
	}
}

// A sweep sees the whole cluster, so this test runs alone.
func TestSweep(t *testing.T) {
	site := rig.NewSite(testbed.NewCell(t, testbed.CellOptions{}))
	ctx, o := site.Context(), newOperator(t, site.Cell, "volume", "evidence-reader")
	spare, err := site.Longhorn.CreateVolume(ctx, "spare", longhorn.VolumeOptions{})
	site.Must(err)
	site.Must(site.Longhorn.Publish(ctx, spare.Handle, site.Nodes[1]))

	o.run(exitBlocked, "sweep").prints("^! OrphanedAttachment: .*" + spare.Handle)
	o.run(exitBlocked, "sweep", "--repair", "--dry-run").prints("^would unpublish .*" + spare.Handle)
	o.wroteNothing()

	// The ticket goes, and Longhorn does not react.
	site.Longhorn.HangManagers()
	repair := o.start("sweep", "--repair")
	repair.awaitOutput(site.Cell, "was withdrawn")
	o.run(exitBlocked, "sweep").prints("^! LonghornStillAttached: .*" + spare.Handle)
	site.Must(site.Longhorn.StartManagers(ctx))
	repair.exits(exitOK).prints("^remove ticket .*"+spare.Handle, "Nothing is left over")
	if view := decoded[progressView](o.run(exitOK, "sweep", "--repair", "-o", "json")); len(view.Actions)+len(view.Blockers) > 0 {
		t.Errorf("a second repair: %+v", view)
	}
	site.CheckSettledOn(site.Nodes[0])
}
