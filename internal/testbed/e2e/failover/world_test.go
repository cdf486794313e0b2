package failover_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// withStack adds KubeVirt and Longhorn.
func (r *rig) withStack(release kubevirt.Release) *rig {
	r.kv = must(kubevirt.Start(r.World, kubevirt.Options{Release: release, Heartbeat: time.Minute}))(r)
	r.lh = must(longhorn.Start(r.World, longhorn.Options{}))(r)
	return r
}

// withVM starts a VM on the victim. Its disk's replica is on the last node.
func (r *rig) withVM(release kubevirt.Release) *rig {
	r.withStack(release)
	r.disks = append(r.disks, must(r.lh.CreateVolume(r.ctx, "root", longhorn.VolumeOptions{ReplicaNodes: r.Nodes[len(r.Nodes)-1:]}))(r))
	r.vm = must(r.kv.CreateVM(r.ctx, kubevirt.VMOptions{Claims: []string{"root"}, RunStrategy: "RerunOnFailure"}))(r)
	return r
}

func (r *rig) node(name string) *corev1.Node {
	r.t.Helper()
	return must(r.Kube.CoreV1().Nodes().Get(r.ctx, name, metav1.GetOptions{}))(r)
}

func (r *rig) evidence() *fencing.Evidence {
	r.t.Helper()
	return must(r.store.Evidence(r.ctx, r.victim))(r)
}

// moved checks that the VM runs off the victim, with its disks there alone.
func (r *rig) moved() error {
	node := r.vm.RunsOn()
	if node == "" || node == r.victim {
		return fmt.Errorf("%s", r.vm)
	}
	return r.servedOnlyOn(node)
}

func (r *rig) servedOnlyOn(node string) error {
	for _, disk := range r.disks {
		if err := r.lh.RolledBack(r.ctx, disk.Handle, node); err != nil {
			return fmt.Errorf("%w\n%s", err, r.lh.Cached(disk.Handle))
		}
		if served := r.Truth.Served(disk.Handle); !slices.Equal(served, []string{node}) {
			return fmt.Errorf("volume %s is served on %v", disk.Handle, served)
		}
	}
	return nil
}

func (r *rig) awaitMoved() {
	r.t.Helper()
	r.Eventually("the VM to run elsewhere", r.moved)
}

// awaitVerified waits until a controller has noted that the failover is done.
func (r *rig) awaitVerified() {
	r.t.Helper()
	r.Await("the failover to be verified", func(e testbed.Entry) bool {
		var notes struct{ Verified bool }
		stored, ok := e.Object.(*corev1.ConfigMap)
		return ok && json.Unmarshal([]byte(stored.Data["failover"]), &notes) == nil && notes.Verified
	})
}
