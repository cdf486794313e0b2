package backup_test

import (
	"context"
	"errors"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic/fake"
	k8stesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation/backup"
)

func TestAFailedCallSaysWhenToCallAgain(t *testing.T) {
	down := errors.New("etcd is down")
	for _, verb := range []string{"get", "list", "delete"} {
		ctx, host, tokens, end := cluster()
		t.Cleanup(end)
		host.Client.(*fake.FakeDynamicClient).PrependReactor(verb, "*", func(k8stesting.Action) (bool, runtime.Object, error) { return true, nil, down })
		controller, err := backup.New(host, tokens, backup.Options{})
		if err != nil {
			t.Fatal(err)
		}
		abort := func(ctx context.Context, key types.NamespacedName) (belay.Progress, error) {
			return controller.Abort(ctx, key, "wrong VM")
		}
		for _, call := range []func(context.Context, types.NamespacedName) (belay.Progress, error){abort, controller.Step} {
			progress, err := call(ctx, types.NamespacedName{Namespace: "demo", Name: "tuesday"})
			if !errors.Is(err, down) || progress.Done || progress.RequeueAfter <= 0 {
				t.Errorf("with every %s failing: got %+v, %v", verb, progress, err)
			}
		}
	}
}
