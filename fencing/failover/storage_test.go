package failover

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	clocktesting "k8s.io/utils/clock/testing"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/storagefence"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

var lost = reading{err: errors.New("no route to host"), lost: true}

func newUser(name string, claims ...string) user {
	u := user{pod: newPod(name, "StatefulSet")}
	u.pod.UID = types.UID(name)
	for _, claim := range claims {
		u.disks = append(u.disks, disk{name: "claim " + claim, pv: simPV(claim)})
	}
	return u
}

func offered(name string) storagefence.Volume {
	return storagefence.Volume{PV: name, Driver: simDriver, Handle: name}
}

// dueForStorageFence is dueForPowerOff with its sources lost, and one pod that can be fenced.
func dueForStorageFence() (policy, snapshot) {
	p, s := dueForPowerOff()
	p.FenceLonghorn, s.readings, s.node.Status.NodeInfo.BootID, s.unreadyFor = true, []reading{lost, lost}, "boot", 0
	s.storage = storage{users: []user{newUser("db", "data")}, offers: map[string]storagefence.Offer{"data": {Volume: offered("data")}}}
	return p, s
}

func TestAStorageFenceBegins(t *testing.T) {
	begins := verbs{takeLocks, commitToken, beginFence, releaseLocks}
	// Without PowerOff, only the storage fence's own blockers show.
	held := func(reason belay.Reason, change func(*policy, *snapshot)) decisionCase {
		return decisionCase{blocked: reasons{reason}, change: func(p *policy, s *snapshot) {
			p.Fencers, p.PowerOff, s.readings = nil, false, nil
			change(p, s)
		}}
	}
	failed := reasons{ReasonFencerFailed, ReasonFencerFailed}
	testDecisions(t, dueForStorageFence, map[string]decisionCase{
		"with the sources lost": {writes: begins, blocked: failed},
		"not unasked":           {change: func(p *policy, _ *snapshot) { p.FenceLonghorn = false }, blocked: append(failed[:2:2], ReasonNodeSilent)},
		"not while a source has only just failed": {
			change:  func(_ *policy, s *snapshot) { s.readings[0].lost = false },
			blocked: append(failed[:2:2], ReasonNodeSilent),
		},
		"a source that answers goes first": {
			change: func(_ *policy, s *snapshot) { s.readings[0], s.unreadyFor = running, time.Minute },
			writes: verbs{takeLocks, commitToken, saveJournal, powerOff}, blocked: reasons{ReasonFencerFailed, ReasonPowerOffPending},
		},
		"until it has had its turn": {
			change: func(_ *policy, s *snapshot) {
				s.readings[0], s.unreadyFor, s.journal.Exhausted, s.journal.Attempts = running, time.Minute, true, []attempt{{Fencer: "bmc"}}
			},
			writes: begins[:3], blocked: reasons{ReasonFencerFailed},
		},
		"a machine that is seen to run has the whole grace": {
			change:  func(p *policy, s *snapshot) { p.PowerOff, s.readings[0] = false, running },
			blocked: reasons{ReasonFencerFailed, ReasonNodeSilent},
		},
		"within the grace": held(ReasonNodeSilent, func(_ *policy, s *snapshot) { s.silentFor = 41 * time.Second }),
		"after a storm":    held(ReasonNodeSilent, func(_ *policy, s *snapshot) { s.calmFor = 29 * time.Second }),
		"still Ready":      held(ReasonNodeSilent, func(_ *policy, s *snapshot) { s.node.Status.Conditions[0].Status = corev1.ConditionTrue }),
		"in a storm":       held(ReasonTooFewHealthy, func(_ *policy, s *snapshot) { s.peers[1].healthy = false }),
		"cordoned":         held(ReasonExcluded, func(_ *policy, s *snapshot) { s.node.Spec.Unschedulable = true }),
		"our own node":     held(ReasonOwnNode, func(p *policy, _ *snapshot) { p.Self = "a" }),
		"no boot ID":       held(belay.ReasonFencingRequired, func(_ *policy, s *snapshot) { s.node.Status.NodeInfo.BootID = "" }),
		"nothing to move":  held(belay.ReasonFencingRequired, func(_ *policy, s *snapshot) { s.storage.users = nil }),
		"a second volume":  held(ReasonVolumeNotFenced, func(_ *policy, s *snapshot) { s.storage.users[0] = newUser("db", "data", "other") }),
		"a neighbour that shares the volume and must stay": held(ReasonVolumeNotFenced, func(_ *policy, s *snapshot) {
			s.storage.users = append(s.storage.users, newUser("neighbour", "data", "other"))
		}),
		"a pod that tolerates": held(ReasonVolumeNotFenced, func(_ *policy, s *snapshot) {
			s.storage.users[0].pod.Spec.Tolerations = []corev1.Toleration{{Operator: "Exists"}}
		}),
		"a second volume that is only read": {writes: begins, blocked: failed, change: func(_ *policy, s *snapshot) {
			s.storage.users[0] = newUser("db", "data", "other")
			s.storage.users[0].disks[1].readOnly = true
		}},
		"a stranger that must stay": {
			change: func(_ *policy, s *snapshot) { s.storage.users = append(s.storage.users, newUser("stranger", "other")) },
			writes: begins, blocked: append(failed[:2:2], ReasonVolumeNotFenced),
		},
	})
}

