package migration

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// The bar is a label on the VMI, which has an admission policy refuse the migration's
// ports. It is written with the resourceVersion of a VMI that has none, so either it or
// the ports win. It holds still the fact that the target cannot get the guest.
//
// A policy.Hold does the same for the policy. It is taken only under a bar, and released
// before that is lifted.

// barred reports whether the VMI has this migration's bar.
func (s *snapshot) barred() bool {
	return s.vmi != nil && s.vmi.Labels[policy.LabelBarred] == string(s.subject.UID)
}

// barIsSpent reports whether the VMI has a bar that protects nothing. It may be another
// migration's, whose token was removed by hand.
func (s *snapshot) barIsSpent() bool {
	if s.vmi == nil || s.vmi.Labels[policy.LabelBarred] == "" {
		return false
	}
	if s.barred() {
		return !s.guest().AwaitsPorts() || s.over() && !s.guest().TargetRuns()
	}
	return s.vmi.StateOf(types.UID(s.vmi.Labels[policy.LabelBarred])) == nil
}

// wantsBar reports whether only the ports keep the target from being stopped now. A node
// that is not Ready would not stop it, and would leave the guest's safety to the bar for long.
func (s *snapshot) wantsBar() bool {
	return s.linked && s.guest().MayStopBarredTarget() && !s.vmi.MovesStorage() && s.nodes[s.facts.target].ready &&
		s.guest().TargetLauncher().DeletionTimestamp == nil
}

// barRetry is how long an abort does without the bar once it has found it wanting.
const barRetry = 15 * time.Second

// tryBar lets the plan count on the bar. Each write that does is confirmed by confirmBar.
func (p *pass) tryBar() {
	stored, _ := p.unbarred.Get(p.subject.UID)
	since, _ := stored.(time.Time)
	p.barWorks = p.plays(Compute) && p.wantsBar() && p.now.Sub(since) >= barRetry
}

// confirmBar holds the policy and then probes it. Setting the bar only tries the hold: a
// bar behind which belay cannot stop the target would hang the migration.
func (p *pass) confirmBar(ctx context.Context, stopping bool) ([]belay.Blocker, error) {
	if err := kube.NeedLive(ctx); err != nil {
		return nil, err
	}
	hold := policy.Hold{Namespace: p.vmi.Namespace, Migration: p.subject.UID}
	refusal := hold.Take(ctx, p.client, !stopping || p.opts.DryRun)
	works := refusal == nil && policy.Bars(ctx, p.client, p.vmi, p.subject.UID)
	if stopping {
		// The VMI is read last: ports could have come just before the policy did, or
		// another process could have lifted the bar before the hold was taken.
		if err := p.sameVMI(ctx); err != nil {
			return nil, errors.Join(err, p.sweepHolds(ctx))
		}
	}
	if works {
		return nil, nil
	}
	p.client.Logger(ctx).V(1).Info("Doing without the bar", "migration", p.subject.Ref().String(), "hold", refusal)
	p.unbarred.Add(p.subject.UID, p.now)
	if stopping {
		// A policy that its pin alone keeps would go on refusing the ports.
		p.notice(p.sweepHolds(ctx))
	}
	return []belay.Blocker{awaitingTarget(p.facts.target)}, nil
}

// bar plans to set the bar, to stop the target behind it, or to lift it.
func (st *rolePlan) bar(s *snapshot) {
	// A bar on a migration that KubeVirt has not been asked to end would only hang it.
	asked := s.ending() || slices.ContainsFunc(st.writes, func(w write) bool { return w.migration != nil })
	switch {
	case s.barred() || s.barIsSpent():
		st.block(ReasonBarred, s.vmiRef(), "If this lasts, clear the other blockers, and check that belay's compute role runs.",
			"Its label %s keeps the target from publishing its ports, until KubeVirt has failed the migration.", policy.LabelBarred)
		if s.barIsSpent() {
			st.writes = append(st.writes, write{Action: belay.Action{Verb: "lift the bar on", Object: s.vmiRef()}, vmi: s.vmi})
		} else if s.barWorks && s.ending() {
			// Only the launcher: without its hotplug pod, a target that did get the guest would lack a disk.
			pod := s.targetLauncher()
			action := belay.Action{Verb: "delete", Object: kube.Pods.RefTo(pod), Detail: "the target is barred from getting the guest"}
			st.writes = append(st.writes, write{Action: action, pod: pod, barred: true})
		}
	case s.barWorks && asked:
		action := belay.Action{Verb: "bar", Object: s.vmiRef(), Detail: "so that the target publishes no ports"}
		st.writes = append(st.writes, write{Action: action, vmi: s.vmi, barred: true})
	}
}

// stoppingBehindBar reports whether the pod's end no longer waits for KubeVirt.
func (s *snapshot) stoppingBehindBar(pod *corev1.Pod) bool {
	return s.barWorks || s.barred() && (pod.DeletionTimestamp != nil || kubevirt.IsHotplug(pod))
}

// setBar sets or lifts the bar on the VMI as it was observed.
func (p *pass) setBar(ctx context.Context, barred bool) error {
	labels := kube.Fields{policy.LabelBarred: nil}
	if barred {
		labels[policy.LabelBarred] = p.subject.UID
	} else if err := holdOf(p.vmi).Release(ctx, p.client); err != nil && !apierrors.IsForbidden(err) {
		return err
	}
	vmi, err := kubevirt.VMIs.Patch(ctx, p.client, p.vmi, kube.Fields{"metadata": kube.Fields{"labels": labels}})
	if err == nil {
		p.vmi = vmi
	}
	return err
}

func holdOf(vmi *kubevirt.VMI) policy.Hold {
	return policy.Hold{Namespace: vmi.Namespace, Migration: types.UID(vmi.Labels[policy.LabelBarred])}
}

// sweepHolds releases the holds that have no bar, as when the VMI has gone, and then lets
// a deleted policy go. The VMIs are read after the holds, so a bar that is missing has been lifted.
func (c *Controller) sweepHolds(ctx context.Context) error {
	if c.opts.DryRun {
		return nil
	}
	ctx = kube.Live(ctx)
	holds, err := policy.Holds(ctx, c.client)
	failures := []error{err}
	for _, hold := range holds {
		if c.opts.Namespace != "" && hold.Namespace != c.opts.Namespace {
			continue
		}
		barred, err := kubevirt.VMIs.List(ctx, c.client, hold.Namespace, kube.Label(policy.LabelBarred, string(hold.Migration)))
		if err = kube.UnlessAbsent(err); err == nil && len(barred) == 0 {
			err = hold.Release(ctx, c.client)
		}
		failures = append(failures, err)
	}
	return errors.Join(append(failures, policy.Unpin(ctx, c.client, false))...)
}
