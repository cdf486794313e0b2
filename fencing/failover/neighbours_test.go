package failover

import (
	"context"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/fencing"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

func TestAVMThatKubeVirtWillNotRestartIsNamed(t *testing.T) {
	moved := vt.Fields{"volumeName": "root", "sourcePVCInfo": vt.Fields{"claimName": "old"}, "destinationPVCInfo": vt.Fields{"claimName": "db"}}
	vm := vt.Object("kubevirt.io/v1", "VirtualMachine", vt.Namespace, "db", vt.Fields{"spec": vt.Fields{"runStrategy": "Always"}, "status": vt.Fields{
		"conditions":        []any{vt.Fields{"type": "ManualRecoveryRequired", "status": "True"}},
		"volumeUpdateState": vt.Fields{"volumeMigrationState": vt.Fields{"migratedVolumes": []any{moved}}},
	}})
	host := vt.Cluster{Nodes: vt.Nodes("a", "b"), Disks: []vt.Disk{{Name: "db"}}}.Client(vm).Host()
	store, err := fencing.NewStore(host, fencing.StoreOptions{})
	if err != nil {
		t.Fatal(err)
	}
	c, err := New(host, cancellationtest.New(t).Manager, store, Options{})
	if err != nil {
		t.Fatal(err)
	}
	workloads := []workload{workloadOf(newPod("db", kubevirt.VMIs.Kind))}
	p, err := c.readPlacement(context.Background(), "a", workloads)
	if err != nil {
		t.Fatal(err)
	}
	if got := p.blockers("a", workloads); len(got) != 1 || got[0].Reason != "ManualRecoveryRequired" || !strings.Contains(got[0].Remedy, `claim "old"`) {
		t.Errorf("the blockers are %v", got)
	}
}

func TestHarvestersTimerIsSaidToRestDuringAnUpgrade(t *testing.T) {
	if warning := unfencedRelease(&harvester.ForceResetPolicy{Enabled: true}); !strings.Contains(warning.Message, "upgrading") {
		t.Errorf("the warning is %q", warning.Message)
	}
}
