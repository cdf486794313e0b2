package failover_test

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// markedByBelay is the change that only belay makes to a node or a pod.
const markedByBelay = "status.conditions.Ready.reason=NodeFenced"

func TestPowerLoss(t *testing.T) {
	t.Parallel()
	for _, release := range []kubevirt.Release{kubevirt.V1_7, kubevirt.V1_1} {
		t.Run(string(release), func(t *testing.T) {
			r := newRig(t).withVM(release)
			launcher := r.vm.Launcher().Name
			p := r.run(readOnly)

			r.Machine(r.victim).PowerOff()
			r.awaitMoved()
			r.awaitVerified()

			if evidence := r.evidence(); evidence == nil || evidence.Method != "redfish" || evidence.Strength != fencing.Observed {
				t.Errorf("the evidence is %v", evidence)
			}
			unknown := r.change(standin.Nodes, r.victim, "Ready.status=Unknown")
			if !slices.Contains(unknown.Changes(), markedByBelay) {
				t.Errorf("Kubernetes noticed first: %v", unknown)
			}
			r.expectOrder(
				unknown,
				r.change(standin.Nodes, r.victim, "out-of-service"),
				r.change(standin.Pods, launcher, "GONE"),
				r.change(longhorn.Attachments, r.disks[0].Handle, longhorn.TicketID(r.disks[0].Handle, r.victim)+".nodeID= "),
				r.change(standin.Pods, longhorn.InstanceManagerPod(r.victim), "GONE"),
			)
			p.awaitEvent(launcher, "ForceDeleted")
			r.expectNoReset()
		})
	}
}

// lateDetach is Longhorn's CSI driver, but for a detach that waits until the
// volume has begun to migrate.
type lateDetach struct{ *longhorn.Longhorn }

func (d lateDetach) Publish(ctx context.Context, pv *corev1.PersistentVolume, node string) error {
	return d.Longhorn.Publish(ctx, pv.Spec.CSI.VolumeHandle, node)
}

func (d lateDetach) Unpublish(ctx context.Context, pv *corev1.PersistentVolume, node string) error {
	handle := pv.Spec.CSI.VolumeHandle
	if err := d.Await(ctx, handle, func(s longhorn.State) bool { return s.Volume.Spec.MigrationNodeID != "" }); err != nil {
		return err
	}
	return d.Longhorn.Unpublish(ctx, handle, node)
}

func TestTheNewTicketComesBeforeTheOldOneGoes(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withVM(kubevirt.V1_7)
	r.SetDriver(longhorn.Driver, lateDetach{r.lh})
	p, handle := r.process(readOnly), r.disks[0].Handle
	var wedged atomic.Bool
	p.client.Before(func(w testbed.Write) error {
		if w.Verb != "delete" || w.Name != longhorn.InstanceManagerPod(r.victim) {
			return nil
		}
		s, err := r.lh.Read(r.ctx, handle)
		if err == nil {
			_, oldTicket := s.Attachment.Spec.Tickets[longhorn.TicketID(handle, r.victim)]
			wedged.Store(!oldTicket && s.Volume.Spec.NodeID == r.victim && s.Volume.Spec.MigrationNodeID != "")
		}
		return err
	})
	p.start()

	r.Machine(r.victim).PowerOff()
	r.awaitMoved()
	r.awaitVerified()
	if !wedged.Load() {
		t.Error("the instance manager did not go while the volume was stuck migrating without its old ticket")
	}
}

// Kubernetes' eviction controller deletes by name, so a NoExecute taint beside a
// force-delete hits the replacement.
func TestF11AStatefulSetMovesAndIsNotEvicted(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	for name, evicting := range map[string]bool{"alone": false, "with another tool's NoExecute taint": true} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t).withStatefulSet()
			p := r.process(readOnly)
			var tainted atomic.Bool
			p.client.After(func(w testbed.Write) error {
				if !evicting || !r.isEvidence(w) || tainted.Swap(true) {
					return nil
				}
				return r.taint(corev1.Taint{Key: corev1.TaintNodeOutOfService, Value: "nodeshutdown", Effect: corev1.TaintEffectNoExecute})
			})
			p.start()

			r.Machine(r.victim).PowerOff()
			r.awaitMoved()
			r.awaitVerified()
			r.AwaitGone(standin.VolumeAttachments, "", r.data.Attachment(r.victim))
			if evicted, found := r.Journal.First(func(e testbed.Entry) bool {
				return e.Is(standin.Pods, statefulPod) && e.Deleting() && e.Object.(*corev1.Pod).Spec.NodeName != r.victim
			}); found {
				t.Errorf("the replacement was deleted: %v", evicted)
			}
			r.expectNo("deletion of a VolumeAttachment", func(w testbed.Write) bool { return w.Resource == standin.VolumeAttachments })
		})
	}
}

