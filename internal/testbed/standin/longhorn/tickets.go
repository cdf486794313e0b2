package longhorn

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"
)

// syncTickets is the attachment controller: it turns a volume's tickets into
// its spec, and answers each ticket. It runs on the volume's owner.
func (l *Longhorn) syncTickets(ctx context.Context, name string) error {
	s := l.Cached(name)
	switch {
	case s.Attachment == nil:
		return nil
	case s.Volume == nil:
		if s.Attachment.Deleting() && l.responsible("", "") != "" {
			return l.attachments.release(ctx, s.Attachment)
		}
		return nil
	case !l.managing(s.Volume.Status.OwnerID):
		return nil
	}
	d := steering{State: s, spec: s.Volume.Spec, status: s.Volume.Status, health: l.health, before17: l.quirksOf(name).before17}
	d.detach()
	d.attach()
	d.migrate()
	if d.spec != s.Volume.Spec {
		l.pauseAt(ctx, AttachmentController, name)
	}
	if _, err := l.volumes.setSpec(ctx, s.Volume, d.spec); err != nil {
		return err
	}
	_, err := l.attachments.setStatus(ctx, s.Attachment, d.answers())
	return err
}

// steering is one pass of the attachment controller.
type steering struct {
	State
	spec     VolumeSpec
	status   VolumeStatus
	health   func(node string) health
	before17 bool
}

// tickets returns those that match, ordered by ID.
func (d *steering) tickets(match func(Ticket) bool) []Ticket {
	var found []Ticket
	for _, id := range slices.Sorted(maps.Keys(d.Attachment.Spec.Tickets)) {
		if ticket := d.Attachment.Spec.Tickets[id]; match(ticket) {
			found = append(found, ticket)
		}
	}
	return found
}

func (d *steering) requests(t Ticket, node string) bool {
	return t.NodeID == node && t.disablesFrontend() == d.spec.DisableFrontend
}

func (d *steering) csiRequests(node string) bool {
	return len(d.tickets(func(t Ticket) bool { return t.Type == TicketCSI && d.requests(t, node) })) > 0
}

func (d *steering) detach() {
	if d.spec.NodeID == "" {
		return
	}
	if d.status.Robustness != faulted {
		if migratable(d.spec) && migrating(d.spec, d.status) {
			return
		}
		here := d.tickets(func(t Ticket) bool { return d.requests(t, d.spec.NodeID) })
		firm := slices.ContainsFunc(here, func(t Ticket) bool { return t.Type != TicketBackup && t.Type != TicketSnapshot })
		workloadElsewhere := d.tickets(func(t Ticket) bool {
			return t.NodeID != d.spec.NodeID && (t.Type == TicketCSI || t.Type == TicketAPI)
		})
		if firm || len(here) > 0 && len(workloadElsewhere) == 0 {
			return
		}
	}
	d.spec.NodeID, d.spec.DisableFrontend = "", false
}

func priority(t Ticket) int {
	switch t.Type {
	case TicketRestore, TicketExpansion:
		return 2000
	case TicketAPI:
		return 1000
	case TicketCSI, "salvage-controller", "share-manager-controller":
		return 900
	}
	return 800
}

func (d *steering) attach() {
	if d.spec.NodeID != "" || migrating(d.spec, d.status) || d.status.State != detached || d.status.Robustness == faulted {
		return
	}
	all := d.tickets(func(Ticket) bool { return true })
	if len(all) == 0 {
		return
	}
	first := slices.MaxFunc(all, func(a, b Ticket) int { return priority(a) - priority(b) })
	// Longhorn cannot tell which side of a broken migration has the guest.
	if migratable(d.spec) && first.Type == TicketCSI && len(d.CSINodes()) > 1 {
		return
	}
	d.spec.NodeID, d.spec.DisableFrontend = first.NodeID, first.disablesFrontend()
}

// migrate tries start, confirmation and rollback, in that order: which is why
// losing both tickets at once commits.
func (d *steering) migrate() {
	if !migratable(d.spec) {
		return
	}
	if d.spec.NodeID == "" {
		if !d.before17 || !d.csiRequests(d.spec.MigrationNodeID) {
			d.spec.MigrationNodeID = ""
		}
		return
	}
	sourceWanted := d.csiRequests(d.spec.NodeID)
	if sourceWanted && !migrating(d.spec, d.status) && d.status.State == attached && d.status.CurrentNodeID == d.spec.NodeID {
		others := d.tickets(func(t Ticket) bool { return t.Type == TicketCSI && t.NodeID != d.spec.NodeID })
		if len(others) > 0 && d.health(others[0].NodeID).ready() {
			d.spec.MigrationNodeID = others[0].NodeID
		}
	}
	if target := d.status.CurrentMigrationNodeID; target != "" && !sourceWanted {
		switch {
		case d.health(target).down():
			d.spec.NodeID, d.spec.MigrationNodeID = "", ""
		case d.spec.MigrationNodeID == target && d.availableOn(target):
			d.spec.NodeID, d.spec.MigrationNodeID = target, ""
		}
	}
	if !d.csiRequests(d.spec.MigrationNodeID) {
		d.spec.MigrationNodeID = ""
	}
}

func (d *steering) answers() AttachmentStatus {
	if len(d.Attachment.Spec.Tickets) == 0 && len(d.Attachment.Status.Tickets) == 0 {
		return d.Attachment.Status
	}
	answers := map[string]TicketStatus{}
	for id, ticket := range d.Attachment.Spec.Tickets {
		satisfied, reason, message := d.answer(ticket)
		answers[id] = TicketStatus{
			ID: id, Satisfied: satisfied, Generation: ticket.Generation,
			Conditions: withCondition(d.Attachment.Status.Tickets[id].Conditions, "Satisfied", satisfied, reason, message),
		}
	}
	return AttachmentStatus{Tickets: answers}
}

func (d *steering) answer(t Ticket) (satisfied bool, reason, message string) {
	switch {
	case migratable(d.spec) && t.Type == TicketCSI && t.NodeID == d.status.CurrentMigrationNodeID:
		if d.availableOn(t.NodeID) {
			return true, "", "The migrating attachment ticket is satisfied"
		}
		return false, "", "waiting for volume to migrate to node " + t.NodeID
	case d.status.CurrentNodeID == "" || d.status.State != attached:
		return false, "", ""
	case t.NodeID != d.status.CurrentNodeID:
		return false, "", "the volume is currently attached to different node " + d.status.CurrentNodeID
	case t.disablesFrontend() != d.spec.DisableFrontend:
		return false, "AttachedWithIncompatibleParameters",
			fmt.Sprintf("volume %s has already attached to node %s with incompatible parameters", d.Volume.Name, t.NodeID)
	}
	return true, "", ""
}

// withCondition returns a list of that one condition, keeping its time unless
// its status changes.
func withCondition(old []Condition, kind string, holds bool, reason, message string) []Condition {
	condition := Condition{Type: kind, Status: "False", Reason: reason, Message: message, LastTransitionTime: now()}
	if holds {
		condition.Status = "True"
	}
	if len(old) > 0 && old[0].Status == condition.Status {
		condition.LastTransitionTime = old[0].LastTransitionTime
	}
	return []Condition{condition}
}

func now() string { return time.Now().UTC().Format(time.RFC3339) }
