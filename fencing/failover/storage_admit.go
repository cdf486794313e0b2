package failover

import (
	"encoding/json"
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/storagefence"
)

// maxFenceBytes leaves room in the fence's ConfigMap for what is noted later.
const maxFenceBytes = 768 << 10

// storageTurn reports whether the power sources have had their chance. Only they stop the machine.
func (p policy) storageTurn(s snapshot) bool {
	if !p.fencesStorage() {
		return false
	}
	if s.journal.Exhausted {
		return true
	}
	for _, i := range p.usable(s) {
		if r := s.readings[i]; r.err == nil && p.PowerOff || r.err != nil && !r.lost {
			return false
		}
	}
	return true
}

// storageGuards are those of a power-off. The grace runs from when the Lease turned late,
// unless a source shows that the machine has power.
func (p policy) storageGuards(s snapshot) []belay.Blocker {
	if !kube.NodeReady(s.node) && !slices.ContainsFunc(s.readings, reading.on) {
		s.unreadyFor = max(s.unreadyFor, s.silentFor-p.LookAfter)
	}
	return p.guards(s)
}

// seekStorageFence adds to the node's fence each workload that can be fenced whole, and
// reports whether there was one. Nothing reaches a backend until that is stored.
func (p *plan) seekStorageFence(pol policy, s snapshot, j journal) bool {
	if guards := pol.storageGuards(s); len(guards) > 0 {
		p.blockers = append(p.blockers, guards...)
		return false
	}
	st, fence := s.storage, storagefence.New(s.node)
	if st.fence != nil {
		fence = *st.fence
	}
	switch {
	case st.err != nil || p.fenceChanges || st.lapsed(pol, s) || fence.Ended(s.node):
		// An unfencing that is under way would undo a new fence.
		return false
	case fence.Replaced(s.node):
		p.block(belay.ReasonFencingRequired, remedyAttest, "The node's fence at the storage is that of an earlier machine of the same name.")
		return false
	case fence.BootID == "":
		p.block(belay.ReasonFencingRequired, remedyAttest, "The node reports no boot ID, so a fence at the storage could never end.")
		return false
	case len(st.unfenced()) == 0 && st.fence == nil:
		p.block(belay.ReasonFencingRequired, remedyAttest, "The node is not Ready and may still run. It has no workload that a fence at the storage could move.")
		return false
	}
	p.blockers = append(p.blockers, st.unread...)
	before, size := len(fence.Workloads), sizeOf(fence)
	for _, group := range st.unfenced() {
		w, refusals := st.admit(s, group)
		if len(refusals) == 0 && size+sizeOf(w) > maxFenceBytes {
			refusals = append(refusals, group[0].stays(s.name, "the node has too many volumes to note them all"))
		}
		if p.blockers = append(p.blockers, refusals...); len(refusals) == 0 {
			fence.Workloads, size = append(slices.Clip(fence.Workloads), w), size+sizeOf(w)
		}
	}
	if len(fence.Workloads) == before {
		return false
	}
	p.add(write{verb: takeLocks})
	if s.token.State != cancellation.Committed {
		p.add(write{verb: commitToken, token: j.Token, detail: "the node is being fenced at the storage"})
	}
	p.add(write{verb: beginFence, fence: fence})
	if len(j.Attempts) == 0 {
		// The machine stays up, so another tool is welcome to power it off.
		p.add(write{verb: releaseLocks})
	}
	p.wait = soon
	return true
}

func sizeOf(stored any) int {
	text, _ := json.Marshal(stored) // Strings cannot fail.
	return len(text)
}

// admit returns a group as a workload, or else what keeps it on the node. A volume that
// is only read goes along if it can, so that it too leaves the node.
func (st storage) admit(s snapshot, group []user) (w storagefence.Workload, refusals []belay.Blocker) {
	w.Outage = s.outage
	for _, u := range group {
		if w.Pods = append(w.Pods, u.pod.UID); usualFate(u.pod) != deleteNow {
			refusals = append(refusals, u.stays(s.name, "it belongs to the node or tolerates its being out of service, and keeps its volumes there"))
		}
		for _, d := range u.disks {
			offer := storagefence.Offer{Refusal: "no storage fence is set for its kind"}
			if d.pv != nil {
				if offered, ok := st.offers[d.pv.Name]; ok {
					offer = offered
				}
			}
			switch {
			case offer.Refusal != "" && !d.readOnly:
				refusals = append(refusals, u.stays(s.name, "%s cannot be fenced, as %s", d.name, offer.Refusal))
			case offer.Refusal == "" && !covers(w.Volumes, d):
				w.Volumes = append(w.Volumes, offer.Volume)
			}
		}
	}
	if len(refusals)+len(w.Volumes) == 0 {
		refusals = append(refusals, group[0].stays(s.name, "it has no volume that a fence could cover"))
	}
	return w, refusals
}

// uncovered names a disk that the pod can write to, and that is not among the volumes.
func (u user) uncovered(volumes []storagefence.Volume) string {
	for _, d := range u.disks {
		if !d.readOnly && !covers(volumes, d) {
			return d.name
		}
	}
	return ""
}

func covers(volumes []storagefence.Volume, d disk) bool {
	return slices.ContainsFunc(volumes, func(v storagefence.Volume) bool { return string(uniqueName(v)) == d.key() })
}
