package failover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/kube"
)

// blocked is a failed write that a blocker explains.
type blocked struct{ belay.Blocker }

func (b blocked) Error() string { return b.String() }

// executor is one plan being carried out.
type executor struct {
	*Controller
	snapshot
	target *fencing.Target
	// step outlives the deadline on the observation, for calls to fencers.
	step     context.Context
	progress belay.Progress
}

// run makes the writes in order, and stops at the first batch that fails and is not optional.
func (a *executor) run(ctx context.Context, writes []write) (passed error) {
	for len(writes) > 0 {
		n := 1
		for n < min(len(writes), writes[0].verb.atOnce()) && writes[n].verb == writes[0].verb {
			n++
		}
		if err := a.runBatch(ctx, writes[:n]); err != nil {
			if !writes[0].optional || lostRace(err) && !writes[0].verb.needsFence() {
				return err
			}
			passed = err
		}
		writes = writes[n:]
	}
	return passed
}

func (a *executor) runBatch(ctx context.Context, batch []write) error {
	// One reading of the evidence serves the writes that are made at once.
	var once sync.Once
	var failure error
	confirm := func(ctx context.Context) ([]belay.Blocker, error) {
		once.Do(func() {
			failure = kube.Together(func() error { return a.recheck(ctx, batch[0].verb) }, func() error { return a.recheckManagers(ctx, batch) })
		})
		return nil, failure
	}
	type result struct {
		made bool
		err  error
	}
	results, _ := kube.Each(batch, func(w write) (r result, _ error) {
		if w.verb.needsEvidence() {
			r.made, r.err = a.force(ctx, w, confirm)
		} else if w.verb.needsFence() {
			r.made, r.err = a.forceFenced(ctx, w)
		} else if _, r.err = confirm(ctx); r.err == nil {
			if r.made, r.err = a.make(ctx, w); r.made && r.err == nil {
				a.client.Logger(ctx).Info("Acted", "action", w.action().String())
			}
		}
		return r, nil
	})
	var errs []error
	for i, r := range results {
		if errs = append(errs, r.err); r.made && r.err == nil {
			a.progress.Actions = append(a.progress.Actions, batch[i].action())
			a.announce(a.node, batch[i])
		}
	}
	// A lost race must not hide a refusal.
	if i := slices.IndexFunc(errs, func(err error) bool { return err != nil && !lostRace(err) }); i >= 0 {
		return errs[i]
	}
	return errors.Join(errs...)
}

// recheck is the live read just before a write that harms a living node.
func (a *executor) recheck(ctx context.Context, v verb) error {
	switch {
	case v.needsEvidence():
		evidence, err := a.store.Evidence(ctx, a.name)
		if err == nil && evidence == nil {
			return kube.ErrChanged
		}
		return err
	case v == commitToken || v == powerOff || v == beginFence:
		node, err := a.sameOutage(ctx)
		if err == nil && (a.policy.excluded(node) != "" || abortAsked(node)) {
			return kube.ErrChanged
		}
		return err
	}
	return nil
}

// recheckManagers reads again what keeps an instance manager, if the batch deletes one.
func (a *executor) recheckManagers(ctx context.Context, batch []write) error {
	if !slices.ContainsFunc(batch, func(w write) bool { return w.verb == forceDeletePod && usualFate(w.pod) == deleteLast }) {
		return nil
	}
	now := a.snapshot
	if _, err := a.readTickets(ctx, &now); kube.UnlessAbsent(err) != nil {
		return err
	}
	if _, tickets := now.stale(); len(tickets)+len(now.remains.handovers) > 0 {
		return kube.ErrChanged
	}
	return nil
}

