package teardown_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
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
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/finalizer/teardown"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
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

func TestAStepReadsNodesAndPodsOnceForAllDisks(t *testing.T) {
	detaching := func(node string) vt.Side { return vt.Side{Node: node, Attachment: vt.Ending, Ticket: vt.Alive} }
	sharedReads := func(disks int) (reads int) {
		cluster := vt.Cluster{Nodes: vt.Nodes("a", "b")}
		var volumes []any
		for i := range disks {
			name := fmt.Sprint("disk-", i)
			cluster.Disks = append(cluster.Disks, vt.Attached(name, detaching("a"), detaching("b")))
			volumes = append(volumes, vt.Fields{"name": name, "persistentVolumeClaim": vt.Fields{"claimName": name}})
		}
		vm := vt.Object("kubevirt.io/v1", "VirtualMachine", vt.Namespace, "vm1", vt.Fields{"spec": vt.Fields{"template": vt.Fields{"spec": vt.Fields{"volumes": volumes}}}})
		client := cluster.Client(vt.Deleting(vm, finalizer.Hold("vm."+string(vm.GetUID()))))
		controller := must(teardown.New(client.Host(), cancellationtest.New(t).Manager, teardown.Options{DryRun: true}))
		progress := must(controller.Step(context.Background(), types.NamespacedName{Namespace: vt.Namespace, Name: "vm1"}))

		for _, disk := range cluster.Disks {
			for _, name := range []string{disk.Handle(), disk.AttachmentName("a"), disk.AttachmentName("b")} {
				if !slices.ContainsFunc(progress.Blockers, func(b belay.Blocker) bool { return b.Object.Name == name }) {
					t.Errorf("of %d disks, %s does not wait for %s: %v", disks, disk.Name, name, progress.Blockers)
				}
			}
		}
		for _, action := range client.Actions() {
			if resource := action.GetResource().Resource; resource == "nodes" || resource == "pods" {
				reads++
			}
		}
		return reads
	}
	if one, five := sharedReads(1), sharedReads(5); five != one {
		t.Errorf("one disk takes %d reads of nodes and pods, and five take %d", one, five)
	}
}
