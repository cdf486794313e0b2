package failover

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/pulse"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
)

// fenced is a node with evidence, marked and tainted, and nothing on it.
func fenced() (policy, snapshot) {
	p, s := dueForPowerOff()
	s.evidence = &fencing.Evidence{Node: "a", State: fencing.Off, Strength: fencing.Observed, Time: epoch}
	s.node.Spec.Taints, s.placement, s.readings = []corev1.Taint{ourTaint}, &placement{}, nil
	return p, s
}

func TestRelease(t *testing.T) {
	withPod := func(edit func(*corev1.Pod)) func(*policy, *snapshot) {
		return func(_ *policy, s *snapshot) {
			s.remains.pods = []*corev1.Pod{newPod("db", "StatefulSet")}
			edit(s.remains.pods[0])
		}
	}
	withManager := func(tickets []ticket, attachments ...volume.Attachment) func(*policy, *snapshot) {
		return func(_ *policy, s *snapshot) {
			s.remains = remains{pods: []*corev1.Pod{newInstanceManager()}, tickets: tickets, attachments: attachments}
		}
	}
	tickets, leaving := []ticket{{id: "va", object: belay.Ref{Name: "v"}}}, newAttachment("va")
	leaving.Object.DeletionTimestamp, leaving.Fenced, leaving.Node = &metav1.Time{}, true, "a"
	later, late := metav1.NewTime(epoch.Add(time.Second)), newAttachment("va")
	late.Object.CreationTimestamp = later
	cleared := func(change func(*policy, *snapshot)) func(*policy, *snapshot) {
		return func(p *policy, s *snapshot) { s.journal.Cleared = true; change(p, s) }
	}
	verified := verbs{saveJournal, settleToken, saveJournal}
	testDecisions(t, fenced, map[string]decisionCase{
		"from the start": {
			change: func(_ *policy, s *snapshot) { s.node, s.journal = newNode("a", corev1.ConditionTrue), journal{} },
			writes: verbs{saveJournal, markUnknown, addTaint},
		},
		"marked": {
			change: func(_ *policy, s *snapshot) {
				s.migrations = []migration{{uid: "m"}}
				s.remains.pods = []*corev1.Pod{newPod("agent", "DaemonSet"), newInstanceManager(), newPod("vm", kubevirt.VMIs.Kind)}
			},
			writes: verbs{saveJournal, forceDeletePod, cancelMigration, markPodUnready},
		},
		"our own node": {change: func(p *policy, _ *snapshot) { p.Self = "a" }, blocked: reasons{ReasonOwnNode}},
		"beating": {
			change: func(p *policy, s *snapshot) { p.store.Heartbeat, s.pulse = beating{}, pulse.Alive },
			writes: verbs{revokeEvidence}, blocked: reasons{ReasonHeartbeatAlive},
		},
		"beating, though deleted": {
			change: func(p *policy, s *snapshot) { p.store.Heartbeat, s.pulse, s.node = beating{}, pulse.Alive, nil },
			writes: verbs{revokeEvidence}, blocked: reasons{ReasonHeartbeatAlive},
		},
		"a pod that tolerates": {change: withPod(func(pod *corev1.Pod) { pod.Spec.Tolerations = []corev1.Toleration{{Operator: "Exists"}} }), writes: verbs{saveJournal, markPodUnready}},
		"a pinned pod":         {change: withPod(func(pod *corev1.Pod) { pod.Status = corev1.PodStatus{Phase: corev1.PodPending} }), writes: verbs{saveJournal}},
		"a pod held by a finalizer": {
			change: withPod(func(pod *corev1.Pod) {
				pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds, pod.Finalizers = &metav1.Time{}, ptr.To[int64](0), []string{"x"}
			}),
			writes: verbs{saveJournal, saveJournal, markPodUnready}, blocked: reasons{ReasonPodRemains},
		},
		"a pod that is first held just before the verification": {
			change: cleared(withPod(func(pod *corev1.Pod) {
				pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds, pod.Finalizers = &metav1.Time{}, ptr.To[int64](0), []string{"x"}
			})),
			writes: verbs{saveJournal, markPodUnready}, blocked: reasons{ReasonPodRemains},
		},
		"a pod that is first held after the verification": {
			change: cleared(func(p *policy, s *snapshot) {
				withPod(func(pod *corev1.Pod) {
					pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds, pod.Finalizers = &metav1.Time{}, ptr.To[int64](0), []string{"x"}
				})(p, s)
				s.journal.Verified, s.placement = true, nil
			}),
			writes: verbs{saveJournal, markPodUnready}, blocked: reasons{ReasonPodRemains},
		},
		"a pod that admission keeps holds up no instance manager": {
			change: func(_ *policy, s *snapshot) {
				s.remains.pods = []*corev1.Pod{{ObjectMeta: metav1.ObjectMeta{Name: "kept", UID: "kept"}}, newInstanceManager()}
				s.refusals = map[types.UID]belay.Blocker{"kept": {Reason: belay.ReasonWebhookDenied, Object: belay.Ref{Name: "kept"}, Message: "No.", Remedy: "Ask."}}
			},
			writes: verbs{forceDeletePod, forceDeletePod}, blocked: reasons{belay.ReasonWebhookDenied},
		},
		"a younger pod is named, and not touched": {
			change: withPod(func(pod *corev1.Pod) { pod.CreationTimestamp = later }),
			writes: verbs{saveJournal}, blocked: reasons{ReasonPodRemains},
		},
		"a younger pod of a deleted Node may be another machine's": {
			change: func(p *policy, s *snapshot) {
				withPod(func(pod *corev1.Pod) {
					pod.CreationTimestamp, pod.Status.Conditions[0].Status = later, corev1.ConditionFalse
				})(p, s)
				s.node = nil
			},
			writes: verbs{saveJournal},
		},
		"a younger attachment keeps no instance manager": {change: withManager(tickets, late), writes: verbs{forceDeletePod}},
		"a pod about to be evicted": {
			change: func(p *policy, s *snapshot) {
				withPod(func(*corev1.Pod) {})(p, s)
				s.node.Spec.Taints = append(s.node.Spec.Taints, corev1.Taint{Key: "x", Effect: corev1.TaintEffectNoExecute})
			},
			writes: verbs{saveJournal}, blocked: reasons{ReasonPodRemains},
		},
		"a ticket keeps the instance manager": {change: withManager(tickets, leaving), blocked: reasons{volume.ReasonDetaching}},
		"without it, the manager goes":        {change: withManager(nil, leaving), writes: verbs{forceDeletePod}, blocked: reasons{volume.ReasonDetaching}},
		"an orphaned ticket":                  {change: withManager(tickets), writes: verbs{releaseVolumes}, blocked: reasons{longhorn.ReasonTicketRemains}},
		"an unconfirmed migration keeps the instance manager": {
			change: func(p *policy, s *snapshot) {
				withManager(nil)(p, s)
				s.remains.handovers = []belay.Ref{{Name: "v"}}
			},
			blocked: reasons{longhorn.ReasonMigrating},
		},
		"KubeVirt's heartbeat": {
			change: func(_ *policy, s *snapshot) {
				s.node.Annotations[kubevirt.AnnotationHeartbeat], s.journal.Workloads = "now", []workload{{Kind: kubevirt.VMIs.Kind}}
			},
			writes: verbs{backdateHeartbeat, saveJournal},
		},
		"started, with a VMI left": {
			change: cleared(func(p *policy, s *snapshot) {
				p.PowerOff, s.journal.Asked, s.placement.stranded = true, []string{"bmc"}, []belay.Ref{{Name: "vm"}}
			}),
			writes: verbs{takeLocks, powerOn}, blocked: reasons{ReasonVMIRemains},
		},
		"attested, so left off": {
			change: cleared(func(p *policy, s *snapshot) {
				p.PowerOff, s.journal.Asked, s.evidence.Strength = true, []string{"bmc"}, fencing.Attested
			}),
			writes: verified, done: true,
		},
		"attested, and started on request": {
			change: cleared(func(p *policy, s *snapshot) {
				p.PowerOff, p.PowerOn, s.journal.Asked, s.evidence.Strength = true, true, []string{"bmc"}, fencing.Attested
			}),
			writes: append(slices.Clone(verified), takeLocks, powerOn),
		},
		"not ours to start": {change: cleared(func(p *policy, _ *snapshot) { p.PowerOff = true }), writes: verified, done: true},
		"gone, and kept":    {change: cleared(func(_ *policy, s *snapshot) { s.evidence.State = fencing.Gone }), writes: verified, done: true},
		"only off":          {change: cleared(func(p *policy, _ *snapshot) { p.DeleteGoneNodes = true }), writes: verified, done: true},
		"gone, and deleted": {
			change: cleared(func(p *policy, s *snapshot) { p.DeleteGoneNodes, s.evidence.State = true, fencing.Gone }),
			writes: append(slices.Clone(verified), deleteNode),
		},
	})
}

