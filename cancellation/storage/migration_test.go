package storage

import (
	"encoding/json"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// summary is a status's verdict if it has one, and else its undo's writes and blockers.
func summary(status operation.Status, undo func() operation.Undo) string {
	var words []string
	switch {
	case status.Lost:
		return "Lost"
	case status.Finished != "":
		return "Finished"
	case status.Committed != "":
		words = append(words, "Committed")
		for _, b := range status.Blockers {
			words = append(words, string(b.Reason))
		}
	default:
		u := undo()
		for _, w := range u.Writes {
			words = append(words, w.Verb+" "+w.Object.Name)
		}
		for _, b := range u.Blockers {
			words = append(words, string(b.Reason))
		}
	}
	return strings.Join(words, ", ")
}

func disk(claim string) []kubevirt.Volume {
	return []kubevirt.Volume{{Name: "root", PersistentVolumeClaim: kubevirt.Claim{ClaimName: claim}}}
}

func launcher(node, claim, migration string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{kubevirt.LabelMigrationUID: migration}},
		Spec: corev1.PodSpec{NodeName: node, Volumes: []corev1.Volume{{
			Name: "root", VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}},
		}}},
	}
}

func liveMigration(name, annotation string) *kubevirt.Migration {
	return &kubevirt.Migration{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name), Annotations: map[string]string{annotation: ""}}}
}

// begun is a cancelled storage migration from "old" to "new", which has no live migration.
func begun() *migration {
	s := &migration{
		token: cancellation.Token{State: cancellation.Cancelled, Facts: map[string]string{factMoves: "root/old/new", factVMI: "1"}},
		vm:    &kubevirt.VM{ObjectMeta: metav1.ObjectMeta{Name: "vm"}}, vmi: &kubevirt.VMI{ObjectMeta: metav1.ObjectMeta{Name: "vmi", UID: "1"}},
		pods: []*corev1.Pod{launcher("a", "old", "")},
	}
	s.vm.Spec.UpdateVolumes, s.vm.Spec.Template.Spec.Volumes, s.vmi.Spec.Volumes = "Migration", disk("new"), disk("new")
	s.vmi.Status = kubevirt.VMIStatus{
		NodeName: "a", Conditions: []kubevirt.Condition{{Type: "VolumesChange", Status: "True"}},
		MigratedVolumes: []kubevirt.MigratedVolume{{Name: "root", Source: kubevirt.ClaimInfo{ClaimName: "old"}, Destination: kubevirt.ClaimInfo{ClaimName: "new"}}},
	}
	s.vm.Status.VolumeUpdate.Migration.Volumes = s.vmi.Status.MigratedVolumes
	return s
}

