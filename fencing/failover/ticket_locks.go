package failover

import (
	"context"

	storagev1 "k8s.io/api/storage/v1"

	"github.com/belay-k8s/belay/internal/kube"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/volume/longhorn"
)

// ticketLocks returns the handles of the volumes that are locked on the node.
func ticketLocks(node string, objects []*storagev1.VolumeAttachment) (handles []string) {
	for _, object := range objects {
		if lock, locked := lh.LockIn(object); locked && lock.Node == node {
			handles = append(handles, lock.Volume)
		}
	}
	return handles
}

// unlockTickets releases the locks of a process that died while it removed a ticket.
func (p *plan) unlockTickets(s snapshot) {
	for _, handle := range s.remains.ticketLocks {
		p.add(write{verb: unlockTicket, object: kube.Attachments.Ref("", longhorn.TicketID(handle, s.name)), handle: handle})
	}
}

// unlockTicket fails unless the lock has gone, since later writes count on that.
func (a *acting) unlockTicket(ctx context.Context, handle string) (made bool, err error) {
	progress, err := a.longhorn.Unlock(ctx, handle, a.name)
	switch {
	case err != nil || progress.Done:
		return len(progress.Actions) > 0, err
	case len(progress.Blockers) > 0:
		return false, blocked{progress.Blockers[0]}
	}
	return false, errChanged
}