func TestAStorageFenceIsTended(t *testing.T) {
	proven := func() (policy, snapshot) {
		p, s := dueForStorageFence()
		v := offered("data")
		v.Proven, s.readings, s.token.State, s.node.Spec.Taints = true, nil, cancellation.Committed, []corev1.Taint{storageTaint}
		s.storage.fence = &storagefence.Fence{Node: "a", BootID: "boot", Workloads: []storagefence.Workload{{Outage: "o1", Pods: []types.UID{"db"}, Volumes: []storagefence.Volume{v}}}}
		s.storage.steps = [][]storagefence.Step{{{Stage: storagefence.Holds}}}
		return p, s
	}
	at := func(s *snapshot, stage storagefence.Stage, writes bool) {
		if s.storage.steps[0][0].Stage = stage; writes {
			s.storage.steps[0][0].Write = &engine.Write{Action: belay.Action{Verb: "fence"}}
		}
		s.storage.fence.Workloads[0].Volumes[0].Proven = false
	}
	back := func(s *snapshot, boot string) {
		s.node.Status.Conditions[0].Status, s.node.Status.NodeInfo.BootID = corev1.ConditionTrue, boot
		s.outage, s.silentFor, s.journal, s.stored = "o2", 0, journal{Node: "a"}, nil
	}
	pending := reasons{ReasonStorageFencePending}
	testDecisions(t, proven, map[string]decisionCase{
		"it holds":        {writes: verbs{saveJournal, releaseFencedPod}, blocked: pending},
		"the taint first": {change: func(_ *policy, s *snapshot) { s.node.Spec.Taints = nil }, writes: verbs{addStorageTaint}, blocked: pending},
		"it has begun":    {change: func(_ *policy, s *snapshot) { at(s, storagefence.Begun, true) }, writes: verbs{fenceVolume}, blocked: pending},
		"the first write": {change: func(_ *policy, s *snapshot) { at(s, storagefence.Untouched, true) }, writes: verbs{fenceVolume}, blocked: pending},
		"not in a storm that came since": {
			change:  func(_ *policy, s *snapshot) { at(s, storagefence.Untouched, true); s.peers[1].healthy = false },
			blocked: reasons{ReasonTooFewHealthy, ReasonStorageFencePending},
		},
		"nor with the others uncounted": {
			change: func(_ *policy, s *snapshot) { at(s, storagefence.Untouched, true); s.peers = nil }, blocked: pending,
		},
		"a storm stops none that has begun": {
			change: func(_ *policy, s *snapshot) { at(s, storagefence.Begun, true); s.peers[1].healthy = false },
			writes: verbs{fenceVolume}, blocked: pending,
		},
		"another machine of that name lifts nothing": {
			change: func(_ *policy, s *snapshot) {
				back(s, "next")
				at(s, storagefence.Begun, false)
				s.storage.fence.Machine, s.node.Status.NodeInfo.SystemUUID = "old", "new"
			},
			blocked: reasons{ReasonRebootRequired},
		},
		"the proof is stored before it is used": {
			change: func(_ *policy, s *snapshot) { at(s, storagefence.Proven, false) }, writes: verbs{saveFence}, blocked: pending,
		},
		"a disk that came since": {
			change:  func(_ *policy, s *snapshot) { s.storage.users[0] = newUser("db", "data", "hotplugged") },
			blocked: reasons{ReasonVolumeNotFenced, ReasonStorageFencePending},
		},
		"a pod that came since, and a volume that is still mounted": {
			change: func(_ *policy, s *snapshot) {
				s.storage.users[0].pod.UID, s.node.Status.VolumesInUse = "later", []corev1.UniqueVolumeName{uniqueName(offered("data"))}
				s.storage.attached = map[string]bool{kube.AttachmentName(simDriver, "data", "a"): true}
			},
			writes: verbs{markUnmounted}, blocked: reasons{ReasonStorageFencePending, ReasonStorageFencePending},
		},
		"no sign of life voids it": {change: func(_ *policy, s *snapshot) { back(s, "boot") }, writes: verbs{releaseFencedPod}, blocked: reasons{ReasonRebootRequired}},
		"nor stops one that has begun": {
			change: func(_ *policy, s *snapshot) { back(s, "boot"); at(s, storagefence.Begun, true) },
			writes: verbs{fenceVolume}, blocked: reasons{ReasonRebootRequired},
		},
		"but none begins on a node that is back": {change: func(_ *policy, s *snapshot) { back(s, "boot"); at(s, storagefence.Untouched, true) }, blocked: pending},
		"and it is then withdrawn": {
			change: func(_ *policy, s *snapshot) {
				back(s, "boot")
				at(s, storagefence.Untouched, true)
				s.storage.lapsedFor = time.Minute
			},
			writes: verbs{saveFence}, blocked: pending,
		},
		"once what it prepared is undone": {
			change: func(_ *policy, s *snapshot) {
				back(s, "boot")
				at(s, storagefence.Untouched, true)
				s.storage.lapsedFor, s.storage.steps[0][0].Undo = time.Minute, &engine.Write{Action: belay.Action{Verb: "undo"}}
			},
			writes: verbs{fenceVolume}, blocked: pending,
		},
		"after a reboot, a pod whose volume was taken still goes": {change: func(_ *policy, s *snapshot) { back(s, "next") }, writes: verbs{stopFencedPod}},
		"one whose volume is unfenced stays": {
			change: func(_ *policy, s *snapshot) { back(s, "next"); at(s, storagefence.Lifted, false) }, writes: verbs{saveFence},
		},
		"the taint last": {change: func(_ *policy, s *snapshot) { back(s, "next"); s.storage = storage{} }, writes: verbs{removeStorageTaint}},
		"an unreadable fence keeps the taint": {
			change: func(_ *policy, s *snapshot) { back(s, "next"); s.storage = storage{err: errLost} }, blocked: pending,
		},
	})
}

