package volume_test

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/finalizer/teardown"
	belaylonghorn "github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

func (f *fixture) evidence(host belay.Host) *fencing.Store {
	store, err := fencing.NewStore(host, fencing.StoreOptions{Namespace: f.EvidenceNamespace})
	f.Must(err)
	return store
}

func (f *fixture) guard(name string) finalizer.Guard {
	host := f.client.Host()
	guards, err := teardown.NewGuards(host, teardown.GuardOptions{Evidence: f.evidence(host)})
	f.Must(err)
	guard, err := guards.For(name)
	f.Must(err)
	return guard
}

// verdict is a step that is done when the finalizer's guard passes.
func (f *fixture) verdict(obj finalizer.Object, name string) step {
	guard := f.guard(name)
	return func() (belay.Progress, error) {
		blockers, err := guard.Check(f.ctx, f.get(obj.Resource, obj.Namespace, obj.Name))
		return belay.Progress{Done: err == nil && len(blockers) == 0, Blockers: blockers}, err
	}
}

// launcher runs a pod that the VMI controls.
func (f *fixture) launcher(vmi finalizer.Object, node string, claims ...string) finalizer.Object {
	pod := f.NewPod("virt-launcher-"+vmi.Name, node, claims...)
	pod.OwnerReferences = []metav1.OwnerReference{{
		APIVersion: kubevirtV1.String(), Kind: vmi.Kind, Name: vmi.Name, UID: vmi.UID, Controller: ptr.To(true),
	}}
	return finalizer.ObjectOf(standin.Pods, "Pod", f.RunPod(pod))
}

func (f *fixture) patch(obj finalizer.Object, body string) {
	f.t.Helper()
	_, err := f.Dynamic.Resource(obj.Resource).Namespace(obj.Namespace).Patch(f.ctx, obj.Name, types.MergePatchType, []byte(body), metav1.PatchOptions{})
	f.Must(err)
}

func TestTheVMIGuardDoesNotTrustAVanishedPod(t *testing.T) {
	f := newFixture(t, testbed.CellOptions{Nodes: 1})
	node := f.Nodes[0]
	vmi := f.createVMI("vm1", map[string]any{"phase": "Running", "nodeName": node}, "kubevirt.io/foregroundDeleteVirtualMachine")
	pod, verdict := f.launcher(vmi, node), f.verdict(vmi, "kubevirt.io/foregroundDeleteVirtualMachine")
	f.untilBlocked(belay.ReasonPodRunning, verdict)

	f.Machine(node).PowerOff()
	f.MarkUnknown(node)
	f.Must(f.Kube.CoreV1().Pods(f.Namespace).Delete(f.ctx, pod.Name, *metav1.NewDeleteOptions(0)))
	f.untilBlocked(teardown.ReasonVMIRemains, verdict)
	f.patch(vmi, `{"status":{"phase":"Failed"}}`)
	f.untilBlocked(belay.ReasonFencingRequired, verdict)

	_, err := f.evidence(f.Host(testbed.Admin)).Attest(f.ctx, node, fencing.Attestation{Reason: "it is unplugged"})
	f.Must(err)
	f.untilDone("the guard", verdict)
}

func TestTheMigrationGuardWaitsForTheVMIAndItsPods(t *testing.T) {
	f := newFixture(t, testbed.CellOptions{Nodes: 1})
	vmi := f.createVMI("vm1", nil)
	migration := f.create(vmims, "VirtualMachineInstanceMigration", "mig", map[string]any{"spec": map[string]any{"vmiName": "vm1"}})
	f.launcher(vmi, f.Nodes[0])
	verdict := f.verdict(migration, "kubevirt.io/migrationJobFinalize")
	f.untilBlocked(teardown.ReasonVMIRemains, verdict)

	stop := f.Hold(standin.PodStop, standin.OnNode(f.Nodes[0]))
	f.remove(vmi)
	f.untilBlocked(belay.ReasonPodRunning, verdict)
	stop()
	f.untilDone("the guard", verdict)
}

func TestAGuardRefusesWhatItDoesNotKnow(t *testing.T) {
	f := newFixture(t, noNodes)
	if _, err := f.verdict(f.claim(f.Namespace, "data"), "kubevirt.io/foregroundDeleteVirtualMachine")(); err == nil || !strings.Contains(err.Error(), "on a PersistentVolumeClaim") {
		t.Errorf("a VMI's guard on a claim: %v", err)
	}
}

func TestStorageGuardsPassOneLayerAtATime(t *testing.T) {
	f := newFixture(t, testbed.CellOptions{})
	lh, err := longhorn.Start(f.World, longhorn.Options{})
	f.Must(err)
	disk, err := lh.CreateVolume(f.ctx, "data", longhorn.VolumeOptions{})
	f.Must(err)
	node := f.Nodes[0]
	pod := f.launcher(f.createVMI("vm1", nil), node, disk.Claim)
	claim, pv := f.find(standin.Claims, f.Namespace, disk.Claim), f.find(standin.PersistentVolumes, "", disk.PV)
	attachment := f.find(standin.VolumeAttachments, "", longhorn.TicketID(disk.Handle, node))
	f.patch(pv, `{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}`)

	f.untilBlocked(volume.ReasonClaimInUse, f.verdict(claim, teardown.FinalizerClaim))
	f.untilBlocked(teardown.ReasonVolumeBound, f.verdict(pv, "kubernetes.io/pv-protection"))
	f.untilBlocked(teardown.ReasonVolumeBound, f.verdict(pv, "external-provisioner.volume.kubernetes.io/finalizer"))
	if progress, err := f.verdict(attachment, "external-attacher/driver-longhorn-io")(); err != nil || progress.Done {
		t.Errorf("the attachment of a running pod: %+v, %v", progress, err)
	}

	f.Attacher.SetStopped(true)
	f.remove(pod)
	f.untilBlocked(volume.ReasonDetaching, f.verdict(claim, teardown.FinalizerClaim))
	f.untilBlocked(belaylonghorn.ReasonTicketRemains, f.verdict(pv, "external-attacher/driver-longhorn-io"))

	f.Attacher.SetStopped(false)
	f.untilDone("the claim's guard", f.verdict(claim, teardown.FinalizerClaim))
	f.untilDone("the attacher's guard", f.verdict(pv, "external-attacher/driver-longhorn-io"))
	f.remove(claim)
	f.untilDone("the volume's guard", f.verdict(pv, "kubernetes.io/pv-protection"))
	f.untilDone("the provisioner's guard, for a retained volume", f.verdict(pv, "external-provisioner.volume.kubernetes.io/finalizer"))

	reclaimed := f.get(pv.Resource, "", pv.Name)
	reclaimed.Object["spec"].(map[string]any)["persistentVolumeReclaimPolicy"] = "Delete"
	if blockers, err := f.guard("external-provisioner.volume.kubernetes.io/finalizer").Check(f.ctx, reclaimed); err != nil || len(blockers) != 1 || blockers[0].Reason != teardown.ReasonBackendUnconfirmed {
		t.Errorf("while Longhorn still has the volume: %v, %v", blockers, err)
	}
}
