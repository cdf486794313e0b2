package maintenance

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// undo has three parts: the withdrawal, the work that it licenses, and clearing up.
func (s *snapshot) undo(callOff, settle operation.Write) (u operation.Undo) {
	u.Unordered, u.Poll = true, 2*time.Second
	switch {
	case !s.withdrawn():
		if s.withdraw(&u); s.DryRun {
			s.restart(&u)
			s.keepGuests(&u, callOff)
		}
	case s.withdrawal == nil:
		s.clearUp(&u, settle)
	default:
		// A new request is an operator's, and wants the VMs stopped again.
		if !asked(s.node) {
			s.restart(&u)
		}
		if s.overruled() == "" {
			s.uncordon(&u)
			s.keepGuests(&u, callOff)
		}
		if len(u.Writes)+len(u.Blockers) == 0 {
			u.Patch(nodes, s.node, annotate(kube.Fields{annotations.MaintenanceWithdrawn: nil}), "to end the abort of its maintenance")
		}
	}
	return u
}

func annotate(changes kube.Fields) kube.Fields {
	return kube.Fields{"metadata": kube.Fields{"annotations": changes}}
}

// withdraw and Harvester's own updates of the Node exclude each other by its resourceVersion.
func (s *snapshot) withdraw(u *operation.Undo) {
	w := s.record()
	patch, why := annotate(kube.Fields{
		harvester.AnnotationDrainRequested: nil, harvester.AnnotationDrainForced: nil, harvester.AnnotationMaintainStatus: nil,
		annotations.MaintenanceWithdrawn: w.String(),
	}), "to withdraw its maintenance"
	if w.Uncordoned {
		patch["spec"], why = kube.Fields{"unschedulable": nil}, why+" and uncordon it"
	}
	u.Patch(nodes, s.node, patch, why)
}

// lateCordon reports whether Harvester had read the request, and cordoned after its withdrawal.
func (s *snapshot) lateCordon() bool {
	w := s.record()
	return s.node.Spec.Unschedulable && !w.Cordoned && !w.Uncordoned && w.Draining && !cordon(s.node).Other && cordonedAt(s.node).Sub(w.At) <= slack
}

func (s *snapshot) uncordon(u *operation.Undo) {
	if s.lateCordon() {
		u.Patch(nodes, s.node, kube.Fields{"spec": kube.Fields{"unschedulable": nil}}, "to uncordon it again")
	}
}

// overruled says who else wants the node empty. The abort then leaves the evacuations alone.
func (s *snapshot) overruled() string {
	switch w := s.withdrawal; {
	case asked(s.node):
		return "Maintenance has been asked for again."
	case harvester.Upgrading(s.node):
		return "Harvester is upgrading the node."
	case w != nil && s.node.Spec.Unschedulable && !w.Cordoned && !s.lateCordon():
		return "Someone has cordoned the node again."
	}
	for _, e := range s.drain.Evacuations {
		for _, trigger := range e.Triggers {
			if trigger.Kind == "DrainTaint" || trigger.Kind == "NodeMaintenance" {
				return fmt.Sprintf("The VMs still have to leave, for the %s of %s.", trigger.Kind, trigger.Object)
			}
		}
	}
	return ""
}

// keepGuests answers each eviction, and waits until they have ended and the drain has nothing left.
func (s *snapshot) keepGuests(u *operation.Undo, callOff operation.Write) {
	w, node := s.record(), kube.Nodes.RefTo(s.node)
	// What evicts for longer than Harvester can is someone else's drain.
	outlasted := s.facts[factOutlasted] != "" && s.now.Sub(s.when(factOutlasted)) > s.Quiet
	if (s.evicted() || s.migrating) && !outlasted && s.now.Sub(s.unheld) >= s.Quiet/4 {
		u.Writes = append(u.Writes, callOff)
	}
	// The drain's token waits for this one's withdrawal to end.
	u.Blockers = append(u.Blockers, slices.DeleteFunc(s.drainBlockers(), func(b belay.Blocker) bool { return b.Object == node })...)
	if w.Draining && min(s.now.Sub(w.At), s.now.Sub(s.when(factEvicted))) < s.Quiet {
		u.Block(ReasonDrainRunning, node, "Harvester's drain cannot be stopped, and may evict its VMs again.",
			"Wait: it gives up within four minutes. If it lasts, run `kubectl belay abort node/"+s.node.Name+"` again, since nothing is finishing the abort.")
	}
}

// drainBlockers leaves out what the drain only reports, and its own outcome does not wait for.
// Any tenant can annotate a migration so that it passes for a repeat.
func (s *snapshot) drainBlockers() []belay.Blocker {
	return slices.DeleteFunc(slices.Clone(s.drain.Blockers), func(b belay.Blocker) bool {
		return b.Reason == evacuation.ReasonRepeat || b.Reason == evacuation.ReasonDrainKeyIsCordon
	})
}

func (s *snapshot) instances() map[types.NamespacedName]*kubevirt.VMI {
	byName := map[types.NamespacedName]*kubevirt.VMI{}
	for _, vmi := range s.vmis {
		byName[kube.Key(vmi)] = vmi
	}
	return byName
}

// patience is how long a VM gets to start, so that none holds the abort open.
const patience = 4 * time.Minute

