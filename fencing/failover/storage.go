package failover

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/storagefence"
)

// storageTaint keeps new pods off a node whose boot is fenced at the storage. The
// out-of-service taint would not do: under it Kubernetes releases every volume, covered
// or not, and Harvester strips it from a node that is Ready.
var storageTaint = corev1.Taint{Key: "fencing.harvesterhci.io/storage-fenced", Effect: corev1.TaintEffectNoSchedule}

// withdrawAfter is twice the time that a confirmed write has to land.
const withdrawAfter = 20 * time.Second

func isStorageTaint(t corev1.Taint) bool { return t.MatchTaint(&storageTaint) }

func hasStorageTaint(node *corev1.Node) bool {
	return node != nil && slices.ContainsFunc(node.Spec.Taints, isStorageTaint)
}

// storage is what a step saw of a node's fence at the storage. That outlasts outages, so
// it is tended in every phase.
type storage struct {
	// fence is nil if there is none, or if err is set.
	fence  *storagefence.Fence
	stored *corev1.ConfigMap
	err    error
	// mayBeEmptied means that err hides whether the fence has emptied the node.
	mayBeEmptied bool
	// steps are by workload and volume. A workload that needs none has nil.
	steps [][]storagefence.Step
	users []user
	// attached are the names of the node's VolumeAttachments.
	attached map[string]bool
	// offers are by PersistentVolume, and read once the guards agree.
	offers map[string]storagefence.Offer
	unread []belay.Blocker
	// lapsedFor is how long lapsed has been seen to hold.
	lapsedFor time.Duration
	// copyDue means that a healthy node's addresses are to be copied.
	copyDue bool
}

func uniqueName(v storagefence.Volume) corev1.UniqueVolumeName {
	return kube.UniqueVolumeName(v.Driver, v.Handle)
}

func begun(steps []storagefence.Step) bool {
	return slices.ContainsFunc(steps, func(step storagefence.Step) bool { return step.Stage != storagefence.Untouched })
}

// mayBegin reports whether the node is still as the guards found it.
func (s snapshot) mayBegin(w storagefence.Workload) bool {
	return s.node != nil && s.evidence == nil && w.Outage == s.outage && !abortAsked(s.node)
}

// lapsed reports whether a workload's fence has not begun, and no longer may. The node
// selector does not count: the controllers whose node it is may be about to begin.
func (st storage) lapsed(pol policy, s snapshot) bool {
	excluded := s.node != nil && pol.selects(s.node) && pol.excluded(s.node) != ""
	for i, steps := range st.steps {
		if steps != nil && !begun(steps) && (excluded || !s.mayBegin(st.fence.Workloads[i])) {
			return true
		}
	}
	return false
}

// unbegun reports whether a workload awaits its first write, which the guards must allow.
func (st storage) unbegun() bool {
	return slices.ContainsFunc(st.steps, func(steps []storagefence.Step) bool { return steps != nil && !begun(steps) })
}

// busy reports whether workloads of the present outage have yet to leave.
func (s snapshot) busy() bool {
	return s.storage.fence != nil && slices.ContainsFunc(s.storage.fence.Workloads, func(w storagefence.Workload) bool { return !w.Released && w.Outage == s.outage })
}

// emptied reports whether the fence has taken every workload off the node.
func (s snapshot) emptied() bool {
	fence := s.storage.fence
	return fence != nil && !fence.Ended(s.node) && len(s.storage.unfenced()) == 0 &&
		!slices.ContainsFunc(fence.Workloads, func(w storagefence.Workload) bool { return !w.Released })
}

// unfenced returns the groups of which the fence has no pod.
func (st storage) unfenced() [][]user {
	noted := map[types.UID]bool{}
	if st.fence != nil {
		for _, w := range st.fence.Workloads {
			for _, uid := range w.Pods {
				noted[uid] = true
			}
		}
	}
	return slices.DeleteFunc(sharing(st.users), func(group []user) bool {
		return slices.ContainsFunc(group, func(u user) bool { return noted[u.pod.UID] })
	})
}

