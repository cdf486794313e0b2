package maintenance

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// The maintenance begins at noon, and is withdrawn a minute later.
var noon = time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC)

type change = func(*snapshot)

func wrote(manager, field string, after time.Duration) []metav1.ManagedFieldsEntry {
	return []metav1.ManagedFieldsEntry{{Manager: manager, Time: &metav1.Time{Time: noon.Add(after)}, FieldsV1: &metav1.FieldsV1{Raw: []byte(`{"f:spec":{"f:` + field + `":{}}}`)}}}
}

func cordonedBy(manager string, after time.Duration) change {
	return func(s *snapshot) {
		s.node.Spec.Unschedulable, s.node.ManagedFields = true, wrote(manager, "unschedulable", after)
	}
}

func haltedBy(manager string, after time.Duration) change {
	return func(s *snapshot) {
		s.vmis, s.vms[0].Spec.RunStrategy, s.vms[0].ManagedFields = nil, "Halted", wrote(manager, "runStrategy", after)
	}
}

func noted(key, node string) change  { return func(s *snapshot) { s.vms[0].Annotations[key] = node } }
func fact(name, value string) change { return func(s *snapshot) { s.facts[name] = value } }
func at(after time.Duration) change  { return func(s *snapshot) { s.now = noon.Add(after) } }

func requested(s *snapshot) { s.node.Annotations[harvester.AnnotationDrainRequested] = "true" }
func standing(s *snapshot)  { requested(s); s.withdrawal = nil }
func forced(s *snapshot)    { s.withdrawal.Forced = true }
func seen(s *snapshot)      { s.facts[factGuests] = id(s.vms[0]) }
func marked(s *snapshot)    { s.vmis[0].Status.EvacuationNodeName = "a" }
func ended(s *snapshot)     { s.learn(); s.withdrawal = nil }
func started(s *snapshot) {
	s.vmis, s.vms[0].ManagedFields, s.vms[0].Annotations[annotations.RestartedFor] = nil, wrote("belay", "runStrategy", time.Minute), "a"
}

func labelled(s *snapshot) {
	s.vms[0].Labels = map[string]string{"harvesterhci.io/maintain-mode-strategy": "Shutdown"}
}

// drainWaits gives the node a cancelled drain that reports these reasons.
func drainWaits(reasons ...belay.Reason) change {
	return func(s *snapshot) {
		s.drain.Token.State = cancellation.Cancelled
		for _, reason := range reasons {
			s.drain.Blockers = append(s.drain.Blockers, belay.Blocker{Reason: reason})
		}
	}
}

