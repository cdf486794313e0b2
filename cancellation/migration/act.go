package migration

import (
	"cmp"
	"context"
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// act makes a stage's writes in order, and returns any refusal as a blocker.
func (p *pass) act(ctx context.Context, writes []write) ([]belay.Blocker, error) {
	if err := p.confirmOrphans(ctx, writes); err != nil {
		return nil, err
	}
	planned := make([]engine.Write, len(writes))
	for i, w := range writes {
		planned[i] = p.perform(w)
	}
	result, err := p.writer.InOrder(ctx, planned)
	p.progress.Actions = append(p.progress.Actions, result.Actions...)
	return result.Blockers, err
}

// confirmOrphans reads the tickets again: a detach that ended while the snapshot was
// read looks like an orphan. From here on, the removal's precondition holds them still.
func (p *pass) confirmOrphans(ctx context.Context, writes []write) error {
	_, err := kube.Each(writes, func(w write) (state longhorn.State, err error) {
		if w.ticket != nil {
			if state, err = p.longhorn.Read(ctx, w.ticket.volume.Name); err == nil && !slices.Equal(state.Published(), w.ticket.volume.Published()) {
				err = kube.ErrChanged
			}
		}
		return state, err
	})
	return err
}

// confirm is the live read just before a write. The snapshot may be of any age, so
// this and the write's own preconditions must cover all that could make it harmful.
func (p *pass) confirm(ctx context.Context, w write) error {
	if w.ticket != nil && w.ticket.intent == longhorn.Commit {
		if host, err := kube.Nodes.Get(ctx, p.client, "", p.host()); !kube.NodeReady(host) {
			return cmp.Or(err, kube.ErrChanged)
		}
	}
	if err := p.sameVMI(ctx); err != nil {
		return err
	}
	if w.fenced != "" && !p.evidence(ctx, w.fenced).Covers(w.created()) {
		return kube.ErrChanged
	}
	return nil
}

// restOnVMI reports whether the writes are only the migration's deletion, decided by nothing
// but a request, that object and its VMI. Its preconditions and confirm cover those, so it
// needs no live pass, which hundreds of aborts at once would queue for.
func (s *snapshot) restOnVMI(writes []write) bool {
	return len(writes) == 1 && writes[0].migration != nil && asked(s.token) && s.state() != nil && !s.vmi.MovesStorage()
}

// confirmVMI checks a snapshot from the view with one live read, for a write that destroys nothing.
func (p *pass) confirmVMI(ctx context.Context) error {
	if kube.IsCached(ctx) && !p.opts.DryRun && p.sameVMI(kube.Live(ctx)) != nil {
		return kube.NeedLive(ctx)
	}
	return nil
}

// sameVMI fails unless the VMI is exactly as it was observed.
func (p *pass) sameVMI(ctx context.Context) error {
	if p.facts.vmi == "" {
		return kube.ErrChanged
	}
	vmi, err := kubevirt.VMIs.Get(ctx, p.client, p.subject.Namespace, p.facts.vmi)
	if seen := cmp.Or(p.vmi, p.newVMI); err == nil && ((vmi == nil) != (seen == nil) || vmi != nil && vmi.ResourceVersion != seen.ResourceVersion) {
		return kube.ErrChanged
	}
	return err
}

func (p *pass) perform(w write) engine.Write {
	planned := engine.Write{Action: w.Action, Confirm: func(ctx context.Context) ([]belay.Blocker, error) { return nil, p.confirm(ctx, w) }}
	switch {
	case w.ticket != nil:
		planned.Delegate = func(ctx context.Context) (belay.Progress, error) {
			return p.longhorn.RemoveTicket(ctx, w.ticket.volume, w.ticket.node, w.ticket.intent)
		}
	case w.lock != nil:
		planned.Delegate = func(ctx context.Context) (belay.Progress, error) {
			return p.longhorn.Unlock(ctx, w.lock.Volume.Handle, w.lock.Node)
		}
	case w.migration != nil:
		planned.Target = kubevirt.Migrations.Reference(w.migration)
		planned.Do = func(ctx context.Context) error { return kubevirt.Migrations.Delete(ctx, p.client, w.migration) }
	case w.vmi != nil:
		planned.Target, planned.Confirm = kubevirt.VMIs.Reference(w.vmi), engine.ByPreconditions
		planned.Do = func(ctx context.Context) error { return p.setBar(ctx, w.barred) }
	case w.barred:
		// It has nothing to save, and the sooner it stops, the less rests on the policy.
		planned.Target = kube.Pods.Reference(w.pod)
		planned.Do = func(ctx context.Context) error { return kube.Pods.Kill(ctx, p.client, w.pod) }
	case w.attachment != nil:
		planned.Target = kube.Attachments.Reference(w.attachment)
		planned.Do = func(ctx context.Context) error { return kube.Attachments.Delete(ctx, p.client, w.attachment) }
	case w.fenced != "":
		planned.Target = kube.Pods.Reference(w.pod)
		planned.Do = func(ctx context.Context) error { return kube.Pods.ForceDelete(ctx, p.client, w.pod) }
	default:
		planned.Target = kube.Pods.Reference(w.pod)
		planned.Do = func(ctx context.Context) error { return kube.Pods.Delete(ctx, p.client, w.pod) }
	}
	if w.barred {
		planned.Confirm = func(ctx context.Context) ([]belay.Blocker, error) { return p.confirmBar(ctx, w.pod != nil) }
	}
	return planned
}
