package main

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func TestARepairIsRehearsedConfirmedAndVerified(t *testing.T) {
	site := newSite(t)
	ctx, o := site.Context(), newOperator(t, site.Cell, "volume", "evidence-reader")
	o.run(exitOK, "repair", "extra-engine", "pvc/root").prints("^Nothing to repair")
	o.run(exitNotFound, "repair", "extra-engine", "volume/typo")
	o.run(exitUsage, "repair", "stalled-migration", "pvc/root").prints("--keep")
	o.run(exitRefused, "repair", "stalled-migration", "pvc/root", "--keep", site.Nodes[2], "--yes").prints("cannot keep the volume")
	o.run(exitRefused, "repair", "attachment", "volumeattachment/"+longhorn.TicketID(site.Disk.Handle, site.Nodes[0]), "--yes").prints("! PodRunning")

	extra, err := site.Longhorn.AddSecondActiveEngine(ctx, site.Disk.Handle, site.Nodes[1])
	site.Must(err)
	// The remedy is the command.
	remedy := newOperator(t, site.Cell, explainRoles...).run(exitBlocked, "explain", "pvc/root").out.String()
	_, remedy, _ = strings.Cut(remedy, "Run `kubectl belay ")
	remedy, _, _ = strings.Cut(remedy, "`")
	command := strings.Fields(remedy)
	o.run(exitOK, append(command, "--dry-run")...).prints("^would delete Engine.*" + extra)
	o.run(exitRefused, command...).prints("^This will delete Engine", "not confirmed")
	o.wroteNothing()

	o.typed = site.Disk.Handle + "\n"
	o.run(exitOK, command...).prints("^delete Engine", "^Repaired, and verified")
	site.CheckSettledOn(site.Nodes[0])
}

func TestTheOtherRepairs(t *testing.T) {
	testbed.Long(t)
	t.Run("leftover-migration", func(t *testing.T) {
		site := newSite(t)
		disk, err := site.Longhorn.CreateVolume(site.Context(), "spare", longhorn.VolumeOptions{})
		site.Must(err)
		site.Must(site.Longhorn.InterruptEngineSwitch(site.Context(), disk.Handle, site.Nodes[1]))
		newOperator(t, site.Cell, "volume").run(exitOK, "repair", "leftover-migration", "pvc/spare", "--yes").prints("^clear Volume", "^Repaired")
	})
	t.Run("attachment", func(t *testing.T) {
		site := newSite(t)
		ctx, node := site.Context(), site.Nodes[0]
		o, name := newOperator(t, site.Cell, "volume", "evidence-reader", "attest"), longhorn.TicketID(site.Disk.Handle, node)
		site.Attacher.SetStopped(true)
		site.Must(site.VM.SetRunStrategy(ctx, kubevirt.Halted))
		site.Until("the VolumeAttachment to be deleted", func() bool {
			object, err := site.Kube.StorageV1().VolumeAttachments().Get(ctx, name, metav1.GetOptions{})
			return err == nil && object.DeletionTimestamp != nil
		})
		// The driver of a live node must detach by itself.
		o.run(exitBlocked, "repair", "attachment", "va/"+name, "--dry-run").prints("! Detaching")
		site.Machine(node).PowerOff()
		site.MarkUnknown(node)
		o.run(exitOK, "fence", node, "--attest", "--reason", "off", "--yes")
		site.Must(site.Longhorn.Unpublish(ctx, site.Disk.Handle, node))
		o.run(exitOK, "repair", "attachment", "va/"+name, "--yes").prints("^remove finalizer", "^Repaired")
		site.AwaitGone(standin.VolumeAttachments, "", name)
	})
}
