package medik8s

import (
	"fmt"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/fencing"
)

var heard = time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)

type edit func(*remediation)

func condition(kind string, status metav1.ConditionStatus) edit {
	return func(r *remediation) {
		r.Status.Conditions = append(r.Status.Conditions, metav1.Condition{Type: kind, Status: status, Reason: "Because"})
	}
}

func phase(name string) edit {
	return func(r *remediation) { r.Status.Phase, r.Status.TimeAssumedRebooted = name, &metav1.Time{Time: heard} }
}

func created(after time.Duration) edit {
	return func(r *remediation) { r.CreationTimestamp.Time = heard.Add(after) }
}

func stamped(outage string) edit {
	return func(r *remediation) { r.Labels = map[string]string{labelOutage: outage} }
}

func spec(text string) edit { return func(r *remediation) { r.Spec.Raw = []byte(text) } }

func build(edits ...edit) *remediation {
	r := &remediation{ObjectMeta: metav1.ObjectMeta{Name: "node-1", CreationTimestamp: metav1.NewTime(heard.Add(time.Minute))}}
	for _, edit := range edits {
		edit(r)
	}
	return r
}

func TestReading(t *testing.T) {
	ran, waited := condition(conditionAgentSucceeded, "True"), phase("Reboot-Completed")
	deleting := func(r *remediation) { r.DeletionTimestamp = &metav1.Time{Time: heard} }
	timedOut := func(r *remediation) { r.Annotations = map[string]string{annotationTimedOut: ""} }
	for name, c := range map[string]struct {
		kind     Kind
		edits    []edit
		state    fencing.State
		strength fencing.Strength
		says     string
	}{
		"agent ran":          {FenceAgents, []edit{ran}, fencing.Rebooted, fencing.Observed, "has run"},
		"agent runs":         {FenceAgents, []edit{condition(conditionAgentSucceeded, "Unknown")}, fencing.Stopping, "", "under way"},
		"agent failed":       {FenceAgents, []edit{condition(conditionSucceeded, "False")}, fencing.Unknown, "", "has failed: Because"},
		"cycle":              {FenceAgents, []edit{ran, spec(`{"sharedparameters": {"--method": "cycle"}}`)}, fencing.Rebooted, fencing.Assumed, "cycle"},
		"cycle of this node": {FenceAgents, []edit{ran, spec(`{"nodeparameters": {"--method": {"node-1": "cycle"}}}`)}, fencing.Rebooted, fencing.Assumed, "cycle"},
		"cycle of another":   {FenceAgents, []edit{ran, spec(`{"nodeparameters": {"--method": {"node-2": "cycle"}}}`)}, fencing.Rebooted, fencing.Observed, ""},
		"cycle, then off":    {FenceAgents, []edit{ran, spec(`{"sharedparameters": {"--method": "cycle", "--action": "off"}}`)}, fencing.Off, fencing.Observed, ""},
		"an SNMP outlet":     {FenceAgents, []edit{ran, spec(`{"agent": "fence_apc_snmp"}`)}, fencing.Rebooted, fencing.Assumed, "fence_apc_snmp"},
		"off without dashes": {FenceAgents, []edit{ran, spec(`{"sharedparameters": {"--method": "cycle", "action": "off"}}`)}, fencing.Rebooted, fencing.Assumed, "cycle"},
		"cycle by default":   {FenceAgents, []edit{ran, spec(`{"agent": "fence_gce"}`)}, fencing.Rebooted, fencing.Assumed, "cycle"},
		"poison pill":        {FenceAgents, []edit{ran, spec(`{"agent": "fence_sbd"}`)}, fencing.Rebooted, fencing.Assumed, "fence_sbd"},
		"abbreviated cycle":  {FenceAgents, []edit{ran, spec(`{"sharedparameters": {"--meth": "Cycle"}}`)}, fencing.Rebooted, fencing.Assumed, "cycle"},
		"cycle in the name":  {FenceAgents, []edit{ran, spec(`{"sharedparameters": {"--method=cycle": ""}}`)}, fencing.Rebooted, fencing.Assumed, "cycle"},
		"cycle by letter":    {FenceAgents, []edit{ran, spec(`{"sharedparameters": {"-mcycle": ""}}`)}, fencing.Rebooted, fencing.Assumed, "cycle"},
		"off, then on":       {FenceAgents, []edit{ran, spec(`{"agent": "fence_gce", "sharedparameters": {"--method": "onoff"}}`)}, fencing.Rebooted, fencing.Observed, ""},
		"missing as off":     {FenceAgents, []edit{ran, spec(`{"sharedparameters": {"--missing": ""}}`)}, fencing.Unknown, "", "wrong plug"},
		"network only":       {FenceAgents, []edit{ran, spec(`{"sharedparameters": {"--network-fencing": ""}}`)}, fencing.Unknown, "", "only lost its network"},
		"dummy":              {FenceAgents, []edit{ran, spec(`{"agent": "fence_dummy"}`)}, fencing.Unknown, "", "only reads a file"},
		"only a reading":     {FenceAgents, []edit{ran, spec(`{"sharedparameters": {"--act": "status"}}`)}, fencing.Unknown, "", "neither off nor reboot"},
		"odd parameters":     {FenceAgents, []edit{ran, spec(`{"sharedparameters": 1}`)}, fencing.Unknown, "", "cannot be read"},

		"watchdog armed":  {SelfNode, []edit{phase("Pre-Reboot-Completed")}, fencing.Stopping, "", "under way"},
		"watchdog waited": {SelfNode, []edit{waited}, fencing.Rebooted, fencing.Assumed, "watchdog"},
		"completed":       {SelfNode, []edit{phase("Fencing-Completed"), condition(conditionSucceeded, "True")}, fencing.Rebooted, fencing.Assumed, ""},
		"F15":             {SelfNode, []edit{phase("Fencing-Completed"), condition(conditionSucceeded, "False")}, fencing.Unknown, "", "has failed"},
		"disabled":        {SelfNode, []edit{condition(conditionDisabled, "True")}, fencing.Unknown, "", "no configuration"},
		"unknown phase":   {SelfNode, []edit{phase("Later")}, fencing.Stopping, "", ""},

		"being deleted":         {SelfNode, []edit{waited, deleting}, fencing.Unknown, "", "being deleted"},
		"timed out":             {SelfNode, []edit{waited, timedOut}, fencing.Unknown, "", "called off"},
		"earlier boot":          {FenceAgents, []edit{ran, created(-time.Hour)}, fencing.Unknown, "", "older"},
		"the same second":       {FenceAgents, []edit{ran, created(0)}, fencing.Unknown, "", "older"},
		"ours, the same second": {FenceAgents, []edit{ran, created(0), stamped("now")}, fencing.Rebooted, fencing.Observed, ""},
		"ours, earlier silence": {FenceAgents, []edit{ran, stamped("before")}, fencing.Unknown, "", "older"},
	} {
		seen := snapshot{operator: operators[c.kind], node: "node-1", outage: "now", lastHeard: heard, remediations: []*remediation{build(c.edits...)}}
		got, err := seen.reading()
		if got.State != c.state || got.Strength != c.strength || !strings.Contains(fmt.Sprint(got.Detail, err), c.says) {
			t.Errorf("%s: got %+v, %v; want %s, %q, %q", name, got, err, c.state, c.strength, c.says)
		}
	}
}

