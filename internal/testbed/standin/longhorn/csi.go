package longhorn

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// publishTimeout is how long one CSI call waits for its ticket.
const publishTimeout = 90 * time.Second

var errNoManager = errors.New("cannot reach longhorn-backend: connection refused")

// driver is the controller side of Longhorn's CSI plugin.
type driver struct{ l *Longhorn }

func (d driver) Publish(ctx context.Context, pv *corev1.PersistentVolume, node string) error {
	ctx, cancel := context.WithTimeout(ctx, d.l.w.Scaled(publishTimeout))
	defer cancel()
	return d.l.Publish(ctx, pv.Spec.CSI.VolumeHandle, node)
}

func (d driver) Unpublish(ctx context.Context, pv *corev1.PersistentVolume, node string) error {
	return d.l.Unpublish(ctx, pv.Spec.CSI.VolumeHandle, node)
}

// Publish is CSI's call: Attach, then a wait until the ticket is satisfied.
// Called directly it leaves an orphaned ticket, which no VolumeAttachment of
// Kubernetes stands behind.
func (l *Longhorn) Publish(ctx context.Context, volume, node string) error {
	if err := l.Attach(ctx, volume, node); err != nil {
		return err
	}
	id := TicketID(volume, node)
	var s State
	if l.until(ctx, volume, func() bool { s = l.Cached(volume); return s.Satisfied(id) && s.availableOn(node) }) == nil {
		return nil
	}
	why := "timed out"
	if s.Attachment != nil {
		if conditions := s.Attachment.Status.Tickets[id].Conditions; len(conditions) > 0 && conditions[0].Message != "" {
			why = conditions[0].Message
		}
	}
	return fmt.Errorf("volume %s failed to attach to node %s with attachmentID %s: %s", volume, node, id, why)
}

// Attach asks a manager for the node's CSI ticket, and does not wait. While the
// volume is migrating to that node, it succeeds without writing one.
func (l *Longhorn) Attach(ctx context.Context, volume, node string) error {
	if !slices.ContainsFunc(l.w.Nodes, l.serving) {
		return errNoManager
	}
	v, err := l.volumes.readOne(ctx, volume)
	switch {
	case err != nil:
	case v == nil:
		err = errors.New("volume not found")
	case !l.health(node).ready():
		err = errors.New("the node is not ready")
	case v.Status.Robustness == faulted:
		err = errors.New("the volume is not ready for workloads")
	case v.Spec.MigrationNodeID != node:
		err = l.AddTicket(ctx, volume, NewTicket(TicketID(volume, node), TicketCSI, node, false))
	}
	if err != nil {
		return fmt.Errorf("unable to attach volume %s to %s: %w", volume, node, err)
	}
	return nil
}

// Unpublish is CSI's call. It returns once the ticket has left the spec, which
// says nothing of a rollback. Without a node it removes every ticket at once.
func (l *Longhorn) Unpublish(ctx context.Context, volume, node string) error {
	if !slices.ContainsFunc(l.w.Nodes, l.serving) {
		return errNoManager
	}
	err := l.editTickets(ctx, volume, func(tickets map[string]Ticket) {
		maps.DeleteFunc(tickets, func(id string, _ Ticket) bool { return node == "" || id == TicketID(volume, node) })
	})
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("unable to detach volume %s: %w", volume, err)
	}
	return nil
}

// NewTicket returns a ticket of any type. Maintenance disables the frontend.
func NewTicket(id, kind, node string, disableFrontend bool) Ticket {
	return Ticket{ID: id, Type: kind, NodeID: node, Parameters: map[string]string{
		"disableFrontend": strconv.FormatBool(disableFrontend), "lastAttachedBy": "",
	}}
}

// AddTicket writes a ticket directly. Only the webhooks stand in its way.
func (l *Longhorn) AddTicket(ctx context.Context, volume string, ticket Ticket) error {
	return l.editTickets(ctx, volume, func(tickets map[string]Ticket) {
		ticket.Generation = tickets[ticket.ID].Generation
		tickets[ticket.ID] = ticket
	})
}

// RemoveTicket removes a ticket directly.
func (l *Longhorn) RemoveTicket(ctx context.Context, volume, id string) error {
	return l.editTickets(ctx, volume, func(tickets map[string]Ticket) { delete(tickets, id) })
}

func (l *Longhorn) editTickets(ctx context.Context, volume string, edit func(map[string]Ticket)) error {
	for {
		seen, err := l.attachments.readOne(ctx, volume)
		if err != nil {
			return err
		}
		if seen == nil {
			return apierrors.NewNotFound(Attachments.GroupResource(), volume)
		}
		spec := AttachmentSpec{Volume: seen.Spec.Volume, Tickets: map[string]Ticket{}}
		maps.Copy(spec.Tickets, seen.Spec.Tickets)
		edit(spec.Tickets)
		if _, err := l.attachments.setSpec(ctx, seen, spec); !apierrors.IsConflict(err) {
			return err
		}
	}
}
