package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

func (s *snapshot) volumeDetail(state longhorn.State) lh.VolumeDetail {
	return detail[lh.VolumeDetail](s, lh.Volumes, state.Namespace, state.Name)
}

func complaint(object belay.Ref, c kube.Condition, remedy string) []cause {
	return dated(c.Since(), because(fault, ReasonReportsError, object, fmt.Sprintf("Its condition %s is %s: %q.", c.Type, c.Status, c.Text()), remedy))
}

func faulted(volume belay.Ref) []cause {
	return because(fault, longhorn.ReasonNotServing, volume, "Every replica has failed.",
		"Bring back the disks of its replicas, and salvage the volume in Longhorn's UI. If they are lost, restore a backup.")
}

// serviceCauses says why Longhorn cannot serve a volume on any node.
func (s *snapshot) serviceCauses(r volume.Report) []cause {
	state, isLonghorn := r.Backend.(longhorn.State)
	if !isLonghorn || state.Presence != longhorn.Present || state.Deleting {
		return nil
	}
	var causes []cause
	if state.Robustness == "faulted" {
		for _, replica := range state.Replicas {
			// A node that is down may bring its replica back. One that is fenced or deleted leaves only a salvage.
			if named(s, kube.Nodes, "", replica.Node) != nil && s.evidence(replica.Node) == nil {
				causes = append(causes, s.nodeCauses(replica.Node)...)
			}
		}
		causes = first(causes, faulted(state.Ref()))
	}
	// An attached volume that lacks a replica is only degraded.
	if state.Phase != "attached" {
		causes = slices.Concat(causes, s.schedulingCauses(state, state.Phase == "detached" || state.Phase == "creating"), s.imageCauses(state), s.processCauses(state))
	}
	if c := s.volumeDetail(state).Status.Conditions.Get("BackingImageIncompatible"); c.Status == "True" {
		causes = append(causes, complaint(state.Ref(), c, "Expand the claim to at least its image's size.")...)
	}
	return slices.Concat(causes, s.fillingCauses(state), s.shareCauses(state))
}

func (s *snapshot) schedulingCauses(state longhorn.State, matters bool) []cause {
	c := s.volumeDetail(state).Status.Conditions.Get("Scheduled")
	if !matters || c.Status != "False" {
		return nil
	}
	return dated(c.Since(), because(fault, ReasonReplicaUnschedulable, state.Ref(), fmt.Sprintf("Longhorn has no place for a replica: %q.", c.Text()),
		"Free or add disk space on a schedulable node with the volume's tags, or lower the volume's spec.numberOfReplicas."))
}

// fillingCauses is for a volume whose data is still to come from a backup or another volume.
func (s *snapshot) fillingCauses(state longhorn.State) []cause {
	v := s.volumeDetail(state)
	switch restore := v.Status.Conditions.Get("Restore"); {
	case restore.Reason == "RestoreFailure":
		return first(s.targetCauses(v), complaint(state.Ref(), restore, "Check the backup and its target. Then delete the claim, and restore again."))
	case v.Status.RestoreRequired:
		return first(s.targetCauses(v), busy)
	case v.Status.Clone.State == "failed":
		return because(fault, ReasonReportsError, state.Ref(), fmt.Sprintf("Cloning it from volume %s has failed.", v.Status.Clone.Source),
			"Check that the source is healthy. Then delete the copy's claim, and clone again.")
	case v.Status.Clone.State == "initiated":
		if source := named(s, lh.Volumes, state.Namespace, v.Status.Clone.Source); source != nil && source.Status.Robustness == "faulted" {
			return faulted(lh.Volumes.RefTo(source))
		}
		return busy
	}
	return nil
}

func (s *snapshot) targetCauses(v lh.VolumeDetail) []cause {
	target := named(s, lh.BackupTargets, s.client.LonghornNamespace, cmp.Or(v.Spec.BackupTarget, "default"))
	if target == nil {
		return nil
	}
	if c := target.Status.Conditions.Get("Unavailable"); c.Status == "True" {
		return dated(c.Since(), because(fault, ReasonBackupTargetDown, lh.BackupTargets.RefTo(target), fmt.Sprintf("Longhorn cannot use it: %q.", c.Message),
			"Make the target reachable from every node, or correct its address and credentials: on Harvester, in the setting backup-target."))
	}
	return nil
}