func TestFailedOrStaleRemediationHidesNoOther(t *testing.T) {
	failed, stale, done := build(condition(conditionSucceeded, "False")), build(created(-time.Hour)), build(condition(conditionAgentSucceeded, "True"))
	seen := snapshot{operator: operators[FenceAgents], lastHeard: heard, remediations: []*remediation{failed, stale, build(), done}}
	if got, err := seen.reading(); got.State != fencing.Rebooted || err != nil {
		t.Errorf("got %+v, %v", got, err)
	}
	seen.lastHeard = time.Time{}
	if got, _ := seen.reading(); got.State != fencing.Unknown || !strings.Contains(got.Detail, "cannot be dated") {
		t.Errorf("with no date for the last sign of life: got %+v", got)
	}
}

func TestLastHeardGoesByTheServersClock(t *testing.T) {
	wrote := func(after time.Duration, fields string) metav1.ManagedFieldsEntry {
		return metav1.ManagedFieldsEntry{Time: &metav1.Time{Time: heard.Add(after)}, FieldsV1: &metav1.FieldsV1{Raw: []byte(fields)}}
	}
	node, lease := &corev1.Node{}, &coordinationv1.Lease{}
	lease.Spec.RenewTime = &metav1.MicroTime{Time: heard.Add(-time.Hour)}
	node.ManagedFields = []metav1.ManagedFieldsEntry{wrote(-time.Minute, `{"f:bootID":{}}`), wrote(time.Minute, `{"f:taints":{}}`)}
	if got := lastHeard(node, lease); !got.IsZero() {
		t.Errorf("with no managed fields on the Lease: got %s", got)
	}
	lease.ManagedFields = []metav1.ManagedFieldsEntry{wrote(0, `{"f:renewTime":{}}`)}
	if got := lastHeard(node, lease); !got.Equal(heard) {
		t.Errorf("got %s, want the Lease's write", got)
	}
	node.ManagedFields[0] = wrote(time.Second, `{"f:bootID":{}}`)
	if got := lastHeard(node, lease); !got.Equal(heard.Add(time.Second)) {
		t.Errorf("got %s, want the status post", got)
	}
}
