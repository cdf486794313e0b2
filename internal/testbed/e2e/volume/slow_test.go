package volume_test

import (
	"errors"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/finalizer/teardown"
	"github.com/belay-k8s/belay/internal/testbed"
)

func TestADeletedVMWithManyDisksGoesOnASlowAPIServer(t *testing.T) {
	testbed.AtEachDelay(t, func(t *testing.T, delay time.Duration) {
		f := vmOnLonghorn(fixtureFor(t, twoNodes, teardownRoles...), "a", "b", "c", "d", "e", "f", "g", "h")
		f.untilDone("the holds", f.step)
		f.Must(f.vm.Delete(f.ctx))
		f.gone(vmis, "vm1")

		f.client.Slow(delay)
		began, before := time.Now(), f.client.Requests()
		f.run(f.controller(teardown.Options{}).Run)
		f.Within(testbed.SlowPatience, "the VM to go", func() error {
			if _, err := f.Dynamic.Resource(vms).Namespace(f.Namespace).Get(f.ctx, "vm1", metav1.GetOptions{}); !apierrors.IsNotFound(err) {
				return errors.Join(errors.New("it is there"), err)
			}
			return nil
		})
		t.Logf("it took %s and %d requests", time.Since(began), f.client.Requests()-before)
	})
}

func TestARepairEndsWhereTheClustersListsAreSlow(t *testing.T) {
	testbed.Long(t)
	f := onLonghorn(t)
	f.runGuest(f.source)
	f.RunPod(f.pod(f.target))
	f.orphan(f.target)

	f.client.SlowLists(4 * time.Second)
	f.untilDone("the repair", f.keepOnly(f.source))
	f.assertWrites(removeTicket)
}