// make reports whether it changed anything.
func (a *executor) make(ctx context.Context, w write) (made bool, err error) {
	switch w.verb {
	case saveJournal:
		return true, a.note(ctx, w.journal)
	case saveBeliefs:
		return true, a.powerSources.Write(ctx, a.storedBeliefs, w.beliefs, a.node)
	case deleteJournal:
		return true, kube.ConfigMaps.Delete(ctx, a.client, a.stored)
	case openToken, cancelToken, commitToken, settleToken, cancelMigration:
		return a.writeToken(ctx, w)
	case takeLocks:
		return !a.holdsLock, a.lock(ctx, a.node)
	case keepLocks:
		a.keepLocks(ctx)
		return false, nil
	case releaseLocks:
		return a.holdsLock, a.unlock(ctx, a.name)
	case powerOff, powerOn:
		return a.switchPower(w)
	case recordEvidence:
		return true, a.recordEvidence(ctx, w.fencer)
	case revokeEvidence:
		return true, a.store.Revoke(ctx, a.name)
	case removeVoid:
		void, err := a.records.RemoveVoid(ctx, a.name)
		a.warnIfWrong(ctx, a.node, void)
		return void != nil, err
	case removeTaint:
		return true, a.setTaints(ctx, a.node, slices.DeleteFunc(slices.Clone(a.node.Spec.Taints), isOurTaint))
	case copyAddresses:
		a.copyAddresses(ctx)
		return false, nil
	case beginFence, saveFence:
		return true, w.fence.Save(ctx, a.client, a.policy.store.Namespace, a.storage.stored)
	case addStorageTaint:
		return true, a.setTaints(ctx, a.node, append(slices.Clone(a.node.Spec.Taints), storageTaint))
	case removeStorageTaint:
		return true, a.setTaints(ctx, a.node, slices.DeleteFunc(slices.Clone(a.node.Spec.Taints), isStorageTaint))
	case unlockTicket:
		return a.unlockTicket(ctx, w.handle)
	case releaseVolumes:
		progress, err := a.releaser.Step(ctx, a.name)
		a.progress.Actions = append(a.progress.Actions, progress.Actions...)
		a.progress.Blockers = append(a.progress.Blockers, progress.Blockers...)
		return false, err
	}
	return false, fmt.Errorf("no way to %s", w.action())
}

func (a *executor) note(ctx context.Context, j journal) error {
	stored, err := a.save(ctx, a.stored, j)
	if err == nil {
		a.stored, a.journal = stored, j
	}
	return err
}

func (a *executor) writeToken(ctx context.Context, w write) (made bool, err error) {
	var cancelled cancellation.Cause
	var committed *cancellation.CommittedError
	switch w.verb {
	case openToken:
		_, err = a.tokens.Open(ctx, cancellation.Spec{
			Subject:      cancellation.Subject{APIVersion: "v1", Kind: "Node", Name: a.name, UID: w.token},
			HealthTested: true,
		})
	case cancelToken:
		if _, err = a.tokens.Cancel(ctx, w.token, cancellation.CauseAnnotation, w.detail); errors.As(err, &committed) {
			err = kube.ErrChanged
		}
	case commitToken:
		if _, err = a.tokens.Commit(ctx, w.token, w.detail); errors.As(err, &cancelled) {
			err = kube.ErrChanged
		}
	case settleToken:
		if _, err = a.tokens.Settle(ctx, w.token, w.outcome, w.detail); errors.Is(err, cancellation.ErrNotFound) {
			return false, nil
		}
	case cancelMigration:
		// KubeVirt fails the migration when its pod goes, so a token that cannot be
		// cancelled holds nothing up.
		_, err = a.tokens.Cancel(ctx, w.token, cancellation.CauseFailed, w.detail)
		if err != nil && !errors.Is(err, cancellation.ErrNotFound) && !errors.As(err, &committed) {
			a.client.Logger(ctx).Error(err, "Cannot cancel a migration's token", "migration", w.object.String())
		}
		return err == nil, nil
	}
	return true, err
}

// sameOutage reads the Node again, and fails if it has given a sign of life.
func (a *executor) sameOutage(ctx context.Context) (*corev1.Node, error) {
	target, err := a.store.Target(ctx, a.name)
	if err != nil {
		return nil, err
	}
	if target == nil || target.Outage() != a.outage {
		return nil, kube.ErrChanged
	}
	return target.Node, nil
}

func lostRace(err error) bool {
	return errors.Is(err, evidence.ErrAlive) || kube.IsStale(err) || apierrors.IsAlreadyExists(err)
}