// imageCauses looks only at a volume that is asked for, since Longhorn copies an image on demand.
func (s *snapshot) imageCauses(state longhorn.State) []cause {
	v := s.volumeDetail(state)
	if v.Spec.BackingImage == "" || len(state.Tickets) == 0 {
		return nil
	}
	image, known := get(s, lh.BackingImages, state.Namespace, v.Spec.BackingImage)
	ref := lh.BackingImages.Ref(state.Namespace, v.Spec.BackingImage)
	const remedy = "Upload or download the same image again under that name, or restore it from a backup."
	if image == nil {
		if known {
			return because(fault, ReasonReportsError, ref, "Volumes are built on it, and it does not exist.", remedy)
		}
		return nil
	}
	var failed []string
	for _, disk := range sets.List(sets.KeySet(image.Status.Files)) {
		if file := image.Status.Files[disk]; strings.HasPrefix(file.State, "failed") || file.State == "unknown" {
			failed = append(failed, cmp.Or(file.Message, file.State))
		}
	}
	switch {
	case len(failed) > 0 && len(failed) == len(image.Status.Files):
		return because(fault, ReasonReportsError, ref, fmt.Sprintf("No disk has a good copy of it: %q.", failed[0]), remedy)
	case v.Status.Conditions.Get("WaitForBackingImage").Status != "True":
		return nil
	case len(failed) > 0:
		return because(symptom, ReasonReportsError, ref, fmt.Sprintf("Copying it to a disk has failed: %q.", failed[0]), "Check that disk's space, and the backing-image-manager pod of its node.")
	}
	return busy
}

// processCauses are the complaints of the engines and replicas of a volume that is attaching.
func (s *snapshot) processCauses(state longhorn.State) (causes []cause) {
	if state.Phase != "attaching" {
		return nil
	}
	const remedy = "Clear what that names on the process's node; Longhorn retries."
	for _, e := range state.Engines {
		if c := detail[lh.InstanceDetail](s, lh.Engines, state.Namespace, e.Name).Status.Conditions.Get("InstanceCreation"); c.Status == "False" {
			causes = append(causes, complaint(lh.Engines.Ref(state.Namespace, e.Name), c, remedy)...)
		}
	}
	for _, r := range state.Replicas {
		replica := detail[lh.InstanceDetail](s, lh.Replicas, state.Namespace, r.Name)
		if c := replica.Status.Conditions.Get("InstanceCreation"); c.Status == "False" {
			causes = append(causes, complaint(lh.Replicas.Ref(state.Namespace, r.Name), c, remedy)...)
		} else if replica.Spec.DesireState == "running" && replica.Status.State != "running" {
			causes = append(causes, s.instanceManagerCauses(state, r.Node)...)
		}
	}
	return causes
}

func (s *snapshot) instanceManagersOn(node string) []*lh.InstanceManager {
	return slices.DeleteFunc(all(s, lh.InstanceManagers, s.client.LonghornNamespace, kube.All), func(m *lh.InstanceManager) bool { return m.Spec.NodeID != node })
}

// instanceManagerCauses says why no engine or replica can start on the node.
func (s *snapshot) instanceManagerCauses(state longhorn.State, node string) []cause {
	if state.Name == "" || state.Shared {
		return nil
	}
	managers := s.instanceManagersOn(node)
	if len(managers) == 0 || slices.ContainsFunc(managers, func(m *lh.InstanceManager) bool { return m.Status.State == "running" }) {
		return nil
	}
	m := managers[0]
	if pod := s.pod(kube.Pods.RefTo(m)); pod != nil && !podReady(pod) {
		return s.unreadyCauses(pod, "The instance manager of node "+node)
	}
	return first(s.nodeCauses(node), dated(extraOf(s, lh.InstanceManagers, m.Namespace, m.Name).written, because(fault, ReasonComponentDown, lh.InstanceManagers.RefTo(m),
		fmt.Sprintf("It is %q, so no engine or replica starts on node %s.", m.Status.State, node),
		"Uncordon the node if it is cordoned, check that it has the CPU that Longhorn reserves, and read the log of its longhorn-manager.")))
}

// hostCauses are what Longhorn has found missing from a node's system, as far as the volume needs it.
func (s *snapshot) hostCauses(state longhorn.State, node string) (causes []cause) {
	if state.Name == "" {
		return nil
	}
	for _, n := range all(s, lh.Nodes, state.Namespace, kube.All) {
		for _, c := range n.Status.Conditions {
			needed := c.Type == "MountPropagation" || c.Type == "NFSClientInstalled" && state.Shared
			if n.Name == node && c.Status == "False" && needed {
				causes = append(causes, complaint(lh.Nodes.RefTo(n), kube.Condition{Type: c.Type, Status: c.Status, Reason: c.Reason, Message: c.Message}, "Set that up on the node.")...)
			}
		}
	}
	return causes
}

// shareCauses says why a volume that is asked for is not exported over NFS.
func (s *snapshot) shareCauses(state longhorn.State) []cause {
	if !state.Shared || len(state.Published()) == 0 {
		return nil
	}
	manager := named(s, lh.ShareManagers, state.Namespace, state.Name)
	if manager == nil || manager.Status.State == "running" {
		return nil
	}
	pod := s.pod(kube.Pods.Ref(state.Namespace, lh.ShareManagerPod(state.Name)))
	if pod != nil && (len(s.nodeCauses(pod.Spec.NodeName))+len(s.containerCauses(pod))+len(unschedulable(pod)) > 0) {
		return s.unreadyCauses(pod, "The volume's NFS server")
	}
	d := symptom
	if manager.Status.State == "error" {
		d = fault
	}
	return because(d, ReasonComponentDown, lh.ShareManagers.RefTo(manager), fmt.Sprintf("The volume's NFS server is %q, so no pod can mount it.", manager.Status.State),
		"Read "+kubectl(state.Namespace, "logs %s", lh.ShareManagerPod(state.Name))+", and the log of the longhorn-manager that owns the volume.")
}

