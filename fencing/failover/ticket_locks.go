package failover

import (
	"context"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
)

// unlockTickets releases the locks of a process that died while it removed a ticket.
func (p *plan) unlockTickets(s snapshot) {
	for _, handle := range s.remains.ticketLocks {
		p.add(write{verb: unlockTicket, object: kube.Attachments.Ref("", longhorn.TicketID(handle, s.name)), handle: handle})
	}
}

// unlockTicket fails unless the lock has gone, since later writes count on that.
func (a *executor) unlockTicket(ctx context.Context, handle string) (made bool, err error) {
	progress, err := a.longhorn.Unlock(ctx, handle, a.name)
	switch {
	case err != nil || progress.Done:
		return len(progress.Actions) > 0, err
	case len(progress.Blockers) > 0:
		return false, blocked{progress.Blockers[0]}
	}
	return false, kube.ErrChanged
}