func TestWhatAPodCanWriteTo(t *testing.T) {
	launcher, hotplug := newPod("root", kubevirt.VMIs.Kind), newPod("pending", "Pod")
	launcher.UID, launcher.Labels = "launcher", map[string]string{kubevirt.LabelComponent: kubevirt.ComponentLauncher}
	hotplug.Labels = map[string]string{kubevirt.LabelComponent: kubevirt.ComponentHotplug}
	hotplug.OwnerReferences = []metav1.OwnerReference{{UID: "launcher", Controller: ptr.To(true)}}
	launcher.Spec.Containers = []corev1.Container{{VolumeMounts: []corev1.VolumeMount{{Name: "iso", ReadOnly: true}, {Name: "host"}}}}
	launcher.Spec.Volumes = append(launcher.Spec.Volumes,
		corev1.Volume{Name: "tmp", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}},
		corev1.Volume{Name: "iso", VolumeSource: corev1.VolumeSource{NFS: &corev1.NFSVolumeSource{}}},
		corev1.Volume{Name: "lun", VolumeSource: corev1.VolumeSource{ISCSI: &corev1.ISCSIVolumeSource{}}},
		corev1.Volume{Name: "host", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{}}},
	)
	var writable []string
	for _, d := range joinUsers([]*corev1.Pod{launcher, hotplug}, nil, nil)[0].disks {
		if !d.readOnly {
			writable = append(writable, d.name)
		}
	}
	if want := []string{"claim root", "volume lun", "volume host", "claim pending"}; !slices.Equal(writable, want) {
		t.Errorf("the launcher can write to %s", strings.Join(writable, ", "))
	}
}

func TestAnUnbegunFenceLapsesOnAnExcludedNode(t *testing.T) {
	for name, tc := range map[string]struct {
		selector  labels.Selector
		withdrawn bool
	}{
		"its own controller withdraws it":     {labels.Everything(), true},
		"that of other nodes leaves it alone": {labels.Nothing(), false},
	} {
		t.Run(name, func(t *testing.T) {
			p, s := dueForStorageFence()
			p.selector, s.readings, s.node.Spec.Unschedulable, s.node.Spec.Taints = tc.selector, nil, true, []corev1.Taint{storageTaint}
			s.storage.fence = &storagefence.Fence{Node: "a", BootID: "boot", Workloads: []storagefence.Workload{{Outage: "o1", Volumes: []storagefence.Volume{offered("data")}}}}
			s.storage.steps = [][]storagefence.Step{{{Stage: storagefence.Untouched}}}
			clock := clocktesting.NewFakeClock(epoch)
			m := newMemory(clock)
			m.placeStorage(p, &s)
			clock.Step(withdrawAfter)
			m.placeStorage(p, &s)
			if got := decide(p, s).verbs(); slices.Contains(got, saveFence) != tc.withdrawn {
				t.Errorf("got %q", got)
			}
		})
	}
}

func TestAPodElsewhereGivesALauncherNoDisk(t *testing.T) {
	launcher, stranger := newPod("root", kubevirt.VMIs.Kind), newPod("unbound", "Pod")
	launcher.UID, launcher.Labels = "launcher", map[string]string{kubevirt.LabelComponent: kubevirt.ComponentLauncher}
	stranger.Namespace, stranger.Labels = "elsewhere", map[string]string{kubevirt.LabelComponent: kubevirt.ComponentHotplug}
	stranger.OwnerReferences[0].UID = launcher.UID
	if disks := joinUsers([]*corev1.Pod{launcher, stranger}, nil, nil)[0].disks; len(disks) != 1 {
		t.Errorf("the launcher has %v", disks)
	}
}