func TestWhatStaysOnADeadNode(t *testing.T) {
	r := newRig(t)
	apps, labels := r.Kube.AppsV1(), map[string]string{"app": "agent"}
	template := func(pod *corev1.Pod, labels map[string]string) corev1.PodTemplateSpec {
		pod.Spec.NodeSelector = map[string]string{standin.CellLabel: r.Name}
		return corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: pod.Spec}
	}
	must(apps.DaemonSets(r.Namespace).Create(r.ctx, &appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{Name: "agent"},
		Spec:       appsv1.DaemonSetSpec{Selector: &metav1.LabelSelector{MatchLabels: labels}, Template: template(r.NewPod("", ""), labels)},
	}, metav1.CreateOptions{}))(r)
	must(r.Kube.CoreV1().Services(r.Namespace).Create(r.ctx, &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: "agent"},
		Spec:       corev1.ServiceSpec{Selector: labels, ClusterIP: corev1.ClusterIPNone},
	}, metav1.CreateOptions{}))(r)
	pinned := map[string]string{"app": "pinned"}
	must(apps.Deployments(r.Namespace).Create(r.ctx, &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: "pinned"},
		Spec:       appsv1.DeploymentSpec{Selector: &metav1.LabelSelector{MatchLabels: pinned}, Template: template(r.NewPod("", r.victim), pinned)},
	}, metav1.CreateOptions{}))(r)
	tolerant := r.NewPod("tolerant", r.victim, r.CreateClaim(testbed.Claim{Name: "kept"}).Name)
	tolerant.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
	r.RunPod(tolerant)
	serving := func() map[string]bool {
		nodes := map[string]bool{}
		list := must(r.Kube.DiscoveryV1().EndpointSlices(r.Namespace).List(r.ctx, metav1.ListOptions{LabelSelector: discoveryv1.LabelServiceName + "=agent"}))(r)
		for _, slice := range list.Items {
			for _, endpoint := range slice.Endpoints {
				if ptr.Deref(endpoint.Conditions.Ready, true) {
					nodes[*endpoint.NodeName] = true
				}
			}
		}
		return nodes
	}
	r.Until("every node to serve", func() bool {
		// The kubelets give no addresses, and an endpoint needs one.
		pods := r.Kube.CoreV1().Pods(r.Namespace)
		for i, pod := range must(pods.List(r.ctx, metav1.ListOptions{LabelSelector: "app=agent"}))(r).Items {
			if pod.Status.PodIP == "" {
				address := fmt.Appendf(nil, `{"status":{"podIP":"192.0.2.%d"}}`, i+1)
				must(pods.Patch(r.ctx, pod.Name, types.MergePatchType, address, metav1.PatchOptions{}, "status"))(r)
			}
		}
		return len(serving()) == len(r.Nodes)
	})
	p := r.run(readOnly)

	r.Machine(r.victim).PowerOff()
	p.awaitBlocker(failover.ReasonPodTolerates)
	r.Until("the dead node to leave the Service", func() bool { nodes := serving(); return len(nodes) == 2 && !nodes[r.victim] })
	r.Await("belay to mark the DaemonSet's pod", func(e testbed.Entry) bool {
		return e.Resource == standin.Pods && e.Object.GetLabels()["app"] == "agent" && slices.Contains(e.Changes(), markedByBelay)
	})
	if deleted := r.writes(func(w testbed.Write) bool { return w.Is("delete", standin.Pods) && w.OK() }); len(deleted) > 1 {
		t.Errorf("only the Deployment's first pod should go: %v", deleted)
	}
}

func TestAGoneInstancesNodeIsDeleted(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withStatefulSet()
	provider := r.fencer("provider")
	provider.stopped = fencing.Gone
	r.earnBelief(reading(provider))
	r.run(config{Options: failover.Options{Fencers: stages(provider), DeleteGoneNodes: true}}, "failover-delete")

	r.Machine(r.victim).PowerOff()
	r.awaitMoved()
	r.expectOrder(r.change(standin.VolumeAttachments, r.data.Attachment(r.victim), "GONE"), r.change(standin.Nodes, r.victim, "GONE"))
	r.AwaitGone(configMaps, r.EvidenceNamespace, "failover."+r.victim)
}

// Kubernetes alone takes about seven minutes over a deleted Node's volumes.
func TestADeletedNodeIsReleasedOnAnOperatorsWord(t *testing.T) {
	r := newRig(t).withVM(kubevirt.V1_7)
	orphan := must(r.lh.CreateVolume(r.ctx, "orphan", longhorn.VolumeOptions{ReplicaNodes: r.Nodes[2:]}))(r)
	r.Must(r.lh.Publish(r.ctx, orphan.Handle, r.victim))
	r.run(config{Options: failover.Options{Fencers: stages(), DeleteAttachments: true}}, "failover-delete")

	r.Machine(r.victim).PowerOff()
	r.Must(r.Kube.CoreV1().Nodes().Delete(r.ctx, r.victim, metav1.DeleteOptions{}))
	must(r.store.Attest(r.ctx, r.victim, fencing.Attestation{Reason: "it is in the skip", NodeDeleted: true}))(r)
	r.awaitMoved()
	r.awaitVerified()
	if s := must(r.lh.Read(r.ctx, orphan.Handle))(r); len(s.Attachment.Spec.Tickets) > 0 {
		t.Errorf("the orphaned ticket remains:\n%s", s)
	}
}

func TestADryRunWritesNothing(t *testing.T) {
	r := newRig(t).withStatefulSet()
	p := r.process(config{Options: failover.Options{DryRun: true}})
	awaitAction := func(verb string, object belay.Ref) {
		r.Until("a dry run to plan "+verb, func() bool {
			return slices.ContainsFunc(must(p.Step(r.ctx, r.victim))(r).Actions, func(a belay.Action) bool { return a.Verb == verb && a.Object == object })
		})
	}
	r.Machine(r.victim).PowerOff()
	r.MarkUnknown(r.victim)
	awaitAction("record evidence for", belay.Ref{Kind: "Node", Name: r.victim})
	r.attest()
	awaitAction("force-delete", belay.Ref{Kind: "Pod", Namespace: r.Namespace, Name: statefulPod})
	r.expectNo("write", func(testbed.Write) bool { return true })
}
