package failover_test

import (
	"context"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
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

const statefulPod = "db-0"

// withStatefulSet starts one pod with a ReadWriteOnce claim. Its node becomes the victim.
func (r *rig) withStatefulSet() *rig {
	r.data.Name = "data"
	r.data = r.CreateClaim(r.data)
	template := testbed.AsGuest(r.NewPod("", "", r.data.Name))
	template.Labels = map[string]string{"app": "db"}
	must(r.Kube.AppsV1().StatefulSets(r.Namespace).Create(r.ctx, &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: "db"},
		Spec: appsv1.StatefulSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: template.Labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: template.ObjectMeta, Spec: template.Spec},
		},
	}, metav1.CreateOptions{}))(r)
	r.victim = r.AwaitPod(r.Namespace, statefulPod, corev1.PodRunning).Spec.NodeName
	return r
}

// cutOff parts running nodes from the API server, and skips Kubernetes' wait.
func (r *rig) cutOff(nodes ...string) {
	r.t.Helper()
	for _, node := range nodes {
		r.Machine(node).CutOff()
	}
	for _, node := range nodes {
		r.MarkUnknown(node)
	}
}

func (r *rig) attest() {
	r.t.Helper()
	must(r.store.Attest(r.ctx, r.victim, fencing.Attestation{Reason: "the test says so"}))(r)
}

func (r *rig) patchNode(name, patch string) error {
	_, err := r.Kube.CoreV1().Nodes().Patch(r.ctx, name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	return err
}

func (r *rig) taint(taint corev1.Taint) error {
	nodes := r.Kube.CoreV1().Nodes()
	return retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		node, err := nodes.Get(r.ctx, r.victim, metav1.GetOptions{})
		if err == nil {
			node.Spec.Taints = append(node.Spec.Taints, taint)
			_, err = nodes.Update(r.ctx, node, metav1.UpdateOptions{})
		}
		return err
	})
}

// revive boots or reconnects the victim, and returns once its kubelet has renewed
// its Lease. It may be called from a controller's goroutine.
func (r *rig) revive() error {
	before, err := r.store.Target(r.ctx, r.victim)
	if err != nil {
		return err
	}
	r.Machine(r.victim).PowerOn()
	r.Machine(r.victim).Reconnect()
	return wait.PollUntilContextTimeout(r.ctx, 10*time.Millisecond, testbed.Patience, true, func(ctx context.Context) (bool, error) {
		now, err := r.store.Target(ctx, r.victim)
		return err == nil && !now.Renewed.Equal(before.Renewed), err
	})
}

// switchboard is a fencer that works the cell's machines directly.
type switchboard struct {
	rig      *rig
	name     string
	strength fencing.Strength
	// stopped is how it reads a machine that is off, or any machine if it lies.
	stopped fencing.State
	lies    bool
}

func (r *rig) fencer(name string) *switchboard {
	return &switchboard{rig: r, name: name, strength: fencing.Observed, stopped: fencing.Off}
}

func (s *switchboard) Name() string               { return s.name }
func (s *switchboard) Strength() fencing.Strength { return s.strength }

func (s *switchboard) Status(_ context.Context, target fencing.Target) (fencing.Reading, error) {
	if s.rig.Machine(target.Node.Name).Powered() && (!s.lies || target.Node.Name != s.rig.victim) {
		return fencing.Reading{State: fencing.Running}, nil
	}
	return fencing.Reading{State: s.stopped, Strength: s.strength}, nil
}

func (s *switchboard) PowerOff(_ context.Context, target fencing.Target) error {
	s.rig.Machine(target.Node.Name).PowerOff()
	return nil
}

func (s *switchboard) PowerOn(_ context.Context, target fencing.Target) error {
	s.rig.Machine(target.Node.Name).PowerOn()
	return nil
}

// stages is not nil even without fencers, so it overrides the rig's default.
func stages(fencers ...fencing.Fencer) []failover.Stage {
	all := []failover.Stage{}
	for _, fencer := range fencers {
		all = append(all, failover.Stage{Fencer: fencer})
	}
	return all
}
