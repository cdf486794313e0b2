package seeder

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/fencing"
)

func build(action, job, result string, stamp *request) *inventory {
	inv := &inventory{}
	inv.Name, inv.Spec.Action, inv.Status.Status = "n", action, statusReady
	inv.Status.PowerAction.Job, inv.Status.PowerAction.Result = job, result
	if stamp != nil {
		text, _ := json.Marshal(stamp)
		inv.Annotations = map[string]string{annotationRequest: string(text)}
	}
	return inv
}

func describe(p plan, err error) string {
	switch {
	case err != nil:
		return "refuse"
	case p.withdraw:
		return "withdraw"
	case p.ask != nil:
		return fmt.Sprintf("ask after %q, trigger %t", p.ask.After, p.trigger)
	case p.trigger:
		return "trigger"
	}
	return "nothing"
}

func TestEveryStage(t *testing.T) {
	const old, job = "n-shutdown-old00", "n-shutdown-new00"
	off, earlier := &request{Action: actionOff, Outage: "now", After: old}, &request{Action: actionOff, Outage: "before", After: old}
	on := &request{Action: actionOn, Outage: "now", After: job}
	after := func(job string) string { return describe(plan{ask: &request{After: job}, trigger: job != ""}, nil) }
	unready := build("", "", "", nil)
	unready.Status.Status = ""
	for name, c := range map[string]struct {
		inv     *inventory
		state   fencing.State
		off, on string
	}{
		"never used":                {build("", "", "", nil), fencing.Unknown, after(""), "nothing"},
		"not ready":                 {unready, fencing.Unknown, "refuse", "nothing"},
		"another's finished":        {build(actionOff, old, "complete", nil), fencing.Unknown, after(old), "nothing"},
		"another's running":         {build("reboot", "n-reboot-x", "", nil), fencing.Unknown, "refuse", "nothing"},
		"another's queued":          {build("reboot", "", "complete", nil), fencing.Unknown, "refuse", "nothing"},
		"written, earlier result":   {build(actionOff, old, "complete", off), fencing.Unknown, "trigger", "withdraw"},
		"queued, earlier result":    {build(actionOff, "", "complete", off), fencing.Stopping, "nothing", "withdraw"},
		"running":                   {build(actionOff, job, "", off), fencing.Stopping, "nothing", "refuse"},
		"complete":                  {build(actionOff, job, "complete", off), fencing.Off, "nothing", after(job)},
		"failed":                    {build(actionOff, job, "failed", off), fencing.Unknown, after(job), after(job)},
		"complete, earlier silence": {build(actionOff, job, "complete", earlier), fencing.Unknown, after(job), after(job)},
		"queued, earlier silence":   {build(actionOff, "", "", earlier), fencing.Unknown, after(""), "withdraw"},
		"another has powered on":    {build(actionOn, "n-poweron-x", "complete", off), fencing.Unknown, after("n-poweron-x"), "nothing"},
		"result of another action":  {build(actionOff, "n-poweron-x", "complete", off), fencing.Unknown, after("n-poweron-x"), "nothing"},
		"power-on written":          {build(actionOn, job, "complete", on), fencing.Unknown, after(job), "trigger"},
		"power-on queued":           {build(actionOn, "", "complete", on), fencing.Unknown, "refuse", "nothing"},
		"power-on failed":           {build(actionOn, "n-poweron-x", "failed", on), fencing.Unknown, after("n-poweron-x"), after("n-poweron-x")},
	} {
		reading, _ := c.inv.reading("now")
		off, on := describe(c.inv.planOff("now")), describe(c.inv.planOn("now"))
		if reading.State != c.state || off != c.off || on != c.on {
			t.Errorf("%s: reads %s, PowerOff would %s, PowerOn would %s; want %s, %s, %s", name, reading.State, off, on, c.state, c.off, c.on)
		}
	}
}

func TestCompleteJobIsOffOnlyOnceItHasSettled(t *testing.T) {
	inv := build(actionOff, "n-shutdown-new00", "complete", &request{Action: actionOff, Outage: "now"})
	off, _ := inv.reading("now")
	ended := time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)
	if got, err := inv.settled(off, ended.Add(time.Hour), time.Minute); got.State != fencing.Unknown || err == nil {
		t.Errorf("with no date: got %+v, %v", got, err)
	}
	inv.ManagedFields = []metav1.ManagedFieldsEntry{{Time: &metav1.Time{Time: ended}, FieldsV1: &metav1.FieldsV1{Raw: []byte(`{"f:actionStatus":{}}`)}}}
	for after, want := range map[time.Duration]fencing.State{0: fencing.Stopping, 59 * time.Second: fencing.Stopping, time.Minute: fencing.Off} {
		if got, err := inv.settled(off, ended.Add(after), time.Minute); got.State != want || err != nil {
			t.Errorf("after %s: got %+v, %v; want %s", after, got, err, want)
		}
	}
}

func TestFailedJobIsAnErrorOnlyForAMinute(t *testing.T) {
	inv := build(actionOff, "n-shutdown-new00", "failed", &request{Action: actionOff, Outage: "now"})
	_, failure := inv.reading("now")
	ended := time.Date(2026, 1, 1, 12, 0, 0, 0, time.UTC)
	inv.ManagedFields = []metav1.ManagedFieldsEntry{{Time: &metav1.Time{Time: ended}, FieldsV1: &metav1.FieldsV1{Raw: []byte(`{"f:actionStatus":{}}`)}}}
	for after, fails := range map[time.Duration]bool{59 * time.Second: true, time.Minute: false} {
		if got, err := inv.afterRetryDelay(failure, ended.Add(after)); got.State != fencing.Unknown || (err != nil) != fails {
			t.Errorf("after %s: got %+v, %v", after, got, err)
		}
	}
}

func TestJobOfANodeWithALongName(t *testing.T) {
	name := strings.Repeat("n", 55)
	inv := build(actionOff, name+"-shx7k2p", "complete", &request{Action: actionOff, Outage: "now"})
	inv.Name = name
	if got, err := inv.reading("now"); got.State != fencing.Off {
		t.Errorf("got %+v, %v", got, err)
	}
}
