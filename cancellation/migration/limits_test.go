package migration

import (
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

var sourceUpgrading = nodeIs("a", node{ready: true, upgrading: true})

func cancelledAs(kind cancellation.CauseKind) edit {
	return func(s *snapshot) { s.token = owner.Cancel(kind, "test").Applied(s.token, s.now) }
}

func annotatedWith(key string) edit {
	return func(s *snapshot) { metav1.SetMetaDataAnnotation(&s.migration.ObjectMeta, key, "") }
}

func hasReason(blockers []belay.Blocker, reason belay.Reason) bool {
	return slices.ContainsFunc(blockers, func(b belay.Blocker) bool { return b.Reason == reason })
}

func TestTimeAbortsNothingOnANodeThatIsBeingUpgraded(t *testing.T) {
	overdue, inherited := cancelledAs(cancellation.CauseDeadline), cancelledAs(cancellation.CauseParent)
	below := func(kinds ...cancellation.CauseKind) edit {
		return func(s *snapshot) {
			for _, kind := range kinds {
				s.ancestors = append(s.ancestors, owner.Cancel(kind, "test").Applied(cancellation.Token{}, noon))
			}
		}
	}
	for name, tc := range map[string]struct {
		edits  []edit
		spared bool
	}{
		"a deadline":                  {[]edit{overdue}, true},
		"a lapse":                     {[]edit{cancelledAs(cancellation.CauseLapsed)}, true},
		"a parent's lapse":            {[]edit{inherited, below(cancellation.CauseLapsed)}, true},
		"a grandparent's deadline":    {[]edit{inherited, below(cancellation.CauseParent, cancellation.CauseDeadline)}, true},
		"a parent that has gone":      {[]edit{inherited}, true},
		"a person":                    {[]edit{calledOff}, false},
		"a person, through the drain": {[]edit{inherited, below(cancellation.CauseRequested)}, false},
		"the drain, later":            {[]edit{overdue, below(cancellation.CauseRequested)}, false},
		"the annotation, later":       {[]edit{overdue, annotatedWith(cancellation.AnnotationAbort)}, false},
		"deleting the Lease, later":   {[]edit{overdue, func(s *snapshot) { s.token.Deleted = noon }}, false},
		"the upgrade is the target's": {[]edit{overdue, nodeIs("a", node{ready: true}), nodeIs("b", node{ready: true, upgrading: true})}, false},
	} {
		for _, phase := range []edit{scheduled, copying} {
			p := decide(queued(append([]edit{phase, sourceUpgrading}, tc.edits...)...))
			if hasReason(p.compute.blockers, ReasonSparedForUpgrade) != tc.spared || (len(p.compute.writes)+len(p.storage.writes) == 0) != tc.spared {
				t.Errorf("%s: got %+v", name, p)
			}
		}
	}
	if p := decide(queued(copying, reportsFail, sourceUpgrading, overdue)); !hasReason(p.compute.blockers, belay.ReasonPodRunning) {
		t.Errorf("what failed by itself is not cleaned up: %+v", p)
	}
}

func TestALapse(t *testing.T) {
	for name, tc := range map[string]struct {
		s             *snapshot
		lapsed, named bool
	}{
		"inside the window": {s: queued(copying, nodeIs("b", node{}), sourceUpgrading, after(299*time.Second))},
		"past it":           {s: queued(copying, nodeIs("b", node{}), after(300*time.Second)), lapsed: true},
		"during an upgrade": {s: queued(copying, nodeIs("b", node{}), sourceUpgrading, after(time.Hour)), named: true},
	} {
		if h := checkHealth(tc.s); h.lapsed != tc.lapsed || hasReason(h.blockers, ReasonSparedForUpgrade) != tc.named {
			t.Errorf("%s: got %+v", name, h)
		}
	}
}

func TestASignOfProgressRenewsOnce(t *testing.T) {
	s, renewals := queued(handedOff), 0
	s.migration.Status.Transitions = []kubevirt.Transition{{Phase: kubevirt.PhasePreparingTarget, Time: metav1.NewTime(noon.Add(10 * time.Second))}}
	for s.now = noon.Add(10 * time.Second); s.now.Before(noon.Add(time.Minute)); s.now = s.now.Add(20 * time.Millisecond) {
		if checkHealth(s).renew {
			s.token.Renewed, renewals = s.now, renewals+1
		}
	}
	if renewals != 1 {
		t.Errorf("it renewed %d times", renewals)
	}
}

func TestAQueuedMigrationShowsWhatItWaitsFor(t *testing.T) {
	for condition, want := range map[string]string{
		"migrationRejectedByResourceQuota": "ResourceQuota",
		"migrationBlockedByUtilityVolumes": "utility volumes",
		"migrationBlockedByBackup":         "backup",
	} {
		waiting := func(s *snapshot) {
			s.migration.Status.Conditions = []kubevirt.Condition{{Type: condition, Status: "True"}}
		}
		if h := checkHealth(queued(waiting, after(time.Hour))); !h.renew || !hasReason(h.blockers, ReasonMigrationQueued) || !strings.Contains(h.blockers[0].Message, want) {
			t.Errorf("%s: got %+v", condition, h)
		}
		if h := checkHealth(queued(waiting, copying)); len(h.blockers) > 0 {
			t.Errorf("%s, once it has begun: got %+v", condition, h)
		}
	}
}

func TestAWorkloadUpdateReturnsWhileItsCauseLasts(t *testing.T) {
	update := annotatedWith(kubevirt.AnnotationWorkloadUpdate)
	outdated := func(s *snapshot) { s.vmi.Labels = map[string]string{"kubevirt.io/outdatedLauncherImage": ""} }
	pending := func(kind, status string) edit {
		return func(s *snapshot) { s.vmi.Status.Conditions = []kubevirt.Condition{{Type: kind, Status: status}} }
	}
	for name, tc := range map[string]struct {
		edits []edit
		why   string
	}{
		"an old launcher":     {[]edit{update, outdated}, "launcher"},
		"more CPUs":           {[]edit{update, pending("HotVCPUChange", "True")}, "CPUs"},
		"more memory":         {[]edit{update, pending("HotMemoryChange", "True")}, "memory"},
		"another network":     {[]edit{update, pending("MigrationRequired", "True")}, "networks"},
		"a change given up":   {[]edit{update, pending("HotMemoryChange", "False")}, ""},
		"somebody else's":     {[]edit{outdated}, ""},
		"the guest has moved": {[]edit{update, outdated, arrived}, ""},
	} {
		got := queued(append([]edit{copying, calledOff}, tc.edits...)...).returning()
		if (len(got) == 0) != (tc.why == "") || len(got) > 0 && !strings.Contains(got[0].Message, tc.why) {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
