package cancellation_test

import (
	"fmt"

	batchv1 "k8s.io/api/batch/v1"

	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/internal/testsupport/tokencontract"
)

func ExampleToken_Stamp() {
	var t tokencontract.ExampleT
	defer t.End()
	token := cancellationtest.New(&t).Open("export")

	job := &batchv1.Job{}
	token.Stamp(job)
	token.Stamp(&job.Spec.Template)

	const stamp = "cancellation.harvesterhci.io/stamp"
	fmt.Println(job.Labels[stamp] != "", job.Labels[stamp] == job.Spec.Template.Labels[stamp])
	// Output: true true
}
