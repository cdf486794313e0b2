package migration

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// annotationStatus holds a vmStatus as JSON, on a VirtualMachine: see Options.AnnotateVMs.
const annotationStatus = "cancellation.harvesterhci.io/last-migration"

// vmStatus is a VM's latest migration as its token shows it, for a dashboard. It stays when
// the migration and the token have gone. Whoever can edit the VM can edit it, so decide
// nothing by it: ask [Controller.MayMigrate].
type vmStatus struct {
	Migration string             `json:"migration"`
	UID       types.UID          `json:"uid"`
	Opened    time.Time          `json:"opened"`
	State     cancellation.State `json:"state"`
	// Cause is set if the state is Cancelled, and Reason says more.
	Cause  cancellation.CauseKind `json:"cause,omitempty"`
	Reason string                 `json:"reason,omitempty"`
	// WaitingFor holds the reasons of the token's blockers.
	WaitingFor []belay.Reason       `json:"waitingFor,omitempty"`
	Outcome    cancellation.Outcome `json:"outcome,omitempty"`
	// Settled follows the outcome, once the VM may migrate again.
	Settled *time.Time `json:"settled,omitempty"`
}

func statusOf(token cancellation.Token) vmStatus {
	status := vmStatus{
		Migration: token.Subject.Name, UID: token.Subject.UID, Opened: token.Opened, State: token.State,
		Cause: token.Cause.Kind, Reason: fmt.Sprintf("%.160s", token.Cause.Reason), Outcome: token.Outcome,
	}
	if !token.Settled() {
		status.WaitingFor = reasonsOf(token)
	} else if !token.SettledAt.IsZero() {
		status.Settled = &token.SettledAt
	}
	return status
}

// behind reports whether the status is older than what the VM shows, as that of a slow
// process is. One from the future is someone's edit.
func (s vmStatus) behind(shown vmStatus, now time.Time) bool {
	if s.UID != shown.UID {
		return s.Opened.Before(shown.Opened) && shown.Opened.Before(now.Add(time.Minute))
	}
	return s.State == cancellation.Active && shown.State != s.State || s.Outcome == "" && shown.Outcome != "" || s.Settled == nil && shown.Settled != nil
}

// publish shows the token on its VM. A refusal holds nothing up: the writer reports it.
func (p *pass) publish(ctx context.Context, token cancellation.Token) error {
	vmName := name(cmp.Or(p.facts.vmi, token.Facts[factVMI]))
	if !p.opts.AnnotateVMs || !p.plays(Owner) || p.opts.DryRun || token.State == "" || vmName == "" || ctx.Err() != nil {
		return nil
	}
	status := statusOf(token)
	text, err := json.Marshal(status)
	if err != nil {
		return err
	}
	var vm *kubevirt.VM
	for _, reads := range []context.Context{engine.Peek(ctx, p.client), kube.Live(ctx)} {
		if vm, err = kubevirt.VMs.Get(reads, p.client, p.subject.Namespace, vmName); vm == nil {
			return err
		}
		var shown vmStatus
		stored := vm.Annotations[annotationStatus]
		// A VM that was made after the token only has the name.
		if stored == string(text) || json.Unmarshal([]byte(stored), &shown) == nil && status.behind(shown, p.now) ||
			vm.CreationTimestamp.After(token.Opened.Add(time.Second)) {
			return nil
		}
	}
	_, err = p.writer.Write(kube.Live(ctx), engine.Write{
		Action: belay.Action{Verb: "annotate", Object: kubevirt.VMs.RefTo(vm)}, Target: kubevirt.VMs.Reference(vm), Confirm: engine.ByPreconditions,
		Do: func(ctx context.Context) error {
			_, err := kubevirt.VMs.Patch(ctx, p.client, vm, kube.Fields{"metadata": kube.Fields{"annotations": kube.Fields{annotationStatus: string(text)}}})
			return err
		},
	})
	return err
}
