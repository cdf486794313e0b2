package teardown_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	k8stesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/finalizer/teardown"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
)

var vm1 = types.NamespacedName{Namespace: vt.Namespace, Name: "vm1"}

func refuse(err error) k8stesting.ReactionFunc {
	return func(k8stesting.Action) (bool, runtime.Object, error) { return true, nil, err }
}

func TestAFailedStepSaysWhenToCallAgain(t *testing.T) {
	client, down := vt.Cluster{}.Client(), errors.New("etcd is down")
	client.PrependReactor("*", "*", refuse(down))
	controller := must(teardown.New(client.Host(), cancellationtest.New(t).Manager, teardown.Options{}))
	for name, step := range map[string]func(context.Context, types.NamespacedName) (belay.Progress, error){
		"Step": controller.Step, "StepClaim": controller.StepClaim, "Quiesce": controller.Quiesce,
	} {
		if progress, err := step(context.Background(), vm1); !errors.Is(err, down) || progress.Done || progress.RequeueAfter <= 0 {
			t.Errorf("%s gave %+v, %v", name, progress, err)
		}
	}
}

func TestAQuotaThatKeepsADeletedVMHasItsOwnRemedy(t *testing.T) {
	for denial, halt := range map[string]bool{"cpu insufficient resources due to resource quota": true, "the annotation is invalid": false} {
		vm := vt.Object("kubevirt.io/v1", "VirtualMachine", vm1.Namespace, vm1.Name, vt.Fields{})
		client := vt.Cluster{}.Client(vt.Deleting(vm, finalizer.Hold("vm."+string(vm.GetUID()))))
		client.PrependReactor("patch", "*", refuse(errors.New(`admission webhook "validator.harvesterhci.io" denied the request: `+denial)))
		controller := must(teardown.New(client.Host(), cancellationtest.New(t).Manager, teardown.Options{}))
		blockers := must(controller.Step(context.Background(), vm1)).Blockers
		if len(blockers) != 1 || blockers[0].Reason != belay.ReasonWebhookDenied || strings.Contains(blockers[0].Remedy, "Halted") != halt {
			t.Errorf("%s: got %v", denial, blockers)
		}
	}
}
