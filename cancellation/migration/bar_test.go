package migration

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

func TestWhatTheBarAllows(t *testing.T) {
	const object, set, stop, lift = "delete move", "bar vm", "delete launcher-b", "lift the bar on vm"
	barredFor := func(uid string) edit {
		return func(s *snapshot) { s.vmi.Labels = map[string]string{policy.LabelBarred: uid} }
	}
	barred := barredFor("move-uid")
	hotplugged := func(s *snapshot) {
		pod := launcherOn("b", s.subject.UID)
		pod.Name, pod.Labels[kubevirt.LabelComponent] = "hotplug", kubevirt.ComponentHotplug
		s.pods = append([]*corev1.Pod{pod}, s.pods...)
	}
	stopping := func(s *snapshot) { s.targetLauncher().DeletionTimestamp = &metav1.Time{Time: noon} }
	separateOnObject := func(s *snapshot) {
		s.migration.Status.MigrationState = &kubevirt.MigrationState{SourceStateClaim: "state-a", TargetStateClaim: "state-b"}
	}
	for name, tc := range map[string]struct {
		edits []edit
		// with and without are the writes when the policy is in force, and when it is not.
		with, without []string
	}{
		"before the handoff":          {[]edit{scheduled}, []string{object}, []string{object}},
		"before the ports":            {[]edit{handedOff}, []string{object, set}, []string{object}},
		"after the ports":             {[]edit{portsPublished, objectMarked}, nil, nil},
		"barred":                      {[]edit{handedOff, objectMarked, barred}, []string{stop}, nil},
		"barred, with a hotplug pod":  {[]edit{handedOff, objectMarked, barred, hotplugged}, []string{stop}, nil},
		"barred, and stopping":        {[]edit{handedOff, objectGone, barred, stopping}, nil, nil},
		"barred, stopped, not failed": {[]edit{handedOff, objectMarked, barred, targetGone}, nil, nil},
		"barred, and failed":          {[]edit{handedOff, barred, targetGone, controllerFails(""), objectGone}, []string{lift}, []string{lift}},
		"barred, and over":            {[]edit{handedOff, barred, targetGone, objectGone}, []string{lift}, []string{lift}},
		"overtaken with no policy":    {[]edit{portsPublished, objectMarked, barred}, []string{lift}, []string{lift}},
		"another's bar":               {[]edit{handedOff, objectMarked, barredFor("earlier")}, []string{lift}, []string{lift}},
		"a later migration's bar":     {[]edit{handedOff, targetGone, objectGone, overwritten("a", "c"), barredFor("later")}, nil, nil},

		"it would start the recovery Job": {[]edit{handedOff, objectMarked, separateState}, nil, nil},
		"so says only the migration":      {[]edit{handedOff, objectMarked, separateOnObject}, nil, nil},
		"a target that is not Ready":      {[]edit{handedOff, objectMarked, barred, nodeIs("b", node{})}, nil, nil},
		"no launcher on the source":       {[]edit{handedOff, objectMarked, barred, sourceGone}, nil, nil},
		"a storage migration":             {[]edit{handedOff, listsVolumes, movesStorage}, nil, nil},
		"across clusters":                 {[]edit{handedOff, objectMarked, sends()}, nil, nil},
	} {
		for inForce, want := range map[bool][]string{true: tc.with, false: tc.without} {
			s := queued(append([]edit{calledOff}, tc.edits...)...)
			s.barWorks = inForce && s.wantsBar()
			p := decide(s)
			var writes []string
			for _, w := range p.compute.writes {
				writes = append(writes, w.Verb+" "+w.Object.Name)
			}
			if !slices.Equal(writes, want) || s.barred() && p.compute.done {
				t.Errorf("%s, in force %t: got the writes %q, want %q; done: %t", name, inForce, writes, want, p.compute.done)
			}
		}
	}
}

func TestAStatusNeverGoesBack(t *testing.T) {
	settled := noon.Add(time.Second)
	order := []vmStatus{
		{UID: "first", Opened: noon, State: cancellation.Active},
		{UID: "first", Opened: noon, State: cancellation.Cancelled},
		{UID: "first", Opened: noon, State: cancellation.Cancelled, Outcome: cancellation.Aborted},
		{UID: "first", Opened: noon, State: cancellation.Cancelled, Outcome: cancellation.Aborted, Settled: &settled},
		{UID: "second", Opened: settled, State: cancellation.Active},
	}
	for i, status := range order {
		for j, shown := range order {
			if got := status.behind(shown, settled); got != (i < j) {
				t.Errorf("status %d is behind status %d: %t", i, j, got)
			}
		}
	}
	if order[0].behind(vmStatus{UID: "forged", Opened: noon.Add(time.Hour)}, noon) {
		t.Error("a status from the future stays")
	}
}