// restart starts the VMs that Harvester stopped, and waits until they run.
func (s *snapshot) restart(u *operation.Undo) {
	instances := s.instances()
	for _, vm := range s.vms {
		vmi, ref := instances[kube.Key(vm)], kubevirt.VMs.RefTo(vm)
		stopped, _ := s.stopped(vm)
		awaited := vm.Annotations[annotations.RestartedFor] == s.node.Name
		switch {
		case stopped && vmi != nil && !s.DryRun:
			// With RerunOnFailure, KubeVirt would let this shutdown end and start nothing.
			u.Block(ReasonRestarting, ref, "Harvester has stopped it, and it is still shutting down.", "Wait. If it lasts, run `kubectl belay explain` on the VM.")
		case stopped:
			patch := annotate(kube.Fields{harvester.AnnotationStoppedFor: nil, annotations.RestartedFor: s.node.Name})
			patch["spec"] = kube.Fields{"runStrategy": harvester.RunStrategy(vm)}
			u.Patch(vms, vm, patch, "to start it, since Harvester stopped it for the maintenance")
		case !s.restarted(vm) || halted(vm) || vm.DeletionTimestamp != nil:
		case awaited && vmi != nil:
			// Its owner's Stop may leave the run strategy alone, and must not look like a failure to start.
			u.Patch(vms, vm, annotate(kube.Fields{annotations.RestartedFor: s.node.Name + booted}), "to note that it has started")
		case s.now.Sub(harvester.AuthorOf(vm, "spec", "runStrategy").At) > patience:
		case awaited || vmi != nil && !vmi.Ending() && vmi.Status.Phase != "Running":
			if vm.Spec.RunStrategy == "Manual" && vmi == nil {
				u.Writes = append(u.Writes, s.requestStart(vm))
			}
			u.Block(ReasonRestarting, ref, "It has been started, and does not run yet.", "Wait. If it lasts, run `kubectl belay explain` on the VM.")
		}
	}
}

// requestStart makes the write of virt-api's start, which unlike that can be guarded.
func (s *snapshot) requestStart(vm *kubevirt.VM) operation.Write {
	return operation.Write{
		Action: belay.Action{Verb: "start", Object: kubevirt.VMs.RefTo(vm), Detail: "its run strategy is Manual"},
		Do: func(ctx context.Context) error {
			_, err := kubevirt.VMs.Patch(ctx, s.client, vm, kube.Fields{"status": kube.Fields{"stateChangeRequests": []kube.Fields{{"action": "Start"}}}}, "status")
			return err
		},
	}
}

// clearUp removes the notes on the VMs, lest a later maintenance start one for them.
func (s *snapshot) clearUp(u *operation.Undo, settle operation.Write) {
	for _, vm := range s.vms {
		stale := kube.Fields{}
		if s.restarted(vm) {
			stale[annotations.RestartedFor] = nil
		}
		if vm.Annotations[harvester.AnnotationStoppedFor] == s.node.Name && !asked(s.node) {
			stale[harvester.AnnotationStoppedFor] = nil
		}
		if len(stale) > 0 {
			u.Patch(vms, vm, annotate(stale), "to remove the maintenance's note")
		}
	}
	over := s.drain.Done || len(s.drain.Blockers) > 0 && len(s.drainBlockers()) == 0
	if token := s.drain.Token; over && token.State != "" && !token.Settled() {
		u.Writes = append(u.Writes, settle)
	}
	u.Note = s.note()
}

// note says what the abort did not take back.
func (s *snapshot) note() string {
	var moved, down []string
	start, instances := s.record().Began, s.instances()
	for _, vmi := range s.vmis {
		state := vmi.Status.MigrationState
		if state.Succeeded() && state.SourceNode == s.node.Name && vmi.Host() != s.node.Name && (s.wasHere(vmi) || state.End != nil && !state.End.Time.Before(start)) {
			moved = append(moved, kube.Key(vmi).String())
		}
	}
	for _, vm := range s.vms {
		_, suspected := s.stopped(vm)
		if vmi := instances[kube.Key(vm)]; (vmi == nil || vmi.Status.Phase != "Running") && vm.DeletionTimestamp == nil && (s.wasHere(vm) || suspected) {
			down = append(down, kube.Key(vm).String())
		}
	}
	sentences := []string{s.overruled(), "No VM had moved."}
	if len(moved) > 0 {
		sentences[1] = "Moved already: " + some(moved)
	}
	if len(down) > 0 {
		sentences = append(sentences, "Not running, and left so: "+some(down))
	}
	if s.node.Spec.Unschedulable && !asked(s.node) {
		sentences = append(sentences, "The cordon is not the maintenance's, and stays.")
	}
	if _, annotated := s.node.Annotations[annotations.AbortReason]; annotated {
		// It also forbids a power-off, so it is not ours to remove.
		sentences = append(sentences, "Remove the node's abort annotation, or it aborts the next maintenance too.")
	}
	return strings.TrimSpace(strings.Join(sentences, " "))
}

// some keeps a note within what a token holds.
func some(names []string) string {
	const most = 10
	if len(names) > most {
		return fmt.Sprintf("%s and %d more.", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ") + "."
}
