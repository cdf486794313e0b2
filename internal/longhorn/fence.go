package longhorn

import (
	"cmp"
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/storagefence"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// Fencer fences v1 volumes. A replica takes writes from whoever has connected to it, and
// an engine never connects twice, so the fence is the end of each replica's process.
//
// Beside what a Backend reads, it needs list on instancemanagers, and patch on
// volumeattachments, engines and replicas.
type Fencer struct{ Backend *Backend }

var _ storagefence.Driver = Fencer{}

// Admit implements [storagefence.Driver].
func (f Fencer) Admit(ctx context.Context, node *corev1.Node, outage string, pvs []*corev1.PersistentVolume) (map[string]storagefence.Offer, error) {
	var own []storagefence.Volume
	for _, pv := range pvs {
		if csi := pv.Spec.CSI; csi != nil && csi.Driver == Driver {
			own = append(own, storagefence.Volume{PV: pv.Name, Driver: Driver, Handle: csi.VolumeHandle, ID: storagefence.ID(node.Name, outage)})
		}
	}
	planes, err := f.Backend.readPlanes(ctx, handlesOf(own))
	if err != nil {
		return nil, err
	}
	offers := map[string]storagefence.Offer{}
	for _, v := range own {
		offer := storagefence.Offer{Volume: v}
		offer.Volume.Survivors, offer.Refusal = planes[v.Handle].admit(node.Name)
		offers[v.PV] = offer
	}
	return offers, nil
}

func handlesOf(volumes []storagefence.Volume) (handles []string) {
	for _, v := range volumes {
		handles = append(handles, v.Handle)
	}
	return handles
}

// Next implements [storagefence.Driver].
func (f Fencer) Next(ctx context.Context, node string, volumes []storagefence.Volume, ended bool) ([]storagefence.Step, error) {
	planes, err := f.Backend.readPlanes(ctx, handlesOf(volumes))
	if err != nil {
		return nil, err
	}
	steps := make([]storagefence.Step, len(volumes))
	for i, v := range volumes {
		m := planes[v.Handle].next(node, v, ended)
		if steps[i].Stage = m.stage; m.waiting != "" {
			steps[i] = storagefence.Waiting(m.stage, lh.Volumes.Ref(f.Backend.namespace, v.Handle), cmp.Or(m.remedy, remedyWait),
				"Its fence against node %s waits: %s.", node, m.waiting)
		}
		steps[i].Write = f.confirmed(planes[v.Handle], node, v, func(d *dataPlane) move { return d.next(node, v, ended) })
		if m.stage == storagefence.Untouched {
			steps[i].Undo = f.confirmed(planes[v.Handle], node, v, func(d *dataPlane) move { return d.undo(node, v, ended) })
		}
	}
	return steps, nil
}

// confirmed returns the write of the move that is decided, or nil. Several objects decide
// each write, so it is decided again, and made on that reading.
func (f Fencer) confirmed(d *dataPlane, node string, v storagefence.Volume, decide func(*dataPlane) move) *engine.Write {
	write := f.write(d, node, v, decide(d))
	if write == nil {
		return nil
	}
	var again *engine.Write
	write.Do = func(ctx context.Context) error { return again.Do(ctx) }
	write.Confirm = func(ctx context.Context) ([]belay.Blocker, error) {
		now, err := f.Backend.readPlanes(ctx, []string{v.Handle})
		if err != nil {
			return nil, err
		}
		if again = f.write(now[v.Handle], node, v, decide(now[v.Handle])); again == nil || again.Action != write.Action {
			return nil, kube.ErrChanged
		}
		return nil, nil
	}
	return write
}

// write returns the move's write, without its Confirm, or nil.
func (f Fencer) write(d *dataPlane, node string, v storagefence.Volume, m move) *engine.Write {
	client := f.Backend.client
	mark := kube.Fields{"annotations": kube.Fields{annotationFence: v.ID}}
	edit := func(kind kube.Resource[process], p *process, verb, detail string, patch kube.Fields) *engine.Write {
		return &engine.Write{
			Action: belay.Action{Verb: verb, Object: kind.RefTo(p), Detail: detail}, Target: kind.Reference(p),
			Do: func(ctx context.Context) error { _, err := kind.Patch(ctx, client, p, patch); return err },
		}
	}
	editTickets := func(verb, detail string, tickets kube.Fields) *engine.Write {
		return &engine.Write{
			Action: belay.Action{Verb: verb, Object: lh.Attachments.RefTo(d.tickets), Detail: detail}, Target: lh.Attachments.Reference(d.tickets),
			Do: func(ctx context.Context) error {
				_, err := lh.Attachments.Patch(ctx, client, d.tickets, kube.Fields{"metadata": mark, "spec": kube.Fields{"attachmentTickets": tickets}})
				return err
			},
		}
	}
	switch {
	case m.salvage != nil:
		return edit(engineProcesses, m.salvage, "request salvage of", "so that it starts on its newest replica alone",
			kube.Fields{"metadata": mark, "spec": kube.Fields{"salvageRequested": true}})
	case m.unsalvage != nil:
		return edit(engineProcesses, m.unsalvage, "withdraw salvage of", "as the fence is withdrawn",
			kube.Fields{"metadata": kube.Fields{"annotations": kube.Fields{annotationFence: nil}}, "spec": kube.Fields{"salvageRequested": false}})
	case m.disown != nil:
		failed := cmp.Or(m.disown.Spec.FailedAt, client.Clock.Now().UTC().Format(time.RFC3339))
		return edit(replicaProcesses, m.disown, "fail", "its data on node "+m.disown.Spec.NodeID+" is not to be used again",
			kube.Fields{"metadata": mark, "spec": kube.Fields{"healthyAt": "", "failedAt": failed, "lastFailedAt": failed, "desireState": "stopped"}})
	case m.holdOn != "":
		// The type is that of Longhorn's own maintenance mode, which outranks a CSI ticket.
		tickets := kube.Fields{v.ID: kube.Fields{"id": v.ID, "type": "longhorn-api", "nodeID": m.holdOn, "parameters": kube.Fields{"disableFrontend": "true"}}}
		if m.cut {
			tickets[TicketID(v.Handle, node)] = nil
		}
		return editTickets("swap ticket", fmt.Sprintf("of node %s for maintenance on node %s", node, m.holdOn), tickets)
	case m.letGo:
		return editTickets("remove ticket", v.ID+", as the fence is proven", kube.Fields{v.ID: nil})
	}
	return nil
}
