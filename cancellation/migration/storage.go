package migration

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
)

// decideStorage plans for the losing side's attachments and tickets, once its
// pods have stopped.
func decideStorage(p *plan, s *snapshot, at guest.Place) {
	st := &p.storage
	if !s.storageMayStart(at) {
		return
	}
	for _, claim := range guest.Unmounted(s.vmi, s.pods) {
		st.blockers = append(st.blockers, guest.DiskUnmounted(s.subject.Namespace, claim, s.host()))
	}
	next, moved := s.successor(at)
	if s.facts.crossCluster || len(s.facts.claims) == 0 {
		st.done = len(st.blockers) == 0
		return
	}
	if !s.disksRead {
		p.needsDisks = true
		return
	}
	if moved || len(s.locks) > 0 {
		st.unlock(s.locks)
		st.done, p.leftovers = len(st.blockers) == 0, p.leftovers || len(s.locks) > 0
		return
	}
	for _, d := range s.disks {
		var clean bool
		earlier := st.writes
		if at == guest.Ended {
			clean = st.releaseBoth(s, d)
		} else {
			clean = st.releaseLoser(s, at, d, next != belay.Ref{})
		}
		// While the VMI exists, a claim that only the token names is verified and no more.
		if s.vmi != nil && at != guest.Ended && !slices.Contains(s.liveClaims(), d.Claim.Name) {
			st.writes = earlier
		}
		p.leftovers = p.leftovers || !clean
	}
	st.done = len(st.blockers) == 0
}

// storageMayStart lets a VMI that has ended keep its source pod on a fenced node:
// that pod goes only after the target has been released.
func (s *snapshot) storageMayStart(at guest.Place) bool {
	if at != guest.OnTarget && at != guest.Ended && (at != guest.OnSource || !s.ending()) {
		return false
	}
	return !slices.ContainsFunc(s.guest().LosingPods(), func(pod *corev1.Pod) bool {
		return at != guest.Ended || s.ours(pod) || !s.nodes[pod.Spec.NodeName].fenced
	})
}

// releaseLoser frees the disk from the losing side, and verifies that the
// survivor has it alone unless another migration has followed. It reports whether
// the losing side is clean.
func (st *rolePlan) releaseLoser(s *snapshot, at guest.Place, d disk, followed bool) bool {
	clean, shared := true, false
	for _, node := range d.nodes() {
		// Even an abort may have to commit: Longhorn can still be at the migration before.
		intent := handOver(d, node, s.host())
		if intent == longhorn.Detach && at != guest.OnTarget && s.survivorUses(d) && (d.longhorn == nil || !d.longhorn.Shared) {
			intent = longhorn.RollBack
		}
		if intent == longhorn.Commit && !s.nodes[s.host()].ready {
			st.block(ReasonGuestUnlocated, kube.Nodes.Ref("", s.host()), s.orFailOver(s.host(), bringBack),
				"The guest's node is not Ready, so Longhorn would detach the disk there instead of handing it over from node %s.", node)
			intent = longhorn.Detach
		}
		clean = st.release(d, node, intent) && clean
		shared = shared || d.placements[node].taken
	}
	if clean && d.longhorn != nil && s.survivorUses(d) && !shared && !followed {
		st.blockers = append(st.blockers, d.longhorn.AttachedOnlyTo(s.host())...)
	}
	return clean
}

// handOver returns the most that may be done to a node which the guest has left or
// never needed: the disk may pass to the guest's node, and to no other.
func handOver(d disk, node, host string) longhorn.Effect {
	if d.longhorn == nil {
		return longhorn.Detach
	}
	if slices.Equal(d.longhorn.HandsOverTo(node), []string{host}) && d.longhorn.HasTicket(host) {
		return longhorn.Commit
	}
	return longhorn.Detach
}

// releaseBoth frees the disk of a VMI that has ended: the target, then what is
// left of the migration, and only then the source. Both at once would commit.
func (st *rolePlan) releaseBoth(s *snapshot, d disk) bool {
	clean := true
	for _, node := range d.nodes() {
		if node != s.facts.source {
			clean = st.release(d, node, longhorn.Detach) && clean
		}
	}
	if !clean {
		return false
	}
	if d.longhorn != nil && !d.taken() {
		if left := d.longhorn.NoMigration(); len(left) > 0 {
			st.blockers = append(st.blockers, left...)
			return false
		}
	}
	return st.release(d, s.facts.source, longhorn.Detach)
}

// targetReleased reports whether the source of a VMI that has ended may go.
func (s *snapshot) targetReleased() bool {
	if s.newVMI != nil || len(s.facts.claims) == 0 {
		return true // No disk is this migration's to put in order.
	}
	return s.disksRead && !slices.ContainsFunc(s.disks, func(d disk) bool {
		return d.longhorn != nil && (d.longhorn.HasTicket(s.facts.target) || len(d.longhorn.NoMigration()) > 0)
	})
}

// release plans for one disk on one losing node, and reports whether it has left.
// Kubernetes detaches by itself unless the node is dead, and Longhorn follows
// unless the ticket was orphaned.
func (st *rolePlan) release(d disk, node string, intent longhorn.Effect) bool {
	on, read := d.placements[node]
	if !read || on.taken {
		return true
	}
	blockers := on.Blockers()
	var removal []belay.Action
	var refusal []belay.Blocker
	if d.longhorn != nil {
		removal, refusal = d.longhorn.PlanRemoval(node, intent)
		if len(blockers) == 0 || on.Deleting() {
			blockers = append(blockers, d.longhorn.Detached(node)...)
		}
	}
	switch {
	case len(blockers) == 0:
		return true
	case !on.Unused():
		if on.Object == nil && len(on.Pods) == 0 && !on.NodeReady && len(removal)+len(refusal) > 0 {
			blockers = append(blockers, fencingRequired(node))
		}
	case on.Object != nil && (on.Deleting() || !on.Fenced):
	case len(refusal) > 0:
		blockers = append(blockers, refusal...)
	case on.Object != nil:
		action := belay.Action{Verb: "delete", Object: on.Ref(), Detail: "its node is fenced, and no pod wants it"}
		st.writes = append(st.writes, write{Action: action, attachment: on.Object, fenced: node})
	case len(removal) > 0:
		w := write{Action: removal[0], ticket: &ticket{volume: *d.longhorn, node: node, intent: intent}}
		if on.Fenced {
			w.fenced = node
		}
		st.writes = append(st.writes, w)
	}
	st.blockers = append(st.blockers, blockers...)
	return false
}

// survivorUses is false for a disk that only the loser had, such as the target's
// own copy of the persistent state.
func (s *snapshot) survivorUses(d disk) bool {
	return slices.Contains(guest.Hotplugged(s.vmi), d.Claim.Name) || len(s.running(func(pod *corev1.Pod) bool {
		return pod.Spec.NodeName == s.host() && slices.Contains(kube.PodClaims(pod), d.Claim.Name)
	})) > 0
}

func (d disk) nodes() []string {
	nodes := make([]string, 0, len(d.placements))
	for node := range d.placements {
		nodes = append(nodes, node)
	}
	slices.Sort(nodes)
	return nodes
}

func (d disk) taken() bool {
	return slices.ContainsFunc(d.nodes(), func(node string) bool { return d.placements[node].taken })
}
