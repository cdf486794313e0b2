package operation_test

import (
	"context"
	"log"

	batchv1 "k8s.io/api/batch/v1"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/operation"
)

var jobs = operation.Resource{GroupVersionResource: batchv1.SchemeGroupVersion.WithResource("jobs"), Kind: "Job"}

func observe(_ context.Context, seen operation.Seen[batchv1.Job]) (status operation.Status, _ error) {
	job := seen.Object
	if job != nil && job.Status.CompletionTime != nil {
		status.Finished = "has finished"
	}
	status.Undo = func(context.Context) (undo operation.Undo, _ error) {
		switch {
		case job == nil:
		case !ptr.Deref(job.Spec.Suspend, false):
			undo.Patch(jobs, job, map[string]any{"spec": map[string]any{"suspend": true}}, "it was cancelled")
		case job.Status.Active+ptr.Deref(job.Status.Terminating, 0) > 0:
			undo.Block("PodsRemain", seen.Subject.Ref(), "The job's pods have yet to stop.", "Check their nodes.")
		}
		return undo, nil
	}
	return status, nil
}

// Any Job can be aborted, which suspends it.
func Example() {
	var (
		ctx    context.Context
		host   belay.Host
		tokens *cancellation.Manager
	)
	controller, err := operation.New(host, tokens, operation.Description[batchv1.Job]{Resource: jobs, Observe: observe})
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(controller.Run(ctx))
}
