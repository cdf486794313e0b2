package migration

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// plan is what remains to be done about a migration whose token has a verdict.
type plan struct {
	compute, storage rolePlan
	// needsDisks asks for a snapshot with the disks, and another plan.
	needsDisks bool
	// leftovers means that the migration itself has left something behind, as
	// opposed to a volume being unwell.
	leftovers bool
	// late are the other participants that the outcome waits for.
	late []belay.Blocker
	// outcome is set once everything has been verified.
	outcome cancellation.Outcome
	note    string
}

// rolePlan is one role's part of a plan. Its blockers do not assume that the writes
// will be made: that role may not be running.
type rolePlan struct {
	writes   []write
	blockers []belay.Blocker
	done     bool
}

// write is one destructive request, with the object as it was judged. Exactly
// one of the pointers is set.
type write struct {
	belay.Action
	migration  *kubevirt.Migration
	pod        *corev1.Pod
	attachment *storagev1.VolumeAttachment
	ticket     *ticket
	lock       *volume.Attachment
	vmi        *kubevirt.VMI
	// barred means that the write sets the VMI's bar, or that the pod's deletion rests on it.
	barred bool
	// fenced is the node whose evidence the write rests on, if any.
	fenced string
}

// ticket is a node's CSI ticket, and the most that removing it may do.
type ticket struct {
	volume longhorn.State
	node   string
	intent longhorn.Effect
}

func (st *rolePlan) block(reason belay.Reason, object belay.Ref, remedy, format string, args ...any) {
	st.blockers = append(st.blockers, belay.Blocker{Reason: reason, Object: object, Message: fmt.Sprintf(format, args...), Remedy: remedy})
}

// decide is pure, and is the only source of destructive writes.
func decide(s *snapshot) plan {
	var p plan
	if s.token.State == cancellation.Active {
		return p
	}
	at := s.locate()
	if s.spared(at) {
		p.compute.blockers = []belay.Blocker{s.sparedBlocker(s.token.Cause.Reason)}
		return p
	}
	decideCompute(&p, s, at)
	decideStorage(&p, s, at)
	p.compute.await(s.late(stageCompute))
	p.storage.await(s.late(stageStorage))
	p.late = s.late(stageOwner)
	if !p.compute.done || !p.storage.done || len(p.late) > 0 {
		return p
	}
	p.outcome = map[guest.Place]cancellation.Outcome{guest.OnSource: cancellation.Aborted, guest.OnTarget: cancellation.Migrated, guest.Ended: cancellation.Lost}[at]
	if at == guest.OnSource && s.untraced() {
		p.outcome, p.note = superseded, "the guest has moved since, and nothing shows whether this migration moved it"
	} else if next, _ := s.successor(at); s.facts.crossCluster && at != guest.OnTarget {
		p.note = "check that its other half has gone, and delete the receiving VM and its disks"
	} else if next != (belay.Ref{}) && !s.facts.crossCluster {
		p.note = fmt.Sprintf("%s has taken over the volumes, so their state is its to verify", next)
	} else if at == guest.Ended && s.facts.switched {
		p.note = "the guest had switched to the target before its VMI ended"
	}
	return p
}

// await holds a stage back for the participants that come before it.
func (st *rolePlan) await(late []belay.Blocker) {
	if len(late) > 0 && !st.done {
		*st = rolePlan{blockers: slices.Concat(late, st.blockers)}
	}
}

// late leaves out the roles, whose work is checked in the cluster. After a commit
// nobody is late: the other participants' contexts end only when it settles.
func (s *snapshot) late(rolePlan int) []belay.Blocker {
	if s.token.State != cancellation.Cancelled {
		return nil
	}
	token := s.token
	token.Participants = slices.DeleteFunc(slices.Clone(token.Participants), func(report cancellation.Report) bool {
		_, isRole := stages[Role(report.Name)]
		return isRole
	})
	return token.Late(rolePlan)
}

// created is when the write's object was made, or zero if it does not say.
func (w write) created() time.Time {
	switch {
	case w.pod != nil:
		return w.pod.CreationTimestamp.Time
	case w.attachment != nil:
		return w.attachment.CreationTimestamp.Time
	}
	return time.Time{}
}
