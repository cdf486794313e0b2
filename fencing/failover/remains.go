package failover

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

// remains is what is bound to a node.
type remains struct {
	pods        []*corev1.Pod
	attachments []volume.Attachment
	tickets     []ticket
	// ticketLocks are what the removal of a ticket has left, by volume handle.
	ticketLocks []string
	// handovers are the Longhorn volumes that still count as the node's, though a
	// migration's engine serves them elsewhere.
	handovers []belay.Ref
}

// ticket is a CSI ticket for the node in a Longhorn volume's spec. Its ID is
// the name of the VolumeAttachment that made it.
type ticket struct {
	id     string
	object belay.Ref
}

// began is when the release began, as far as that is known, by the API server's clock.
func (s snapshot) began() time.Time {
	switch {
	case s.evidence != nil:
		return s.evidence.Time
	case s.stored != nil:
		return s.stored.CreationTimestamp.Time
	}
	return time.Time{}
}

// stale returns the attachments and tickets that no pod on the node wants. Those
// made since the release began are left to Kubernetes: a tenant can make any number.
func (s snapshot) stale() (attachments []volume.Attachment, tickets []ticket) {
	passed, began := map[string]bool{}, s.began()
	for _, a := range s.remains.attachments {
		if len(a.Pods) > 0 || !began.IsZero() && a.Object.CreationTimestamp.After(began) {
			passed[a.Object.Name] = true
		} else {
			attachments = append(attachments, a)
		}
	}
	for _, t := range s.remains.tickets {
		if !passed[t.id] {
			tickets = append(tickets, t)
		}
	}
	return attachments, tickets
}

func (r remains) orphaned(t ticket) bool {
	return !slices.ContainsFunc(r.attachments, func(a volume.Attachment) bool { return a.Object.Name == t.id })
}

// staleBlockers says what keeps each stale attachment and ticket.
func (s snapshot) staleBlockers() []belay.Blocker {
	var blockers []belay.Blocker
	attachments, tickets := s.stale()
	for _, a := range attachments {
		blockers = append(blockers, a.Blockers()...)
	}
	for _, t := range tickets {
		if s.remains.orphaned(t) {
			blockers = append(blockers, belay.Blocker{
				Reason: longhorn.ReasonTicketRemains, Object: t.object,
				Message: fmt.Sprintf("Ticket %s for node %s has no VolumeAttachment.", t.id, s.name),
				Remedy:  "Check Longhorn's managers, or sweep orphaned tickets.",
			})
		}
	}
	return blockers
}
