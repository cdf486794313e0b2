package migration

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// The bar is a label on the VMI, which has an admission policy refuse the migration's
// ports. It is written with the resourceVersion of a VMI that has none, so either it or
// the ports win. It holds still the fact that the target cannot get the guest.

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

// observeBar asks the API server, if the answer would change the plan.
func (p *pass) observeBar(ctx context.Context) {
	p.barWorks = p.plays(Compute) && p.wantsBar() && policy.Bars(ctx, p.client, p.vmi, p.subject.UID)
}

// bar plans to set the bar, to stop the target behind it, or to lift it.
func (st *stage) bar(s *snapshot) {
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
	}
	vmi, err := kubevirt.VMIs.Patch(ctx, p.client, p.vmi, kube.Fields{"metadata": kube.Fields{"labels": labels}})
	if err == nil {
		p.vmi = vmi
	}
	return err
}