func TestWhatAStorageMigrationsAbortDoes(t *testing.T) {
	type edits = []func(*migration)
	state := func(s *migration) *kubevirt.MigrationState { return s.vmi.Status.MigrationState }
	var (
		copying = func(s *migration) {
			s.migrations, s.pods = append(s.migrations, liveMigration("x", kubevirt.AnnotationWorkloadUpdate)), append(s.pods, launcher("b", "new", "x"))
			s.vmi.Status.MigrationState = &kubevirt.MigrationState{MigrationUID: "x", SourceNode: "a", TargetNode: "b", TargetPorts: map[string]int{"1": 1}}
		}
		ended      = func(s *migration) { s.migrations, state(s).Failed, state(s).FailureReason = nil, true, "aborted" }
		targetGone = func(s *migration) { s.pods = s.pods[:1] }
		unreported = func(s *migration) { state(s).Completed, state(s).FailureReason = true, "Target pod is down" }
		postCopy   = func(s *migration) { state(s).Mode = "PostCopy" }
		arrived    = func(s *migration) { s.vmi.Status.NodeName, s.migrations = "b", nil }
		paused     = func(s *migration) { s.vmi.Annotations = map[string]string{kubevirt.AnnotationNoUpdates: pausedByBelay} }
		hold       = func(s *migration) { s.migrations = append(s.migrations, liveMigration("belay-hold-1", "")) }
		holdPod    = func(s *migration) { s.pods = append(s.pods, launcher("", "new", "belay-hold-1")) }
		noRecord   = func(s *migration) { s.vmi.Status.Conditions, s.vmi.Status.MigratedVolumes = nil, nil }
		reverted   = func(s *migration) { s.vm.Spec.Template.Spec.Volumes = disk("old") }
		cancelled  = func(s *migration) { noRecord(s); s.vmi.Spec.Volumes = disk("old") }
		unseen     = func(s *migration) { s.vm.Generation++ }
		stopped    = func(s *migration) { s.vmi, s.pods = nil, nil }
		frozen     = func(s *migration) {
			s.vm.Status.Conditions = []kubevirt.Condition{{Type: "RestartRequired", Status: "True", Message: "a non-live-updatable field was changed in the template spec"}}
		}
		unmigratable = func(s *migration) {
			s.vmi.Status.Conditions = append(s.vmi.Status.Conditions, kubevirt.Condition{Type: "LiveMigratable", Status: "False"})
		}
		forged     = func(s *migration) { s.token.Facts[factMoves] = "x/y/z" }
		hotplugged = func(s *migration) { s.pods[0].Spec.Volumes = nil }
		hotplugPod = func(node, claim, madeBy string) func(*migration) {
			return func(s *migration) {
				pod := launcher(node, claim, madeBy)
				pod.Labels[kubevirt.LabelComponent], s.pods = kubevirt.ComponentHotplug, append(s.pods, pod)
			}
		}
		replaced = hotplugPod("a", "new", "")
		vmHas    = func(condition string) func(*migration) {
			return func(s *migration) { s.vm.Status.Conditions = []kubevirt.Condition{{Type: condition, Status: "True"}} }
		}
	)
	const createHold, deleteHold, awaited = "create belay-hold-1", "delete belay-hold-1", string(ReasonAwaited)
	for name, tc := range map[string]struct {
		edits edits
		want  string
	}{
		"between two attempts":                {nil, "patch vmi"},
		"paused":                              {edits{paused}, createHold},
		"paused by somebody else":             {edits{func(s *migration) { s.vmi.Annotations = map[string]string{kubevirt.AnnotationNoUpdates: ""} }}, createHold},
		"copying":                             {edits{copying}, "delete x, patch vmi"},
		"an evacuation does the copy":         {edits{copying, paused, func(s *migration) { s.migrations[0].Annotations = nil }}, awaited},
		"no condition yet":                    {edits{func(s *migration) { s.vmi.Status.Conditions = nil }}, awaited},
		"not migratable yet":                  {edits{paused, unmigratable}, awaited},
		"a second hotplug pod":                {edits{hotplugged, hotplugPod("a", "old", ""), replaced, paused}, createHold},
		"a replaced hotplug pod":              {edits{hotplugged, replaced}, "GuestUnlocated"},
		"replaced under a pause":              {edits{hotplugged, replaced, paused}, "patch vmi, GuestUnlocated"},
		"replaced under a hold":               {edits{hotplugged, replaced, paused, hold, holdPod}, "GuestUnlocated"},
		"replaced, and cancelled":             {edits{hotplugged, replaced, reverted, cancelled}, string(ReasonRemains)},
		"replaced after the move":             {edits{hotplugged, replaced, noRecord}, "Finished"},
		"the target's hotplug pod":            {edits{hotplugged, hotplugPod("b", "new", "x"), arrived}, "Committed"},
		"reverted, with forged moves":         {edits{paused, hold, holdPod, reverted, forged}, awaited},
		"declined while a CPU is added":       {edits{cancelled, copying}, awaited},
		"declined for now":                    {edits{cancelled, paused, vmHas("RestartRequired")}, createHold},
		"declined as not migratable":          {edits{cancelled, paused, unmigratable, vmHas("RestartRequired")}, awaited},
		"not taken up yet":                    {edits{cancelled, unseen}, awaited},
		"declined":                            {edits{cancelled, paused}, createHold},
		"declined until a restart":            {edits{cancelled, frozen}, "patch vm"},
		"a restart is required meanwhile":     {edits{paused, frozen}, createHold},
		"failed by virt-controller alone":     {edits{copying, ended, unreported, targetGone, paused, hold, holdPod}, "patch vmi, " + deleteHold + ", GuestUnlocated"},
		"the hold has no pod":                 {edits{hold}, awaited},
		"the last target runs on":             {edits{copying, ended, hold, holdPod}, awaited},
		"another migration has the pod":       {edits{copying, ended, hold}, awaited},
		"the hold's pod has a node":           {edits{hold, holdPod, func(s *migration) { s.pods[1].Spec.NodeName = "b" }}, awaited},
		"the hold's pod is deleted":           {edits{hold, holdPod, func(s *migration) { s.pods[1].DeletionTimestamp = ptr.To(metav1.Now()) }}, awaited},
		"the hold has failed":                 {edits{hold, holdPod, func(s *migration) { s.migrations[0].Status.Phase = kubevirt.PhaseFailed }}, deleteHold},
		"the guest has other claims":          {edits{hold, holdPod, func(s *migration) { s.pods[0] = launcher("a", "third", "") }}, awaited},
		"held":                                {edits{copying, ended, targetGone, hold, holdPod}, "patch vm"},
		"held, with another behind the hold":  {edits{hold, holdPod, func(s *migration) { s.migrations = append(s.migrations, liveMigration("y", "")) }}, "patch vm, " + awaited},
		"reverted":                            {edits{hold, holdPod, reverted}, awaited},
		"reverted by hand":                    {edits{copying, reverted}, "delete x, patch vmi"},
		"reverted, and KubeVirt may be stale": {edits{hold, holdPod, reverted, cancelled, unseen}, awaited},
		"cancelled by KubeVirt":               {edits{hold, holdPod, reverted, cancelled}, deleteHold},
		"a pod has the copy":                  {edits{holdPod, reverted, cancelled}, string(ReasonRemains)},
		"undone":                              {edits{reverted, cancelled}, ""},
		"undone on Harvester": {edits{reverted, cancelled, func(s *migration) {
			s.vm.Annotations = map[string]string{harvester.AnnotationClaims: "[]"}
		}}, "patch vm"},
		"followed by another":          {edits{cancelled, func(s *migration) { s.vm.Spec.Template.Spec.Volumes = disk("third") }}, ""},
		"in post-copy, and paused":     {edits{copying, postCopy, paused}, "patch vmi"},
		"in post-copy":                 {edits{copying, postCopy}, "Committed"},
		"switched past a hold":         {edits{copying, arrived, hold}, deleteHold},
		"reverted by hand, too late":   {edits{copying, postCopy, reverted}, "Committed, StaleClaims"},
		"cancelled by hand, too late":  {edits{copying, arrived, reverted, cancelled}, "Committed, StaleClaims"},
		"named, but never copied":      {edits{noRecord}, "StaleClaims"},
		"finished":                     {edits{copying, arrived, noRecord}, "Finished"},
		"finished, and stopped":        {edits{stopped}, "Finished"},
		"the guest ended":              {edits{stopped, vmHas("ManualRecoveryRequired")}, "ManualRecoveryRequired"},
		"the guest has only just gone": {edits{stopped, vmHas("VolumesChange")}, awaited},
		"stopped after the revert":     {edits{reverted, stopped, vmHas("VolumesChange")}, ""},
		"started from the copies": {edits{noRecord, func(s *migration) {
			s.vmi.UID, s.pods[0], s.vm.Status.VolumeUpdate.Migration.Volumes = "2", launcher("a", "new", ""), nil
		}}, "Lost"},
		"it came from another cluster": {edits{func(s *migration) {
			s.token, s.vmi.Status.Conditions, s.pods[0] = cancellation.Token{}, nil, launcher("a", "new", "")
		}}, "Finished"},
	} {
		s := begun()
		for _, edit := range tc.edits {
			edit(s)
		}
		s.derive()
		if got := summary(s.status(), s.undo); got != tc.want {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestAStorageMigrationThatCannotSucceedSaysSo(t *testing.T) {
	s := begun()
	for _, want := range []int{0, 1} {
		s.derive()
		if got := s.status().Blockers; len(got) != want || want > 0 && !strings.Contains(got[0].Message, "old onto itself") {
			t.Errorf("got %v, want %d", got, want)
		}
		s.vmi.Spec.Volumes = disk("old")
	}
}

func TestAClaimThatIsItsOwnTargetIsNoMove(t *testing.T) {
	s := &migration{token: cancellation.Token{State: cancellation.Cancelled}, vm: &kubevirt.VM{}}
	s.vm.Annotations = map[string]string{harvester.AnnotationClaims: `[{"metadata": {"name": "old"}, "targetVolume": "old"}]`}
	s.vm.Spec.Template.Spec.Volumes = disk("old")
	s.derive()
	if got := summary(s.status(), s.undo); got != "Finished" {
		t.Errorf("got %q", got)
	}
}

func TestACancelledTokenRemembersTheSwitch(t *testing.T) {
	s := begun()
	s.pods[0] = launcher("a", "new", "x")
	s.derive()
	s.token.Facts = s.status().Facts

	s.vmi, s.pods, s.vm.Status.Conditions = nil, nil, []kubevirt.Condition{{Type: "ManualRecoveryRequired", Status: "True"}}
	s.derive()
	if got := s.status().Blockers; len(got) != 1 || !strings.HasPrefix(got[0].Remedy, "Do not put the source claims back") {
		t.Errorf("once the guest has ended, the blockers are %+v", got)
	}
	s.vm.Spec.Template.Spec.Volumes, s.vm.Status.Conditions = disk("old"), nil
	s.derive()
	if got := summary(s.status(), s.undo); got != "Lost" {
		t.Errorf("with the stale claims back, got %q", got)
	}
}

func TestARevertChangesOnlyTheMovedVolumes(t *testing.T) {
	var vm wholeVM
	if err := json.Unmarshal([]byte(`{"spec": {"dataVolumeTemplates": [{"metadata": {"name": "new-a"}}, {"metadata": {"name": "other"}}], "template": {"spec": {"volumes": [
		{"name": "a", "dataVolume": {"name": "new-a", "hotpluggable": true}}, {"name": "b", "persistentVolumeClaim": {"claimName": "new-b", "readOnly": true}},
		{"name": "c", "dataVolume": {"name": "other"}}, {"name": "init", "cloudInitNoCloud": {"userData": "x"}}]}}}}`), &vm); err != nil {
		t.Fatal(err)
	}
	patch, err := reverted(&vm, parseMoves("a/old-a/new-a b/old-b/new-b"))
	got, _ := json.Marshal(patch)
	const want = `{"spec":{"dataVolumeTemplates":[{"metadata":{"name":"other"}}],"template":{"spec":{"volumes":[` +
		`{"name":"a","persistentVolumeClaim":{"claimName":"old-a","hotpluggable":true}},{"name":"b","persistentVolumeClaim":{"claimName":"old-b","readOnly":true}},` +
		`{"dataVolume":{"name":"other"},"name":"c"},{"cloudInitNoCloud":{"userData":"x"},"name":"init"}]}}}}`
	if string(got) != want || err != nil {
		t.Errorf("got %s, %v", got, err)
	}
}
