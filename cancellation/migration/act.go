package migration

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/volume/longhorn"
)

// errMoved ends a pass whose snapshot is out of date.
var errMoved = errors.New("the cluster changed after it was read")

// act makes a stage's writes in order, and stops at the first that fails, since
// the later ones count on it. It returns any refusal as a blocker.
func (p *pass) act(ctx context.Context, writes []write) ([]belay.Blocker, error) {
	for _, w := range writes {
		if p.opts.DryRun {
			p.progress.Actions = append(p.progress.Actions, w.Action)
			continue
		}
		result, err := p.confirmAndPerform(ctx, w)
		p.progress.Actions = append(p.progress.Actions, result.Actions...)
		if err != nil || !result.Done {
			return result.Blockers, err
		}
	}
	return nil, nil
}

func (p *pass) confirmAndPerform(ctx context.Context, w write) (belay.Progress, error) {
	if w.ticket != nil {
		// A detach that ended while the snapshot was read looks like an orphan.
		state, err := p.longhorn.Read(ctx, w.ticket.volume.Name)
		if err != nil {
			return belay.Progress{}, err
		}
		if !slices.Equal(state.Published(), w.ticket.volume.Published()) {
			return belay.Progress{}, errMoved
		}
	}
	ctx, cancel := kube.Fresh(ctx)
	defer cancel()
	if err := p.confirm(ctx, w); err != nil {
		return belay.Progress{}, err
	}
	return p.perform(ctx, w)
}

// confirm is the live read just before a write. The snapshot may be of any age, so
// this and the write's own preconditions must cover all that could make it harmful.
func (p *pass) confirm(ctx context.Context, w write) error {
	if p.facts.vmi == "" {
		return errMoved
	}
	if w.ticket != nil && w.ticket.intent == longhorn.Commit {
		if host, err := kube.Nodes.Get(ctx, p.client, "", p.host()); !kube.NodeReady(host) {
			return cmp.Or(err, errMoved)
		}
	}
	vmi, err := kubevirt.VMIs.Get(ctx, p.client, p.subject.Namespace, p.facts.vmi)
	if err != nil {
		return err
	}
	seen := p.vmi
	if seen == nil {
		seen = p.newVMI
	}
	if (vmi == nil) != (seen == nil) || vmi != nil && vmi.ResourceVersion != seen.ResourceVersion {
		return errMoved
	}
	if w.fenced != "" && !p.evidence(ctx, w.fenced).Covers(w.created()) {
		return errMoved
	}
	return nil
}

func (p *pass) perform(ctx context.Context, w write) (belay.Progress, error) {
	switch {
	case w.ticket != nil:
		return p.longhorn.RemoveTicket(ctx, w.ticket.volume, w.ticket.node, w.ticket.intent)
	case w.lock != nil:
		return p.longhorn.Unlock(ctx, w.lock.Volume.Handle, w.lock.Node)
	case w.migration != nil:
		return p.refusals.Try(ctx, kubevirt.Migrations.Reference(w.migration), w.Action, func() error {
			return kubevirt.Migrations.Delete(ctx, p.client, w.migration)
		})
	case w.attachment != nil:
		return p.refusals.Try(ctx, kube.Attachments.Reference(w.attachment), w.Action, func() error {
			return kube.Attachments.Delete(ctx, p.client, w.attachment)
		})
	}
	return p.refusals.Try(ctx, kube.Pods.Reference(w.pod), w.Action, func() error {
		if w.fenced != "" {
			return kube.Pods.ForceDelete(ctx, p.client, w.pod)
		}
		return kube.Pods.Delete(ctx, p.client, w.pod)
	})
}
