package longhorn

import (
	"context"
	"fmt"
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// Effect is what Longhorn does when a CSI ticket goes. As a caller's intent,
// each also allows those before it.
type Effect int

// The effects, from the harmless to the irreversible.
const (
	// RollBack: the volume stays attached to another node, which has its own
	// ticket. A migration to this node is undone.
	RollBack Effect = iota
	// Detach: the node loses a disk that it has, or is about to get.
	Detach
	// Commit: the node loses the disk, and another takes it over. This confirms
	// a live migration, wherever the guest runs.
	Commit
)

func (e Effect) String() string {
	switch e {
	case RollBack:
		return "roll back"
	case Detach:
		return "detach"
	case Commit:
		return "commit"
	}
	return fmt.Sprintf("Effect(%d)", int(e))
}

// EffectOfRemoving returns what removing the node's CSI ticket would do.
func (s State) EffectOfRemoving(node string) Effect {
	switch {
	case len(s.HandsOverTo(node)) > 0:
		return Commit
	case !s.Shared && s.Node != node && s.CurrentNode != node && s.HasTicket(s.Node):
		return RollBack
	}
	return Detach
}

// HandsOverTo returns the nodes that could take the volume over if this one's
// CSI ticket went. A migration's target counts even after its own ticket has
// gone: a manager that sees both removals at once confirms.
func (s State) HandsOverTo(node string) []string {
	if s.Shared || s.Node != node {
		return nil
	}
	nodes := append(s.ticketNodes(Ticket.isCSI), s.MigrationNode, s.CurrentMigrationNode)
	return slices.DeleteFunc(distinct(nodes), func(other string) bool { return other == node })
}

// PlanRemoval is the decision of [Backend.RemoveTicket], without I/O: the
// removal, or why it is refused, or neither if the node has no CSI ticket.
func (s State) PlanRemoval(node string, intent Effect) ([]belay.Action, []belay.Blocker) {
	if !slices.Contains(s.Published(), node) {
		return nil, s.foreignTickets(func(t Ticket) bool { return t.isCSI() && t.Node == node })
	}
	effect := s.EffectOfRemoving(node)
	if effect <= intent {
		return []belay.Action{{Verb: "remove ticket", Object: s.ticketsRef(), Detail: fmt.Sprintf("of node %s, to %s", node, effect)}}, nil
	}
	consequence := "leave no node sure of the disk"
	if effect == Commit {
		consequence = fmt.Sprintf("hand the volume over to %v", s.HandsOverTo(node))
	}
	return nil, []belay.Blocker{{
		Reason: ReasonRemovalRefused, Object: s.ticketsRef(),
		Message: fmt.Sprintf("Removing the CSI ticket of node %s would %s: %s.", node, consequence, s.position()),
		Remedy:  "Find out where the guest runs, and release the other side first.",
	}}
}

// RemoveTicket removes the node's CSI ticket, if the volume's tickets are still
// exactly as they were read into seen. It refuses if that would do more than the
// intent, if Kubernetes has a VolumeAttachment for the ticket, even one that is
// being deleted, or if the node is Ready and reports the volume in use.
//
// Meanwhile a lock keeps Kubernetes from attaching the volume to that node. If it
// finds a lock there, it only releases that, as [Backend.Unlock] does.
//
// The caller must have proof that nothing on the node uses the volume
// (volume.Attachment.Unused), read after seen. Done means only that the ticket is
// out of the spec: read again to verify the effect. A lost race, a refusal, and a
// webhook that is down or denies are not errors; they show in the Progress.
//
// It needs get and patch on volumeattachments.longhorn.io; get, create, patch and
// delete on Kubernetes' own; and get on nodes.
func (b *Backend) RemoveTicket(ctx context.Context, seen State, node string, intent Effect) (belay.Progress, error) {
	ctx, cancel := kube.Fresh(ctx)
	defer cancel()
	attachment, err := kube.Attachments.Get(ctx, b.client, "", TicketID(seen.Name, node))
	if err != nil {
		return engine.Result(belay.Progress{RequeueAfter: pollInterval}, err)
	}
	if _, locked := lh.LockIn(attachment); locked {
		progress, err := b.breakLock(ctx, attachment)
		progress.Done, progress.RequeueAfter = false, max(progress.RequeueAfter, engine.Soon)
		return progress, err
	}
	actions, blockers := seen.PlanRemoval(node, intent)
	if len(actions) == 0 {
		return waitFor(blockers), nil
	}
	if attachment != nil {
		return waitFor([]belay.Blocker{{
			Reason: ReasonRemovalRefused, Object: kube.Attachments.RefTo(attachment),
			Message: fmt.Sprintf("The CSI ticket of node %s is not orphaned: this VolumeAttachment stands behind it.", node),
			Remedy:  "Stop or move the workload that uses the volume there. The ticket goes with the VolumeAttachment.",
		}}), nil
	}
	// A pod that waits for a lock can wait two minutes, so none is taken in vain.
	if blockers, err := b.mounted(ctx, seen.Name, node); len(blockers) > 0 || err != nil {
		return engine.Result(belay.Progress{Blockers: blockers, RequeueAfter: pollInterval}, err)
	}
	return b.removeLocked(ctx, seen, node, actions[0])
}

// mounted blocks if the node is Ready and reports the volume in use. A kubelet
// reports that before it mounts. On any other node, the caller's evidence counts.
func (b *Backend) mounted(ctx context.Context, handle, name string) ([]belay.Blocker, error) {
	node, err := kube.Nodes.Get(ctx, b.client, "", name)
	if !kube.NodeReady(node) || !kube.InUseOn(Driver, handle, node) {
		return nil, err
	}
	return []belay.Blocker{{
		Reason: ReasonRemovalRefused, Object: kube.Nodes.RefTo(node),
		Message: fmt.Sprintf("The node is Ready and reports volume %s in use, so its CSI ticket stays.", handle),
		Remedy:  "Wait for the kubelet to unmount it or, if the node is off, for Kubernetes to notice.",
	}}, nil
}
