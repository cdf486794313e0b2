package migration

import (
	"cmp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

func TestWhatACancelMayTouch(t *testing.T) {
	const object, target, source = "delete move", "delete launcher-b", "force-delete launcher-a"
	failedElsewhere := func(s *snapshot) { s.token = owner.Cancel(cancellation.CauseFailed, "test").Applied(s.token, s.now) }
	unlinked := func(s *snapshot) { s.linked = false }
	for name, tc := range map[string]struct {
		edits   []edit
		writes  []string
		blocker belay.Reason
	}{
		"queued":                  {nil, []string{object}, ReasonMigrationRunning},
		"before the handoff":      {[]edit{scheduled}, []string{object}, belay.ReasonPodRunning},
		"over before the handoff": {[]edit{scheduled, objectGone}, []string{target}, belay.ReasonPodRunning},
		"before the ports":        {[]edit{handedOff}, []string{object}, ReasonAwaitingTarget},
		"gone before the ports":   {[]edit{handedOff, objectGone}, nil, ReasonAwaitingTarget},
		"fenced before the ports": {[]edit{handedOff, objectMarked, nodeIs("b", node{fenced: true})}, []string{"force-" + target}, belay.ReasonPodRunning},
		"failed before the ports": {[]edit{handedOff, controllerFails(""), objectGone}, []string{target}, belay.ReasonPodRunning},
		"ports published":         {[]edit{portsPublished}, []string{object}, ReasonAwaitingSource},
		"a silent source":         {[]edit{copying, objectMarked, nodeIs("a", node{})}, nil, ReasonSourceSilent},
		"failed":                  {[]edit{copying, reportsFail, reportsDone, objectGone}, []string{target}, belay.ReasonPodRunning},
		"failed, and not over":    {[]edit{copying, reportsFail}, nil, belay.ReasonPodRunning},

		"failed by 1.8's controller": {[]edit{copying, controllerFails(""), objectGone}, nil, ReasonGuestUnlocated},
		"failed by 1.9's controller": {[]edit{portsPublished, controllerFails("Target pod is down"), objectGone}, nil, ReasonGuestUnlocated},
		"so, with a cut-off target":  {[]edit{copying, controllerFails(""), objectGone, targetGone, nodeIs("b", node{})}, nil, belay.ReasonFencingRequired},
		"so, with a fenced target":   {[]edit{copying, controllerFails(""), objectGone, targetGone, nodeIs("b", node{fenced: true})}, nil, ReasonGuestUnlocated},
		"so, and then overwritten":   {[]edit{copying, controllerFails(""), objectGone, sourceGone, overwritten("a", "c")}, nil, ReasonGuestUnlocated},
		"failed by 1.9's handler":    {[]edit{copying, controllerFails("Live migration aborted "), objectGone}, []string{target}, belay.ReasonPodRunning},
		"a recovery Job":             {[]edit{handedOff, separateState, objectMarked, targetGone}, nil, ReasonStateRecovery},

		"a storage migration":               {[]edit{copying, listsVolumes, movesStorage}, nil, ReasonStorageMigration},
		"after a migration across clusters": {[]edit{copying, listsVolumes}, []string{object}, ReasonAwaitingSource},
		"across clusters, before 1.6.2":     {[]edit{copying, listsVolumes, sends()}, nil, ReasonCrossCluster},
		"across clusters":                   {[]edit{copying, listsVolumes, sends(kubevirt.FinalizerSynchronization)}, []string{object}, ReasonAwaitingSource},

		"post-copy":                    {[]edit{copying, inPostCopy}, nil, ReasonTooLate},
		"the target has the domain":    {[]edit{copying, domainReady}, nil, ReasonTooLate},
		"completed, node unchanged":    {[]edit{copying, reportsDone}, nil, ReasonTooLate},
		"failed in post-copy":          {[]edit{copying, inPostCopy, reportsFail}, nil, ReasonGuestUnlocated},
		"failed with the domain ready": {[]edit{copying, domainReady, reportsFail}, nil, ReasonGuestUnlocated},
		"failed, but on the target":    {[]edit{copying, reportsFail, arrived, objectGone}, nil, belay.ReasonPodRunning},
		"the winner migrates on":       {[]edit{copying, arrived, objectGone, overwritten("b", "c")}, nil, belay.ReasonPodRunning},
		"the VMI has ended":            {[]edit{copying, vmiFailed, objectGone}, nil, belay.ReasonPodRunning},
		"only the token names the VMI": {[]edit{scheduled, objectGone, unlinked}, nil, belay.ReasonPodRunning},

		"a participant failed":                    {[]edit{copying, failedElsewhere}, []string{object}, ReasonAwaitingSource},
		"a target whose kubelet is down":          {[]edit{handedOff, nodeIs("b", node{})}, []string{object}, belay.ReasonFencingRequired},
		"ended, with a fenced source and no disk": {[]edit{copying, vmiFailed, objectGone, nodeIs("a", node{fenced: true})}, []string{source}, belay.ReasonPodRunning},
		"a dead target":                           {[]edit{copying, reportsFail, objectGone, nodeIs("b", node{})}, []string{target}, belay.ReasonFencingRequired},
		"a fenced target":                         {[]edit{copying, reportsFail, nodeIs("b", node{fenced: true})}, []string{"force-" + target}, belay.ReasonPodRunning},
		"a dead source that lost":                 {[]edit{copying, arrived, objectGone, nodeIs("a", node{})}, nil, belay.ReasonFencingRequired},
		"a fenced source that lost":               {[]edit{copying, arrived, objectGone, nodeIs("a", node{fenced: true})}, []string{source}, belay.ReasonPodRunning},
	} {
		t.Run(name, func(t *testing.T) {
			p := decide(queued(append([]edit{calledOff}, tc.edits...)...))
			var writes []string
			for _, w := range slices.Concat(p.compute.writes, p.storage.writes) {
				writes = append(writes, w.Verb+" "+w.Object.Name)
			}
			if !slices.Equal(writes, tc.writes) || p.outcome != "" {
				t.Errorf("got the writes %q and the outcome %q, want %q and none", writes, p.outcome, tc.writes)
			}
			if !slices.ContainsFunc(p.compute.blockers, func(b belay.Blocker) bool { return b.Reason == tc.blocker }) {
				t.Errorf("got the blockers %v, want %s", p.compute.blockers, tc.blocker)
			}
		})
	}
}

func sourceGone(s *snapshot) { s.pods = s.pods[1:] }

func TestTheOutcomeIsWhereTheGuestIs(t *testing.T) {
	stopped := func(nodes ...string) edit {
		return func(s *snapshot) {
			s.pods = slices.DeleteFunc(s.pods, func(pod *corev1.Pod) bool { return slices.Contains(nodes, pod.Spec.NodeName) })
		}
	}
	for want, edits := range map[cancellation.Outcome][]edit{
		cancellation.Aborted:  {copying, reportsFail, stopped("b")},
		cancellation.Migrated: {copying, arrived, stopped("a")},
		cancellation.Lost:     {copying, vmiFailed, stopped("a", "b")},
		"":                    {copying, reportsFail, stopped("a", "b")},
	} {
		if got := decide(queued(append(edits, objectGone, calledOff)...)).outcome; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestAnUnreportedFailureIsSettledByTheSourceOutlastingTheTarget(t *testing.T) {
	steady := []int{0, 60, 120}
	for name, tc := range map[string]struct {
		edits []edit
		// beats are in seconds.
		beats []int
		want  guest.Place
	}{
		"the target has stopped":  {[]edit{targetGone}, steady, guest.OnSource},
		"the target is fenced":    {[]edit{nodeIs("b", node{fenced: true})}, steady, guest.OnSource},
		"one new heartbeat":       {[]edit{targetGone}, []int{0, 0, 60, 60}, guest.Unreported},
		"a handler that restarts": {[]edit{targetGone}, []int{0, 300, 310}, guest.Unreported},
		"and beats again":         {[]edit{targetGone}, []int{0, 300, 310, 370}, guest.OnSource},
		"the target runs":         {nil, steady, guest.Unreported},
		"the target is cut off":   {[]edit{targetGone, nodeIs("b", node{})}, steady, guest.Unreported},
		"the source's pod exited": {[]edit{targetGone, sourceGone}, steady, guest.Unreported},
	} {
		s := queued(append([]edit{copying, controllerFails(""), objectGone, calledOff}, tc.edits...)...)
		for _, beat := range tc.beats {
			s.nodes["a"] = node{ready: true, heartbeat: noon.Add(time.Duration(beat) * time.Second).Format(time.RFC3339)}
			s.watchSource()
			s.facts = decodeFacts(s.facts.encode())
		}
		if got := s.locate(); got != tc.want {
			t.Errorf("%s: the place is %d, want %d", name, got, tc.want)
		}
	}
	forged := queued(copying, controllerFails(""), objectGone, calledOff)
	forged.facts.outlasted = []string{"1", "2", "3"}
	if writes := decide(forged).compute.writes; len(writes) > 0 {
		t.Errorf("a forged fact has a running target stopped: %v", writes)
	}
}

func TestF21NoSuccessWhileAHotpluggedDiskIsUnmounted(t *testing.T) {
	for name, tc := range map[string]struct {
		device  string
		pod     corev1.PodPhase
		blocked bool
	}{
		"its pod runs":          {"sda", corev1.PodRunning, false},
		"its pod was evicted":   {"sda", corev1.PodFailed, true},
		"its next pod is stuck": {"sda", corev1.PodPending, true},
		"it is not plugged yet": {"", corev1.PodPending, false},
	} {
		s, pod := queued(copying, reportsFail, objectGone, targetGone, calledOff), launcherOn("a", "")
		pod.Labels[kubevirt.LabelComponent], pod.Status.Phase = kubevirt.ComponentHotplug, tc.pod
		pod.Spec.Volumes = []corev1.Volume{{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "hot"}}}}
		s.vmi.Spec.Volumes = []kubevirt.Volume{{Name: "disk", PersistentVolumeClaim: kubevirt.Claim{ClaimName: "hot", Hotpluggable: true}}}
		s.vmi.Status.Volumes = []kubevirt.VolumeStatus{{Name: "disk", Target: tc.device}}
		s.pods, s.disksRead = append(s.pods, pod), true
		if p := decide(s); (p.outcome == "") != tc.blocked || tc.blocked && p.storage.blockers[0].Reason != ReasonDiskUnmounted {
			t.Errorf("%s: the outcome is %q, and the blockers are %v", name, p.outcome, p.storage.blockers)
		}
	}
}

func TestOnlyALaterMigrationIsASuccessor(t *testing.T) {
	for age, want := range map[time.Duration]bool{0: true, time.Hour: false} {
		s, other := queued(objectGone, calledOff), launcherOn("c", "another")
		other.CreationTimestamp = metav1.NewTime(noon.Add(-age))
		s.pods = append(s.pods, other)
		if next, _ := s.successor(guest.OnSource); (next != belay.Ref{}) != want {
			t.Errorf("with a pod %s older than the token, the successor is %q", age, next)
		}
	}
}

func TestAGuestInDoubtIsALeftover(t *testing.T) {
	if !decide(queued(copying, domainReady, reportsFail, objectGone, calledOff)).leftovers {
		t.Error("it would get no token")
	}
}

func TestAnActiveTokenPlansNothing(t *testing.T) {
	if p := decide(queued(handedOff)); len(p.compute.writes)+len(p.storage.writes) > 0 || p.outcome != "" {
		t.Errorf("got %+v", p)
	}
}

func TestJudge(t *testing.T) {
	asked := annotations.Request{Abort: true, Reason: "wrong node"}
	timedOut := func(took time.Duration) edit {
		return func(s *snapshot) {
			s.vmi.Spec.Domain.Memory.Guest = ptr.To(resource.MustParse("6Gi"))
			state := s.state()
			state.Failed, state.AbortStatus, state.End = true, "Succeeded", &metav1.Time{Time: noon.Add(took)}
			state.Configuration = &kubevirt.MigrationConfiguration{CompletionTimeoutPerGiB: ptr.To[int64](800), ProgressTimeout: ptr.To[int64](150)}
		}
	}
	givenUp := func(s *snapshot) { s.state().FailureReason = "Live migration has been aborted" }
	abortRelayed := func(s *snapshot) { s.state().AbortRequested = true }
	for name, tc := range map[string]struct {
		s       *snapshot
		request annotations.Request
		state   cancellation.State
		kind    cancellation.CauseKind
		reason  string
	}{
		"healthy":              {s: queued(copying), state: cancellation.Active},
		"asked":                {queued(copying), asked, cancellation.Cancelled, cancellation.CauseAnnotation, "wrong node"},
		"asked in post-copy":   {queued(copying, inPostCopy), asked, cancellation.Committed, "", "post-copy"},
		"asked after a switch": {queued(copying, arrived), asked, cancellation.Committed, "", "switched"},
		"deleted":              {s: queued(copying, objectMarked), state: cancellation.Cancelled, kind: cancellation.CauseSubjectDeleted},
		"deleted amid reads":   {s: queued(copying, abortRelayed, reportsFail), state: cancellation.Cancelled, kind: cancellation.CauseSubjectDeleted},
		"the VMI ended":        {s: queued(copying, vmiFailed), state: cancellation.Cancelled, kind: cancellation.CauseFailed, reason: "has ended"},
		"too slow":             {s: queued(copying, timedOut(5600*time.Second)), state: cancellation.Cancelled, kind: cancellation.CauseFailed, reason: "completion timeout of 5600 s"},
		"given up as stalled":  {s: queued(copying, timedOut(400*time.Second), givenUp), state: cancellation.Cancelled, kind: cancellation.CauseFailed, reason: "for lack of progress: Live migration has been aborted"},
		"hung":                 {s: queued(copying, timedOut(400*time.Second)), state: cancellation.Cancelled, kind: cancellation.CauseFailed, reason: "progress timeout of 150 s"},
	} {
		if got := judge(tc.s, tc.request); cmp.Or(got.State, cancellation.Active) != tc.state || got.Kind != tc.kind || !strings.Contains(got.Reason, tc.reason) {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestRenewal(t *testing.T) {
	pending := func(s *snapshot) { s.targetLauncher().Status.Phase = corev1.PodPending }
	unschedulable := func(s *snapshot) {
		s.targetLauncher().Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Reason: corev1.PodReasonUnschedulable}}
	}
	patient := func(s *snapshot) { s.migration.Annotations = map[string]string{annotationUnschedulableLimit: "600"} }
	beat := noon.Format(time.RFC3339)
	beating := nodeIs("a", node{ready: true, heartbeat: beat})
	seenBefore := func(s *snapshot) { s.token.Facts = map[string]string{factHeartbeat: beat} }
	for name, tc := range map[string]struct {
		s       *snapshot
		renew   bool
		trouble string
	}{
		"not due":                       {s: queued(after(99 * time.Second))},
		"queued for a day":              {s: queued(after(24 * time.Hour)), renew: true},
		"pending":                       {s: queued(scheduled, pending, after(899*time.Second)), renew: true},
		"pending past the limit":        {s: queued(scheduled, pending, after(900*time.Second)), trouble: "15m0s"},
		"unschedulable past the limit":  {s: queued(scheduled, pending, unschedulable, after(300*time.Second)), trouble: "5m0s"},
		"with a limit of its own":       {s: queued(scheduled, pending, unschedulable, patient, after(599*time.Second)), renew: true},
		"prepared for over a window":    {s: queued(handedOff, after(301*time.Second)), trouble: "not prepared"},
		"copying for a day":             {s: queued(copying, after(24*time.Hour)), renew: true},
		"a lost target":                 {s: queued(copying, nodeIs("b", node{}), after(time.Hour)), trouble: "node b is not Ready"},
		"a lost handler":                {s: queued(copying, beating, seenBefore, after(141*time.Second)), trouble: "no heartbeat"},
		"a handler whose clock is slow": {s: queued(copying, beating, after(141*time.Second)), renew: true},
	} {
		if got := checkHealth(tc.s); got.renew != tc.renew || (got.trouble == "") != (tc.trouble == "") || !strings.Contains(got.trouble, tc.trouble) {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestFactsThatNameNoObjectAreDropped(t *testing.T) {
	got := decodeFacts(map[string]string{factVMI: "../nodes", factSource: "a", factTarget: "%zz", factClaims: "root,,../x,data"})
	if got.vmi != "" || got.source != "a" || got.target != "" || !slices.Equal(got.claims, []string{"data", "root"}) {
		t.Errorf("got %+v", got)
	}
}
