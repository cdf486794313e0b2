package teardown_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic/fake"
	k8stesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/finalizer/teardown"
)

func TestWrongOptionsAreRefused(t *testing.T) {
	host, tokens := belay.Host{Client: clusterWithOneVM()}, cancellationtest.New(t).Manager
	for want, opts := range map[string]teardown.Options{
		`names "longhorn.io"`:  {Allow: []string{"longhorn.io"}},
		"Interval is negative": {Interval: -1},
		"Grace is negative":    {Grace: -1},
	} {
		if _, err := teardown.New(host, tokens, opts); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestOnlyAMissingCRDCountsAsNoVMI(t *testing.T) {
	for name, c := range map[string]struct {
		err    error
		writes bool
	}{
		"KubeVirt is being uninstalled": {apierrors.NewNotFound(schema.GroupResource{}, ""), true},
		"the server fails":              {apierrors.NewInternalError(errors.New("etcd is down")), false},
	} {
		t.Run(name, func(t *testing.T) {
			client := clusterWithOneVM().(*fake.FakeDynamicClient)
			client.PrependReactor("*", "*", func(action k8stesting.Action) (bool, runtime.Object, error) {
				return strings.HasPrefix(action.GetResource().Resource, "virtualmachineinstance"), nil, c.err
			})
			controller, err := teardown.New(belay.Host{Client: client}, cancellationtest.New(t).Manager, teardown.Options{DryRun: true})
			if err != nil {
				t.Fatal(err)
			}
			progress, err := controller.Step(context.Background(), types.NamespacedName{Namespace: "demo", Name: "vm1"})
			if (len(progress.Actions) > 0) != c.writes || (err == nil) != c.writes || progress.Done {
				t.Errorf("got %+v, %v", progress, err)
			}
		})
	}
}