// tendStorage takes the node's fence a step forward. Each write rests on what was read,
// and not on an earlier write of the plan, so none need hold up another.
func (p *plan) tendStorage(pol policy, s snapshot) {
	st := s.storage
	if st.copyDue {
		p.add(write{verb: copyAddresses, optional: true})
	}
	switch {
	case st.err != nil:
		p.blockers = append(p.blockers, storageUnreadable(s.ref(), st.err))
		return
	case st.fence == nil:
		if hasStorageTaint(s.node) {
			p.add(write{verb: removeStorageTaint, optional: true, detail: storageTaint.ToString()})
		}
		return
	case s.node != nil && !hasStorageTaint(s.node):
		p.add(write{verb: addStorageTaint, optional: true, detail: storageTaint.ToString()})
		return
	}
	next, ended := *st.fence, st.fence.Ended(s.node)
	next.Workloads = nil
	for i, w := range st.fence.Workloads {
		if kept := p.tendWorkload(pol, s, &w, st.steps[i], ended); kept {
			next.Workloads = append(next.Workloads, w)
		}
	}
	if j := s.journal; len(p.released) > 0 && s.phase(pol) == phaseFence && j.Outage == s.outage {
		// What is to be verified is noted before its pod goes.
		later := p.writes
		p.writes = nil
		j.addWorkloads(p.released)
		p.noteIfAble(j, "its volumes are fenced")
		p.writes = append(p.writes, later...)
	}
	if p.fenceChanges = !reflect.DeepEqual(next, *st.fence); p.fenceChanges {
		p.add(write{verb: saveFence, optional: true, fence: next})
	}
	if len(p.unmounted) > 0 {
		p.add(write{verb: markUnmounted, optional: true, unmounted: p.unmounted, detail: fmt.Sprint(len(p.unmounted), " fenced volumes")})
	}
	if !ended && s.alive(pol) && len(st.fence.Workloads) > 0 && !st.lapsed(pol, s) {
		p.blockers = append(p.blockers, st.fence.RebootRequired())
	}
}

// tendWorkload notes in w what has been seen, and reports whether the fence must keep it.
func (p *plan) tendWorkload(pol policy, s snapshot, w *storagefence.Workload, steps []storagefence.Step, ended bool) (kept bool) {
	if steps == nil {
		return true
	}
	if !begun(steps) && (!s.mayBegin(*w) || pol.excluded(s.node) != "") {
		// Another process may have its first write on the way.
		p.block(ReasonStorageFencePending, "Wait a moment.", "A fence at the storage was decided on, and is not begun: the node has come back, or is excluded.")
		if s.storage.lapsedFor < withdrawAfter {
			return true
		}
		for _, step := range steps {
			if step.Undo != nil {
				kept = true
				p.add(write{verb: fenceVolume, optional: true, backend: step.Undo})
			}
		}
		return kept
	}
	if !begun(steps) {
		// The guards agreed when the fence was stored, which may be long ago.
		if guards := pol.storageGuards(s); len(guards) > 0 || len(s.peers) == 0 {
			p.blockers = append(p.blockers, guards...)
			return true
		}
	}
	w.Volumes = slices.Clone(w.Volumes)
	var held []storagefence.Volume
	settled := true
	for i, step := range steps {
		v := &w.Volumes[i]
		v.Proven, v.Unfenced = v.Proven || step.Stage == storagefence.Proven, v.Unfenced || step.Stage == storagefence.Unfenced
		if step.Stage == storagefence.Holds {
			held = append(held, *v)
		} else if !ended || step.Stage != storagefence.Untouched && step.Stage != storagefence.Lifted {
			settled = false
		}
		if step.Blocker != nil {
			p.blockers = append(p.blockers, *step.Blocker)
		}
		if step.Write != nil && !slices.ContainsFunc(p.writes, func(other write) bool { return other.action() == step.Write.Action }) {
			p.add(write{verb: fenceVolume, optional: true, backend: step.Write, first: !begun(steps)})
		}
	}
	if !settled {
		return true
	}
	// After a reboot, only the pods whose volumes were taken from them must still go.
	if !w.Released && len(held) > 0 {
		w.Released = p.releaseWorkload(s, *w, held, ended)
		return true
	}
	return !ended
}

