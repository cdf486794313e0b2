package main

import (
	"fmt"
	"strings"
	"time"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/examples/internal/fencingconfig"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

type scene struct {
	name, title string
	play        func(*stage)
}

var scenes = []scene{
	{"abort", "One action aborts a live migration", abort},
	{"orphan", "An orphaned Longhorn ticket, without belay", orphanWithoutBelay},
	{"orphan", "The same, with belay", orphanWithBelay},
	{"maintenance", "Maintenance mode is called off half way", callOffMaintenance},
	{"failover", "A node loses power", failover},
	{"export", "An operation of your own, in two processes", export},
}

func abort(s *stage) {
	s.startRoles("owner", "compute", "storage")
	s.say("VM %s runs on %s, with one Longhorn disk. It starts to migrate to %s.\n", s.VM.Name, s.Nodes[0], s.Nodes[1])
	s.narrate()
	first := s.Migrate("mig-1", s.Nodes[1], kubevirt.Transfer)
	s.Await("the token", func(e testbed.Entry) bool {
		return e.Object.GetLabels()["harvesterhci.io/migration-uid"] == string(first.UID)
	})
	s.stopNarrating()

	listing, err := s.Kubectl("--namespace", s.TokenNamespace, "get", "leases", "--selector", "harvesterhci.io/migration-uid")
	s.Must(err)
	s.say("$ kubectl -n harvester-system get leases -l %s\n%s", "harvesterhci.io/migration-uid", listing)
	s.abortAndVerify(first)
}

func (s *stage) abortAndVerify(m *kubevirt.Migration) {
	s.say("$ kubectl annotate vmim %s %s='wrong target'\n", m.Name, cancellation.AnnotationAbort)
	s.narrate()
	s.Abort(m, "wrong target")
	token := s.AwaitOutcome(m.UID)
	s.CheckSettledOn(s.Nodes[0])
	m.Release()
	s.stopNarrating()
	if token.Outcome != cancellation.Aborted {
		s.Must(fmt.Errorf("the outcome is %s", token.Outcome))
	}
	s.say("Outcome: %s. The guest still runs on %s with its disk, and Longhorn has rolled back.", token.Outcome, s.Nodes[0])
}

// migrateAndOrphan starts a migration whose target's ticket nobody will remove.
func (s *stage) migrateAndOrphan() *kubevirt.Migration {
	first := s.Migrate("mig-1", s.Nodes[1], kubevirt.Transfer)
	_, err := s.Kube.StorageV1().VolumeAttachments().Patch(s.Context(), s.attachment(s.Nodes[1]),
		types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
	s.Must(err)
	s.say("VM %s is migrating from %s to %s. Someone strips the finalizer off the target's\n"+
		"VolumeAttachment, so Longhorn will not be told when it goes.\n", s.VM.Name, s.Nodes[0], s.Nodes[1])
	return first
}

func (s *stage) attachment(node string) string {
	return standin.AttachmentName(s.Disk.Handle, longhorn.Driver, node)
}

func orphanWithoutBelay(s *stage) {
	first := s.migrateAndOrphan()
	s.say("$ kubectl delete vmim %s\n", first.Name)
	s.narrate()
	s.Must(first.Delete(s.Context()))
	s.Must(first.AwaitGone(s.Context()))
	first.Release()
	s.AwaitGone(standin.VolumeAttachments, "", s.attachment(s.Nodes[1]))
	s.stopNarrating()

	s.say("Nothing in Kubernetes shows a problem. The next migration, to %s:\n", s.Nodes[2])
	s.narrate()
	s.Migrate("mig-2", s.Nodes[2], "")
	s.Await("Longhorn's refusal", func(e testbed.Entry) bool {
		if !e.Is(standin.VolumeAttachments, s.attachment(s.Nodes[2])) {
			return false
		}
		refusal := e.Object.(*storagev1.VolumeAttachment).Status.AttachError
		return refusal != nil && strings.Contains(refusal.Message, "more than 2 CSI tickets")
	})
	s.stopNarrating()
	s.say("Refused: %s's ticket is still there, and stays until someone edits Longhorn's objects.", s.Nodes[1])
}

func orphanWithBelay(s *stage) {
	s.startRoles("owner", "compute", "storage")
	s.abortAndVerify(s.migrateAndOrphan())

	s.say("\nThe next migration, to %s:\n", s.Nodes[2])
	s.narrate()
	second := s.Migrate("mig-2", s.Nodes[2], "")
	token := s.AwaitOutcome(second.UID)
	s.CheckSettledOn(s.Nodes[2])
	s.stopNarrating()
	if token.Outcome != cancellation.Migrated {
		s.Must(fmt.Errorf("the outcome is %s", token.Outcome))
	}
	s.say("Outcome: %s. The guest runs on %s with its disk.", token.Outcome, s.Nodes[2])
}

func failover(s *stage) {
	dead := s.Nodes[0]
	rig.Command{
		Program: s.take.controller, Roles: []string{"failover"}, Grants: []string{"fencer-power"},
		Args: []string{"--fencing-config", s.AddBMCs(fencingconfig.Config{})},
	}.Start(s.Cell).AwaitBelief(dead)
	s.say("belay has read each node's Redfish BMC as on. Its timers, and Kubernetes', are the defaults.")
	s.say("VM %s runs on %s, whose power fails now.\n", s.VM.Name, dead)
	zero := s.narrate()
	s.Machine(dead).PowerOff()
	evidence := s.Await("evidence", isEvidence)
	s.Until("the VM to run elsewhere", func() bool { return s.VM.RunsOn() != "" })
	running, node := time.Now(), s.VM.RunsOn()
	s.Must(s.VM.AwaitRunning(s.Context(), node))
	s.Must(s.Longhorn.AwaitRolledBack(s.Context(), s.Disk.Handle, node))
	s.stopNarrating()
	s.say("The guest runs on %s, %.1f s after the power failed: %.1f s to proof, and %.1f s from there.",
		node, running.Sub(zero).Seconds(), evidence.Time.Sub(zero).Seconds(), running.Sub(evidence.Time).Seconds())
	s.say("Real storage and a real boot would add to that. Kubernetes alone never restarts the VM;\n" +
		"Harvester's default policy does after about 245 s, with no proof that the node has stopped.")
}