// rebuildCauses tells a rebuild that runs from one that has failed, and is at best being retried.
func (s *snapshot) rebuildCauses(state longhorn.State) (causes []cause) {
	for _, r := range state.Replicas {
		if c := detail[lh.InstanceDetail](s, lh.Replicas, state.Namespace, r.Name).Status.Conditions.Get("RebuildFailed"); c.Status == "True" {
			causes = append(causes, complaint(lh.Replicas.Ref(state.Namespace, r.Name), c, "Check the disk of that replica, and the network to its node.")...)
		} else if r.Rebuilding {
			return causesOf(working, state.Rebuilds()...)
		}
	}
	return causes
}

func (s *snapshot) expansionCauses(state longhorn.State) []cause {
	for _, e := range state.Engines {
		if failure := detail[lh.InstanceDetail](s, lh.Engines, state.Namespace, e.Name).Status.ExpansionError; failure != "" {
			return because(fault, ReasonReportsError, lh.Engines.Ref(state.Namespace, e.Name), fmt.Sprintf("It cannot expand the volume: %q.", failure),
				"Free space on the disks of the volume's replicas, or clear what else that names; Longhorn retries.")
		}
	}
	return nil
}

// ticketCauses follows a ticket that is not the CSI driver's to the work that it is for.
func (s *snapshot) ticketCauses(state longhorn.State, t longhorn.Ticket) []cause {
	if t.Withdrawn || t.Type == longhorn.TicketCSI {
		return nil
	}
	ticket := func(d depth, why, remedy string) []cause {
		return because(d, longhorn.ReasonForeignTicket, lh.Attachments.Ref(state.Namespace, state.Name),
			fmt.Sprintf("Ticket %q keeps the volume on node %s%s.", t.ID, t.Node, why), remedy)
	}
	work := strings.TrimPrefix(t.ID, t.Type+"-")
	leftOver := ticket(fault, ", for work that no longer exists", "Remove that ticket from spec.attachmentTickets with "+kubectl(state.Namespace, "edit volumeattachments.longhorn.io %s", state.Name)+".")
	var behind []cause
	idleSince := extraOf(s, lh.Attachments, state.Namespace, state.Name).written
	switch t.Type {
	case "longhorn-api":
		return ticket(fault, when(t.FrontendDisabled, " in maintenance mode")+", because someone attached it through Longhorn's API or UI",
			"Once that person or tool has finished, detach the volume in Longhorn's UI. The ticket never goes by itself.")
	case "backup-controller":
		upload, known := get(s, lh.Backups, state.Namespace, work)
		if upload != nil {
			behind, idleSince = s.uploadCauses(upload), latest(idleSince, extraOf(s, lh.Backups, state.Namespace, work).written)
		} else if known {
			return leftOver
		}
	case "snapshot-controller":
		snapshot, known := get(s, lh.Snapshots, state.Namespace, work)
		if snapshot == nil && known {
			return leftOver
		} else if snapshot != nil && snapshot.Status.Error != "" {
			behind = because(fault, ReasonReportsError, lh.Snapshots.RefTo(snapshot), fmt.Sprintf("It keeps volume %s attached, and reports %q.", state.Name, snapshot.Status.Error),
				"Clear what that names, or delete the snapshot in Longhorn's UI.")
		}
	case "volume-clone-controller":
		// The ticket is on both volumes, and named after the copy.
		if clone, known := get(s, lh.Volumes, state.Namespace, work); clone == nil && known {
			return leftOver
		}
		behind = s.fillingCauses(longhorn.State{Namespace: state.Namespace, Name: work})
	case "volume-restore-controller":
		if s.volumeDetail(state).Status.Standby {
			return ticket(fault, ", as it is a disaster recovery volume", "Activate the volume in Longhorn's UI, or cordon the node so that Longhorn moves it.")
		}
		behind = s.fillingCauses(state)
	case "volume-expansion-controller":
		behind = s.expansionCauses(state)
	case "volume-eviction-controller", "volume-rebuilding-controller":
		behind = first(s.rebuildCauses(state), s.schedulingCauses(state, true))
	case "share-manager-controller":
		behind = s.shareCauses(state)
	case "bim-ds-controller":
		behind = busy
	}
	if behind = deepest(behind); len(behind) > 0 && behind[0].depth == working {
		return ticket(working, ", for work that is under way", "Let that work finish.")
	}
	return first(behind, dated(idleSince, ticket(waiting, ", and its work shows no progress", "Read the log of the longhorn-manager that owns the volume.")))
}