func TestReturn(t *testing.T) {
	back := func() (policy, snapshot) {
		p, _ := dueForPowerOff()
		s := snapshot{name: "a", node: newNode("a", corev1.ConditionTrue), outage: "o2", renewing: true, voidRecord: true, journal: journal{Node: "a"}, stored: &corev1.ConfigMap{}}
		s.node.Spec.Taints = []corev1.Taint{ourTaint}
		return p, s
	}
	unready := func(_ *policy, s *snapshot) { s.node.Status.Conditions[0].Status = corev1.ConditionFalse }
	testDecisions(t, back, map[string]decisionCase{
		"the outage ends": {change: func(_ *policy, s *snapshot) { s.journal.Outage, s.journal.Token = "o1", "t1" }, writes: verbs{settleToken, saveJournal}},
		"clean":           {writes: verbs{removeTaint, removeVoid, releaseLocks, deleteJournal}, done: true},
		"only a void record is left": {
			change: func(_ *policy, s *snapshot) { s.node.Spec.Taints, s.stored = nil, nil },
			writes: verbs{removeVoid}, done: true,
		},
		"another's taint": {
			change: func(_ *policy, s *snapshot) { s.node.Spec.Taints[0].Value = "nodeshutdown" },
			writes: verbs{removeVoid, releaseLocks, deleteJournal}, done: true,
		},
		"a stale ticket": {
			change:  func(_ *policy, s *snapshot) { s.remains.tickets = []ticket{{id: "va", object: belay.Ref{Name: "v"}}} },
			blocked: reasons{longhorn.ReasonTicketRemains},
		},
		"a stale ticket, and Harvester has lifted the taint": {
			change: func(_ *policy, s *snapshot) {
				s.node.Spec.Taints, s.remains.tickets = nil, []ticket{{id: "va", object: belay.Ref{Name: "v"}}}
			},
			blocked: reasons{longhorn.ReasonTicketRemains},
		},
		"a terminating pod and a new attachment": {
			change: func(_ *policy, s *snapshot) {
				s.remains = remains{pods: []*corev1.Pod{newPod("db", "StatefulSet")}, attachments: []volume.Attachment{newAttachment("va")}}
				s.stored.CreationTimestamp = metav1.NewTime(epoch)
				s.remains.pods[0].DeletionTimestamp = &metav1.Time{}
				s.remains.attachments[0].Object.CreationTimestamp = metav1.NewTime(epoch.Add(time.Second))
			},
			writes: verbs{removeTaint, removeVoid, releaseLocks, deleteJournal}, done: true,
		},
		"Harvester has lifted the taint, and left its mark": {
			change: func(_ *policy, s *snapshot) { s.node.Spec.Taints, s.node.Annotations[annotationFenced] = nil, "" },
			writes: verbs{removeTaint, removeVoid, releaseLocks, deleteJournal}, done: true,
		},
		"not Ready": {change: unready, blocked: reasons{ReasonNodeNotReady}},
		"not Ready, with a pod and a power-off pending": {
			change: func(p *policy, s *snapshot) {
				unready(p, s)
				s.journal.Asked, s.remains.pods = []string{"bmc"}, []*corev1.Pod{newPod("db", "StatefulSet")}
			},
			writes: verbs{removeTaint, powerOn}, blocked: reasons{ReasonNodeNotReady},
		},
		"a power-off that cannot be withdrawn is never forgotten": {
			change: func(_ *policy, s *snapshot) { s.journal.Asked, s.backFor = []string{"bmc"}, time.Hour },
			writes: verbs{removeTaint, removeVoid, releaseLocks, powerOn},
		},
		"deleted, with a volume": {
			change: func(_ *policy, s *snapshot) {
				s.node, s.remains.attachments = nil, []volume.Attachment{newAttachment("va")}
			},
			blocked: reasons{belay.ReasonFencingRequired},
		},
	})
}
