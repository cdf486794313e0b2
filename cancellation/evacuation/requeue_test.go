package evacuation_test

import (
	"context"
	"errors"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	k8stesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/cancellation/migration"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
)

func TestAFailedCallSaysWhenToCallAgain(t *testing.T) {
	client, tokens := vt.Cluster{}.Client(), cancellationtest.New(t).Manager
	down := errors.New("etcd is down")
	client.PrependReactor("*", "*", func(k8stesting.Action) (bool, runtime.Object, error) { return true, nil, down })
	migrations, err := migration.New(client.Host(), tokens, migration.Options{})
	if err != nil {
		t.Fatal(err)
	}
	drains, err := evacuation.New(client.Host(), tokens, migrations, evacuation.Options{})
	if err != nil {
		t.Fatal(err)
	}
	ctx, vm := context.Background(), types.NamespacedName{Namespace: "demo", Name: "vm1"}
	if report, err := drains.AbortVM(ctx, vm, evacuation.AbortOptions{}); !errors.Is(err, down) || report.Done || report.RequeueAfter <= 0 {
		t.Errorf("AbortVM gave %+v, %v", report.Progress, err)
	}
	if report, err := drains.Abort(ctx, "no such node", evacuation.AbortOptions{}); err == nil || report.Done || report.RequeueAfter <= 0 {
		t.Errorf("Abort gave %+v, %v", report.Progress, err)
	}
	if report, err := drains.Explain(ctx, "no such node"); err == nil || report.Done || report.RequeueAfter <= 0 {
		t.Errorf("Explain gave %+v, %v", report.Progress, err)
	}
}
