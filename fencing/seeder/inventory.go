package seeder

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
)

const (
	// annotationRequest holds belay's last request, as JSON.
	annotationRequest = "fencing.harvesterhci.io/power-request"

	annotationLocal = "metal.harvesterhci.io/local-inventory"
	annotationNode  = "metal.harvesterhci.io/local-node-name"

	actionOff = "shutdown"
	actionOn  = "poweron"

	statusReady = "inventoryNodeReady"

	// maxGenerateName is how much of a generateName the API server keeps.
	maxGenerateName = 58
)

var inventories = kube.Resource[inventory]{
	GVR:  schema.GroupVersionResource{Group: "metal.harvesterhci.io", Version: "v1alpha1", Resource: "inventories"},
	Kind: "Inventory",
}

type inventory struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Action string `json:"powerActionRequested"`
	} `json:"spec"`
	Status struct {
		Status      string `json:"status"`
		Power       string `json:"machinePowerState"`
		PowerAction struct {
			Job string `json:"lastJobName"`
			// Result is the earlier job's until a new one starts.
			Result string `json:"actionStatus"`
		} `json:"powerAction"`
	} `json:"status"`
}

// request is what belay asked for. Seeder dates nothing, so a result is known to
// be this request's by coming from a job other than the one before it.
type request struct {
	Action string `json:"action"`
	Outage string `json:"outage"`
	After  string `json:"afterJob"`
}

// stage is how far belay's request has got.
type stage int

const (
	none    stage = iota // there is none, or someone else's has replaced it
	written              // the earlier job's name has yet to be cleared
	queued               // seeder has yet to start a job
	running
	complete
	failed
)

func (inv *inventory) request() (request, stage) {
	var req request
	if json.Unmarshal([]byte(inv.Annotations[annotationRequest]), &req) != nil || req.Action == "" || req.Action != inv.Spec.Action {
		return request{}, none
	}
	prefix := inv.Name + "-" + req.Action + "-"
	switch job := inv.Status.PowerAction; {
	case job.Job == "":
		return req, queued
	case job.Job == req.After:
		return req, written
	case !strings.HasPrefix(job.Job, prefix[:min(len(prefix), maxGenerateName)]):
		return request{}, none
	case job.Result == "complete":
		return req, complete
	case job.Result == "":
		return req, running
	}
	return req, failed
}

func (inv *inventory) reading(outage string) (fencing.Reading, error) {
	req, stage := inv.request()
	job := inv.Status.PowerAction.Job
	switch {
	case req.Action != actionOff || req.Outage != outage || stage == written:
		reading := fencing.Reading{Detail: "seeder has not been asked for a shutdown, and has no fresh reading"}
		if inv.Status.Power == "on" {
			reading.State = fencing.Powered
		}
		return reading, nil
	case stage == queued:
		return fencing.Reading{State: fencing.Stopping, Detail: "seeder has yet to start the shutdown"}, nil
	case stage == running:
		return fencing.Reading{State: fencing.Stopping, Detail: fmt.Sprintf("seeder's job %s is running", job)}, nil
	case stage == complete:
		return fencing.Reading{State: fencing.Off, Strength: fencing.Observed, Detail: fmt.Sprintf("seeder's job %s is complete", job)}, nil
	}
	return fencing.Reading{}, fmt.Errorf("seeder's job %s has failed: see the conditions of %s", job, inventories.RefTo(inv))
}

// afterRetryDelay turns the error of a failed job into a reading after a while, so that the
// shutdown is asked for again. The BMC may have been out of reach, and failover gives
// the node a new grace when a fencer that was failing answers.
func (inv *inventory) afterRetryDelay(failure error, now time.Time) (fencing.Reading, error) {
	if now.Sub(kube.LastWrite(inv, "actionStatus")) < retryAfter {
		return fencing.Reading{}, failure
	}
	return fencing.Reading{Detail: failure.Error()}, nil
}

const retryAfter = time.Minute

// settled holds back the reading of a complete job while the machine may still be
// powering off. Seeder's last write to the status is no earlier than the job's end.
func (inv *inventory) settled(off fencing.Reading, now time.Time, settle time.Duration) (fencing.Reading, error) {
	switch ended := kube.LastWrite(inv, "actionStatus"); {
	case ended.IsZero():
		return fencing.Reading{}, fmt.Errorf("%s, but the managed fields of %s do not show since when", off.Detail, inventories.RefTo(inv))
	case now.Sub(ended) < settle:
		return fencing.Reading{State: fencing.Stopping, Detail: fmt.Sprintf("%s, and the machine has %s to finish powering off", off.Detail, settle)}, nil
	}
	return off, nil
}

// plan is the writes to make, in this order.
type plan struct {
	withdraw bool
	ask      *request
	trigger  bool
}

func (inv *inventory) planOff(outage string) (plan, error) {
	req, stage := inv.request()
	if req.Action == actionOff && req.Outage == outage && stage != failed {
		return plan{trigger: stage == written}, nil
	}
	return inv.ask(actionOff, outage)
}

func (inv *inventory) planOn(outage string) (plan, error) {
	switch req, stage := inv.request(); {
	case stage == none:
		return plan{}, nil
	case req.Action == actionOn && stage != failed:
		return plan{trigger: stage == written}, nil
	case req.Action == actionOff && (stage == written || stage == queued):
		// Left there, it would stop a healthy node whenever seeder got to it.
		return plan{withdraw: true}, nil
	}
	return inv.ask(actionOn, outage)
}

func (inv *inventory) ask(action, outage string) (plan, error) {
	job := inv.Status.PowerAction
	req, stage := inv.request()
	switch {
	case inv.Status.Status != statusReady:
		return plan{}, errors.New("seeder has not reached the node's BMC: the Inventory is not ready")
	case job.Job != "" && job.Result == "":
		return plan{}, fmt.Errorf("seeder's job %s is still running", job.Job)
	case job.Job == "" && inv.Spec.Action != "" && (stage == none || req.Action != action):
		// Seeder creates a job before it records it, so that one may have begun.
		return plan{}, fmt.Errorf("the action %q is waiting for seeder", inv.Spec.Action)
	}
	return plan{ask: &request{Action: action, Outage: outage, After: job.Job}, trigger: job.Job != ""}, nil
}