func TestUndo(t *testing.T) {
	const (
		start = "to start it"
		end   = "to end the abort"
	)
	stamp := func(after time.Duration) string { return noon.Add(after).Format(time.RFC3339) }
	stopped := haltedBy("harvester", -time.Second)
	for name, c := range map[string]struct {
		changes []change
		want    string
	}{
		"Harvester's cordon goes":     {[]change{standing, cordonedBy("harvester", 0)}, "to withdraw its maintenance and uncordon it"},
		"another's stays":             {[]change{standing, cordonedBy("kubectl", 0)}, "to withdraw its maintenance"},
		"as does one that was seen":   {[]change{standing, cordonedBy("harvester", 0), fact(factCordoned, "true")}, "to withdraw its maintenance"},
		"the withdrawal comes first":  {[]change{standing, stopped, labelled}, "to withdraw its maintenance"},
		"Harvester cordons late":      {[]change{cordonedBy("harvester", time.Minute+time.Second)}, "to uncordon it again"},
		"its button, afterwards":      {[]change{cordonedBy("harvester", 2*time.Minute), marked}, end},
		"a kubectl drain, afterwards": {[]change{cordonedBy("kubectl", time.Minute+time.Second), marked}, end},
		"a new request":               {[]change{requested, stopped, noted(harvester.AnnotationStoppedFor, "a")}, end},
		"an upgrade": {[]change{marked, func(s *snapshot) {
			s.node.Spec.Taints = []corev1.Taint{{Key: "kubevirt.io/drain", Value: "draining", Effect: "NoSchedule"}}
		}}, end},
		"a NodeMaintenance": {[]change{marked, func(s *snapshot) {
			_ = json.Unmarshal([]byte(`[{"triggers":[{"kind":"NodeMaintenance"}]}]`), &s.drain.Evacuations)
		}}, end},
		"just withdrawn":                {[]change{at(time.Minute + time.Second)}, "MaintenanceDrainRunning"},
		"but the drain had ended":       {[]change{at(time.Minute + time.Second), func(s *snapshot) { s.withdrawal.Draining = false }}, end},
		"evicted again":                 {[]change{marked}, "call off, MaintenanceDrainRunning"},
		"evicted lately":                {[]change{fact(factEvicted, stamp(3*time.Minute-10*time.Second))}, "MaintenanceDrainRunning"},
		"a mark that outlived a crash":  {[]change{marked, at(time.Hour)}, "call off, MaintenanceDrainRunning"},
		"another's drain goes on":       {[]change{marked, at(time.Hour), fact(factOutlasted, stamp(6*time.Minute))}, "MaintenanceDrainRunning"},
		"KubeVirt has just refused":     {[]change{marked, func(s *snapshot) { s.unheld = s.now }}, "MaintenanceDrainRunning"},
		"a migration is unverified":     {[]change{func(s *snapshot) { s.drain.Blockers = []belay.Blocker{{Reason: "Evacuating"}} }}, "Evacuating"},
		"a repeat holds nothing up":     {[]change{drainWaits(evacuation.ReasonRepeat)}, end},
		"nor does a diagnosis":          {[]change{drainWaits(evacuation.ReasonDrainKeyIsCordon)}, end},
		"the drain settles beside them": {[]change{drainWaits(evacuation.ReasonRepeat, evacuation.ReasonDrainKeyIsCordon), ended}, "settle"},
		"but not while it waits":        {[]change{drainWaits(evacuation.ReasonRepeat, evacuation.ReasonEvacuating), ended}, "No VM had moved."},
		"stopped, with a note":          {[]change{stopped, noted(harvester.AnnotationStoppedFor, "a")}, start},
		"for another node":              {[]change{stopped, labelled, seen, noted(harvester.AnnotationStoppedFor, "b"), func(s *snapshot) { s.others = map[string]time.Time{"b": {}} }}, end},
		"whose maintenance is over":     {[]change{stopped, labelled, seen, noted(harvester.AnnotationStoppedFor, "b")}, start},
		"a note that was left behind":   {[]change{haltedBy("harvester", -time.Hour), noted(harvester.AnnotationStoppedFor, "a")}, end},
		"a token's list aims no start":  {[]change{haltedBy("harvester", -time.Hour), labelled, seen}, end},
		"halted for a restore":          {[]change{stopped, labelled, seen, func(s *snapshot) { s.restoring = []types.NamespacedName{{Namespace: "ns", Name: "vm"}} }}, end},
		"halted for its quota":          {[]change{stopped, forced, noted("harvesterhci.io/insufficient-resource-quota", "full")}, end},
		"force was never seen":          {[]change{stopped, func(s *snapshot) { s.withdrawal.Draining = false }}, end},
		"cordoned long before":          {[]change{stopped, labelled, func(s *snapshot) { s.withdrawal.Began, s.withdrawal.Or = noon.Add(-time.Hour), noon }}, start},
		"in doubt it is named":          {[]change{haltedBy("harvester", 50*time.Second), labelled, ended}, "No VM had moved. Not running, and left so: ns/vm."},
		"its instance appears":          {[]change{noted(annotations.RestartedFor, "a")}, "to note that it has started"},
		"and its owner stops it":        {[]change{started, noted(annotations.RestartedFor, "a/booted")}, end},
		"it never starts":               {[]change{started, at(time.Hour)}, end},
		"a cordon after the uncordon":   {[]change{cordonedBy("harvester", time.Minute+time.Second), func(s *snapshot) { s.withdrawal.Uncordoned = true }}, end},
		"but by its user":               {[]change{haltedBy("virt-api", 0), noted(harvester.AnnotationStoppedFor, "a")}, end},
		"still shutting down":           {[]change{labelled, seen, func(s *snapshot) { vmis := s.vmis; stopped(s); s.vmis = vmis }}, "MaintenanceVMRestarting"},
		"stopped as it began":           {[]change{stopped, labelled}, start},
		"by force":                      {[]change{stopped, forced}, start},
		"with neither label nor force":  {[]change{stopped, seen}, end},
		"by an earlier maintenance":     {[]change{haltedBy("harvester", -time.Hour), labelled}, end},
		"later, but seen on the node":   {[]change{haltedBy("harvester", 50*time.Second), labelled, seen}, start},
		"seen, and stopped by its user": {[]change{haltedBy("virt-api", 0), labelled, seen}, end},
		"a clone, made halted":          {[]change{stopped, forced, func(s *snapshot) { s.vms[0].CreationTimestamp = *s.vms[0].ManagedFields[0].Time }}, end},
		"two maintenances began":        {[]change{stopped, labelled, func(s *snapshot) { s.others = map[string]time.Time{"b": noon} }}, end},
		"halted again, over its quota":  {[]change{stopped, labelled, seen, noted(annotations.RestartedFor, "a")}, end},
		"started, and not running":      {[]change{started}, "MaintenanceVMRestarting"},
		"a token alone starts nothing":  {[]change{stopped, labelled, seen, cordonedBy("harvester", 0), ended}, "No VM had moved. Not running, and left so: ns/vm. The cordon is not the maintenance's, and stays."},
		"a note would outlast it":       {[]change{noted(harvester.AnnotationStoppedFor, "a"), ended}, "to remove the maintenance's note"},
		"but is the next one's":         {[]change{noted(harvester.AnnotationStoppedFor, "a"), ended, requested}, "Maintenance has been asked for again. No VM had moved."},
	} {
		meta := metav1.ObjectMeta{Namespace: "ns", Name: "vm", Annotations: map[string]string{}}
		s := &snapshot{
			Options: Options{Quiet: 20 * time.Second}, now: noon.Add(3 * time.Minute), facts: map[string]string{},
			node:       &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "a", Annotations: map[string]string{}}},
			withdrawal: &withdrawal{Began: noon, At: noon.Add(time.Minute), Draining: true},
			vms:        []*kubevirt.VM{{ObjectMeta: meta}},
			vmis:       []*kubevirt.VMI{{ObjectMeta: meta, Status: kubevirt.VMIStatus{Phase: "Running", NodeName: "a"}}},
		}
		for _, change := range c.changes {
			change(s)
		}
		s.learn()
		undo := s.undo(operation.Write{Action: belay.Action{Detail: "call off"}}, operation.Write{Action: belay.Action{Detail: "settle"}})
		var got []string
		for _, w := range undo.Writes {
			why, _, _ := strings.Cut(strings.Replace(w.Detail, "abort of its maintenance", "abort", 1), ",")
			got = append(got, why)
		}
		for _, b := range undo.Blockers {
			got = append(got, string(b.Reason))
		}
		if len(got) == 0 {
			got = []string{undo.Note}
		}
		if got := strings.Join(got, ", "); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestTheStoredWithdrawalOpens(t *testing.T) {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{
		"cancellation.harvesterhci.io/maintenance-withdrawn": `{"token":"t","at":"2030-01-01T12:01:00Z","began":"2030-01-01T12:00:00Z","draining":true,"forced":true,"cordoned":true,"uncordoned":true,"or":"2030-01-01T12:00:00Z"}`,
	}}}
	want := withdrawal{Token: "t", At: noon.Add(time.Minute), Began: noon, Draining: true, Forced: true, Cordoned: true, Uncordoned: true, Or: noon}
	if got, err := withdrawalOf(node, "a later one"); err != nil || *got != want {
		t.Errorf("got %v and %v", got, err)
	}
	node.Annotations[harvester.AnnotationDrainRequested] = "true"
	if got, err := withdrawalOf(node, "a later one"); err != nil || got != nil {
		t.Errorf("it counts for a later maintenance: %v and %v", got, err)
	}
	node.Annotations[annotations.MaintenanceWithdrawn] = "yes"
	if _, err := withdrawalOf(node, "t"); err == nil || !strings.Contains(err.Error(), annotations.MaintenanceWithdrawn) {
		t.Errorf("got %v", err)
	}
}