// releaseWorkload reports whether the pods and attachments have left the node.
func (p *plan) releaseWorkload(s snapshot, w storagefence.Workload, held []storagefence.Volume, ended bool) (left bool) {
	left = true
	for _, u := range s.storage.users {
		if !slices.Contains(w.Pods, u.pod.UID) {
			continue
		}
		left = false
		switch uncovered := u.uncovered(held); {
		case uncovered != "" && !ended:
			p.blockers = append(p.blockers, u.stays(s.name, "%s is not covered by the fence", uncovered))
		case heldByFinalizer(u.pod) || ended && u.pod.DeletionTimestamp != nil:
			p.blockers = append(p.blockers, s.podRemains(u.pod))
		case ended:
			// The evidence has ended with the boot, so its kubelet must see that it stops.
			p.add(write{verb: stopFencedPod, optional: true, pod: u.pod, detail: "its volumes are fenced"})
		default:
			p.released = append(p.released, u.pod)
			p.add(write{verb: releaseFencedPod, optional: true, pod: u.pod, volumes: held, detail: "its volumes are fenced"})
		}
	}
	if !left {
		return false
	}
	for _, v := range held {
		name := kube.AttachmentName(v.Driver, v.Handle, s.name)
		if !s.storage.attached[name] {
			continue
		}
		if left = false; !ended && !kube.NodeReady(s.node) && kube.InUseOn(v.Driver, v.Handle, s.node) {
			p.unmounted = append(p.unmounted, uniqueName(v))
		}
		p.blockers = append(p.blockers, belay.Blocker{
			Reason: ReasonStorageFencePending, Object: kube.Attachments.Ref("", name),
			Message: fmt.Sprintf("Volume %s is fenced, and Kubernetes has yet to detach it from node %s.", v.PV, s.name),
			Remedy:  "Wait a moment. If it lasts, check the driver's attacher, and that no new pod on the node wants the volume.",
		})
	}
	return left
}

// withStorage joins what the fence needs to what the node's phase needs.
func (p *plan) withStorage(s snapshot, tended plan) {
	if s.evidence == nil {
		p.writes = append(tended.writes, p.writes...)
	} else if p.writes = append(p.writes, tended.writes...); p.done {
		// Evidence that the node has stopped releases more, and waits for nothing here.
		tended.blockers = nil
	}
	wait := pace(attachPoll, max(s.silentFor-time.Minute, s.backFor))
	switch {
	case slices.ContainsFunc(tended.writes, func(w write) bool { return w.verb != copyAddresses }):
		p.retry, wait = wait, soon
	case len(tended.blockers) == 0:
		return
	case tended.blockers[0].Reason == ReasonRebootRequired:
		// The Node changes when it has.
		wait = lockRenewal
	}
	p.blockers, p.done, p.wait = engine.Distinct(tended.blockers, p.blockers), false, min(cmp.Or(p.wait, wait), wait)
}

// finishStorage verifies the workloads that a fence has released, once none is left on
// the node, and reports whether the machine is to be left alone.
func (p *plan) finishStorage(s snapshot) bool {
	j := s.journal
	switch {
	case j.Outage != s.outage:
		return false
	case s.storage.err != nil:
		// A failed read is no reason to power off a machine that would be left alone.
		return j.Verified || s.storage.mayBeEmptied || s.emptied()
	case !s.emptied():
		return false
	}
	if !j.Verified {
		if s.placement == nil {
			return false
		}
		if p.blockers = s.placement.blockers(s.name, j.Workloads); len(p.blockers) > 0 {
			p.wait = pace(attachPoll, s.silentFor-time.Minute)
			return true
		}
		j.Verified = true
		p.note(j, "the workloads have their volumes elsewhere")
	}
	p.settle(&j, cancellation.Completed, "node "+s.name+" is fenced at the storage")
	p.blockers, p.done, p.wait = nil, true, lockRenewal
	return true
}

func storageUnreadable(node belay.Ref, err error) belay.Blocker {
	if blocker, lasting := kube.BlockerFor(err); lasting {
		return blocker
	}
	return belay.Blocker{
		Reason: ReasonStorageFencePending, Object: node,
		Message: fmt.Sprintf("What a fence at the storage needs cannot be read: %v.", err), Remedy: "Wait a moment. If it lasts, check the API server and the backend's CRDs.",
	}
}
