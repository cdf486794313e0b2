package explain

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

const deleting = "being deleted"

// volumeTree draws a report from the highest layer that it has.
func (s *snapshot) volumeTree(r volume.Report, blockers []belay.Blocker) *Tree {
	top := &Tree{}
	parent := top
	if claim := r.Claim; claim.State != "" {
		parent = parent.add(kube.Claims.Ref(claim.Namespace, claim.Name), string(claim.State),
			when(claim.Object != nil && claim.Object.DeletionTimestamp != nil, deleting))
		addUsers(parent, r.Users)
	}
	if v := r.Volume; v.PV != "" {
		parent = parent.add(kube.Volumes.Ref("", v.PV), when(r.PVMissing, "missing"), v.Driver, when(v.Handle != "" && v.Handle != v.PV, "handle "+v.Handle))
		if r.Claim.State == "" {
			addUsers(parent, r.Users)
		}
	}
	for _, a := range r.Attachments {
		if a.Object != nil {
			parent.add(a.Ref(), on(a.Node), when(a.Object.Status.Attached, "attached"), when(a.InUse, "in use"), when(a.Deleting(), deleting),
				when(a.NodeGone, "node gone"), when(!a.NodeReady && !a.NodeGone, "node not Ready"), when(a.Fenced, "node fenced"))
		}
	}
	if state, isLonghorn := r.Backend.(longhorn.State); isLonghorn {
		addLonghorn(parent, state)
	} else if r.Backend != nil {
		parent.add(r.Backend.Ref())
	}
	if len(top.Children) == 0 {
		// Only belay's lock is left of the volume.
		top.add(r.Attachments[0].Ref(), on(r.Attachments[0].Node))
	}
	tree := top.Children[0]
	tree.place(blockers)
	causes := slices.Concat(s.serviceCauses(r), s.resizeCauses(r))
	if r.Claim.State == volume.ClaimUnbound {
		causes = s.unboundCauses(r)
	}
	for _, a := range r.Attachments {
		switch {
		case len(r.BlockersOn(a.Node)) == 0 || !s.seesUsers(r):
		case len(a.Pods) > 0 && !a.Leaving:
			causes = append(causes, s.arrivalCauses(r, a.Node)...)
		default:
			causes = append(causes, s.departureCauses(r, a.Node)...)
		}
	}
	tree.explain(s, causes)
	return tree
}

func addUsers(parent *Tree, users []volume.User) {
	for _, user := range users {
		parent.add(user.Pod, on(user.Node), when(user.Node == "", "not scheduled"), when(user.Stopped, "finished"))
	}
}

func addLonghorn(parent *Tree, s longhorn.State) {
	tree := parent.add(s.Ref(), s.Phase, on(s.CurrentNode), s.Robustness,
		when(s.MigrationNode != "", "migrating to "+s.MigrationNode), when(s.Deleting, deleting))
	if len(s.Tickets) > 0 {
		tickets := tree.add(lh.Attachments.Ref(s.Namespace, s.Name))
		for _, t := range s.Tickets {
			tickets.add(belay.Ref{Kind: "Ticket", Name: t.ID}, t.Type, on(t.Node), when(t.Withdrawn, "withdrawn"),
				when(t.Satisfied, "satisfied"), when(!t.Satisfied && !t.Withdrawn, "not satisfied"))
		}
	}
	engines := map[string]*Tree{}
	for _, e := range s.Engines {
		engines[e.Name] = tree.add(lh.Engines.Ref(s.Namespace, e.Name), e.Phase, on(e.Node), when(!e.Active, "inactive"), when(e.Deleting, deleting))
	}
	for _, f := range s.Frontends {
		tree.add(lh.Frontends.Ref(s.Namespace, f.Name), f.Phase, on(f.Node), when(!f.Active, "inactive"), when(f.Deleting, deleting))
	}
	for _, r := range s.Replicas {
		owner := engines[r.Engine]
		if owner == nil {
			owner = tree
		}
		owner.add(lh.Replicas.Ref(s.Namespace, r.Name), on(r.Node), when(!r.Active, "inactive"), when(r.Rebuilding, "rebuilding"), when(r.Deleting, deleting))
	}
}

func nodeStatus(node *corev1.Node) string {
	switch {
	case node == nil:
		return "gone"
	case kube.NodeReady(node):
		return phrase("Ready", when(node.Spec.Unschedulable, "cordoned"))
	}
	return phrase("not Ready", when(node.Spec.Unschedulable, "cordoned"))
}
