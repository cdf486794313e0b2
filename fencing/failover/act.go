package failover

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
)

// errChanged says that what a plan rested on no longer holds.
var errChanged = errors.New("the node has changed since it was observed")

// blocked is a failed write that a blocker explains.
type blocked struct{ belay.Blocker }

func (b blocked) Error() string { return b.String() }

// acting is one plan being carried out.
type acting struct {
	*Controller
	snapshot
	target *fencing.Target
	// step outlives the deadline on the observation, for calls to fencers.
	step     context.Context
	progress belay.Progress
}

// run makes the writes in order, and stops at the first batch that fails and is not optional.
func (a *acting) run(ctx context.Context, writes []write) (passed error) {
	for len(writes) > 0 {
		n := 1
		for writes[0].verb.goesTogether() && n < min(len(writes), kube.AtOnce) && writes[n].verb == writes[0].verb {
			n++
		}
		if err := a.runBatch(ctx, writes[:n]); err != nil {
			if !writes[0].optional || lostRace(err) {
				return err
			}
			passed = err
		}
		writes = writes[n:]
	}
	return passed
}

func (a *acting) runBatch(ctx context.Context, batch []write) error {
	// An edit of the Node has its own confirmation and time limit.
	if batch[0].pod != nil || batch[0].verb == deleteNode {
		var cancel context.CancelFunc
		ctx, cancel = kube.Fresh(ctx)
		defer cancel()
	}
	if err := a.recheck(ctx, batch[0].verb); err != nil {
		return err
	}
	type result struct {
		made bool
		err  error
	}
	results, _ := kube.Each(batch, func(w write) (result, error) {
		made, err := a.make(ctx, w)
		return result{made, err}, nil
	})
	var errs []error
	for i, r := range results {
		if errs = append(errs, r.err); r.made && r.err == nil {
			a.progress.Actions = append(a.progress.Actions, batch[i].action())
			a.announce(ctx, a.node, batch[i])
		}
	}
	// A lost race must not hide a refusal.
	if i := slices.IndexFunc(errs, func(err error) bool { return err != nil && !lostRace(err) }); i >= 0 {
		return errs[i]
	}
	return errors.Join(errs...)
}

// recheck is the live read just before a write that harms a living node.
func (a *acting) recheck(ctx context.Context, v verb) error {
	switch {
	case v.needsEvidence():
		evidence, err := a.store.Evidence(ctx, a.name)
		if err == nil && evidence == nil {
			return errChanged
		}
		return err
	case v == commitToken || v == powerOff:
		node, err := a.sameOutage(ctx)
		if err == nil && (a.policy.excluded(node) != "" || abortAsked(node)) {
			return errChanged
		}
		return err
	}
	return nil
}

// make reports whether it changed anything.
func (a *acting) make(ctx context.Context, w write) (made bool, err error) {
	switch w.verb {
	case saveJournal:
		return true, a.note(ctx, w.journal)
	case saveBeliefs:
		return true, a.writeBeliefs(ctx, a.storedBeliefs, w.beliefs, a.node)
	case deleteJournal:
		return true, configMaps.Delete(ctx, a.client, a.stored)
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
		void, err := a.store.RemoveVoid(ctx, a.name)
		a.warnIfWrong(ctx, a.node, void)
		return void != nil, err
	case markUnknown, addTaint, backdateHeartbeat:
		return true, a.editFencedNode(ctx, w.verb)
	case removeTaint:
		return true, a.setTaints(ctx, a.node, slices.DeleteFunc(slices.Clone(a.node.Spec.Taints), isOurTaint))
	case deleteNode:
		return true, kube.Nodes.Delete(ctx, a.client, a.node)
	case forceDeletePod:
		return a.forceDeletePod(ctx, w.pod)
	case evictPod:
		return a.tried(ctx, w, kube.Pods.Delete(ctx, a.client, w.pod)), nil
	case markPodUnready:
		return a.tried(ctx, w, a.markPodUnready(ctx, w.pod)), nil
	case unlockTicket:
		return a.unlockTicket(ctx, w.handle)
	case releaseVolumes:
		progress, err := a.releaser.Step(ctx, a.name)
		a.progress.Actions = append(a.progress.Actions, progress.Actions...)
		a.addBlockers(progress.Blockers...)
		return false, err
	}
	return false, fmt.Errorf("no way to %s", w.action())
}

func (a *acting) note(ctx context.Context, j journal) error {
	stored, err := a.save(ctx, a.stored, j)
	if err == nil {
		a.stored, a.journal = stored, j
	}
	return err
}

func (a *acting) addBlockers(blockers ...belay.Blocker) {
	for _, blocker := range blockers {
		if !slices.Contains(a.progress.Blockers, blocker) {
			a.progress.Blockers = append(a.progress.Blockers, blocker)
		}
	}
}

func (a *acting) writeToken(ctx context.Context, w write) (made bool, err error) {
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
			err = errChanged
		}
	case commitToken:
		if _, err = a.tokens.Commit(ctx, w.token, "the node is being powered off"); errors.As(err, &cancelled) {
			err = errChanged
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
func (a *acting) sameOutage(ctx context.Context) (*corev1.Node, error) {
	target, err := a.store.Target(ctx, a.name)
	if err != nil {
		return nil, err
	}
	if target == nil || target.Outage() != a.outage {
		return nil, errChanged
	}
	return target.Node, nil
}

// tried reports whether a write that nothing waits for was made. The next step repeats it.
func (a *acting) tried(ctx context.Context, w write, err error) bool {
	if err != nil {
		a.client.Logger(ctx).V(1).Info("Cannot write to a pod", "action", w.action().String(), "error", err.Error())
	}
	return err == nil
}

func lostRace(err error) bool {
	return errors.Is(err, errChanged) || errors.Is(err, fencing.ErrAlive) || kube.IsStale(err) || apierrors.IsAlreadyExists(err)
}
