package migration

import (
	"context"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// observeLocks finds the locks that a ticket's removal has left. They can be on a
// node that is no longer known to be the loser's, or that a successor now waits for.
func (p *pass) observeLocks(ctx context.Context) error {
	for _, d := range p.disks {
		if d.longhorn == nil {
			continue
		}
		for _, node := range kubevirt.SortedNames(append(append(d.nodes(), d.longhorn.Published()...), d.longhorn.LastLocked)) {
			on, read := d.placements[node]
			if !read && node != p.host() {
				found, err := p.volumes.PodsOnly().Attachments(ctx, node, d.Volume)
				if err != nil {
					return err
				}
				on.Attachment = found[0]
			}
			if on.Locked {
				p.locks = append(p.locks, on.Attachment)
			}
		}
	}
	return nil
}

// unlock plans the release of locks, which is safe wherever the guest is.
func (st *rolePlan) unlock(locks []volume.Attachment) {
	for _, a := range locks {
		action := belay.Action{Verb: "unlock", Object: a.Ref(), Detail: "left on node " + a.Node}
		st.writes = append(st.writes, write{Action: action, lock: &a})
		st.blockers = append(st.blockers, a.Blockers()...)
	}
}
