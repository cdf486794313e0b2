package teardown

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

// The finalizers that have a guard.
const (
	// finalizerMigration is KubeVirt's, on a migration. KubeVirt never removes
	// it once the VMI has gone.
	finalizerMigration = kubevirt.FinalizerMigration
	// finalizerSynchronization is KubeVirt's, on each half of a migration across
	// clusters. It too stays for good once the VMI has gone.
	finalizerSynchronization = kubevirt.FinalizerSynchronization
	// finalizerVMI keeps a VMI until its pods have gone. Before KubeVirt 1.7 it
	// was finalizerVMILegacy.
	finalizerVMI       = "kubevirt.io/foregroundDeleteVirtualMachine"
	finalizerVMILegacy = "foregroundDeleteVirtualMachine"
	// finalizerVMController keeps a VMI until its VM has noted how it ended.
	// The guard does not cover the finalizer of that name on a VM.
	finalizerVMController = "kubevirt.io/virtualMachineControllerFinalize"
	// FinalizerClaim keeps a claim while a pod uses it.
	FinalizerClaim = "kubernetes.io/pvc-protection"
	// finalizerVolume keeps a PersistentVolume while it is bound.
	finalizerVolume = "kubernetes.io/pv-protection"
	// finalizerProvisioner keeps a PersistentVolume until its storage is deleted.
	finalizerProvisioner = "external-provisioner.volume.kubernetes.io/finalizer"
)

const attacherPrefix = "external-attacher/"

// GuardOptions configure Guards.
type GuardOptions struct {
	// Evidence lets a guard pass although a node is not Ready. Without it, none does.
	Evidence fencing.Reader
}

// Guards check that a finalizer of KubeVirt, Kubernetes or a CSI sidecar has
// nothing left to protect. They only read.
type Guards struct {
	read       *reader
	attachment check
}

// NewGuards returns the guards. It does no I/O.
func NewGuards(host belay.Host, opts GuardOptions) (*Guards, error) {
	read, err := newReader(host, opts)
	if err != nil {
		return nil, err
	}
	inspector, err := volume.NewInspector(host, volume.InspectOptions{Backends: []volume.Backend{read.longhorn}, Evidence: opts.Evidence})
	if err != nil {
		return nil, err
	}
	return &Guards{read: read, attachment: check{storagev1.GroupName, kube.Attachments.Kind, inspector.DetachedGuard().Check}}, nil
}

// For returns the guard for a finalizer of KubeVirt, Kubernetes or a CSI sidecar,
// which docs/finalizers.md lists. The guard fails on a kind of object that it does
// not know with that finalizer.
func (g *Guards) For(name string) (finalizer.Guard, error) {
	switch {
	case slices.Contains(migrationFinalizers, name):
		return g.ofMigration(), nil
	case slices.Contains(vmiFinalizers, name):
		return g.ofVMI(), nil
	case name == FinalizerClaim:
		return g.ofClaim(), nil
	case name == finalizerVolume:
		return guard("the volume has no claim and is detached", on(kube.Volumes, g.unbound)), nil
	case name == finalizerProvisioner:
		return guard("no storage is left to delete", on(kube.Volumes, g.deprovisioned)), nil
	case strings.HasPrefix(name, attacherPrefix):
		return guard("the volume is detached", on(kube.Volumes, g.detached), g.attachment), nil
	}
	return finalizer.Guard{}, fmt.Errorf("teardown has no guard for finalizer %q", name)
}

func (g *Guards) ofMigration() finalizer.Guard {
	return guard("its VMI has gone and no pod of it runs", on(kubevirt.Migrations, g.migration))
}

func (g *Guards) ofVMI() finalizer.Guard {
	return guard("the VMI has ended and no pod of it runs", on(kubevirt.VMIs, g.vmi))
}

func (g *Guards) ofClaim() finalizer.Guard {
	return guard("no pod uses the claim and its volume is detached", on(kube.Claims, g.claim))
}

var (
	migrationFinalizers = []string{finalizerMigration, finalizerSynchronization}
	vmiFinalizers       = []string{finalizerVMI, finalizerVMILegacy, finalizerVMController}
)

// check is a guard's test for one kind of object.
type check struct {
	group, kind string
	run         func(context.Context, *unstructured.Unstructured) ([]belay.Blocker, error)
}

func on[T any](resource kube.Resource[T], run func(context.Context, *T) ([]belay.Blocker, error)) check {
	return check{resource.GVR.Group, resource.Kind, func(ctx context.Context, obj *unstructured.Unstructured) ([]belay.Blocker, error) {
		view, err := resource.Decode(obj)
		if err != nil {
			return nil, err
		}
		return run(ctx, view)
	}}
}

func guard(why string, checks ...check) finalizer.Guard {
	return finalizer.Guard{Why: why, Check: func(ctx context.Context, obj *unstructured.Unstructured) ([]belay.Blocker, error) {
		kind := obj.GroupVersionKind().GroupKind()
		for _, c := range checks {
			if c.group == kind.Group && c.kind == kind.Kind {
				return c.run(ctx, obj)
			}
		}
		return nil, fmt.Errorf("teardown has no guard for that finalizer on a %s", kind)
	}}
}

func (g *Guards) migration(ctx context.Context, m *kubevirt.Migration) ([]belay.Blocker, error) {
	vmi, err := kubevirt.VMIs.Get(ctx, g.read.client, m.Namespace, m.Spec.VMIName)
	if err != nil {
		return nil, err
	}
	if vmi != nil {
		return []belay.Blocker{{
			Reason: ReasonVMIRemains, Object: kubevirt.VMIs.RefTo(vmi),
			Message: fmt.Sprintf("The VMI exists, so KubeVirt may still have to stop migration %s.", m.Name),
			Remedy:  "Abort the migration. Without its finalizer, the copy could go on unwatched.",
		}}, nil
	}
	all, err := kube.Pods.List(ctx, g.read.client, m.Namespace, kube.All)
	if err != nil {
		return nil, err
	}
	targets := pods(all).where(func(pod *corev1.Pod) bool { return kubevirt.MigrationOf(pod) == m.UID })
	left := append(pods(all).ofVMI(m.Spec.VMIName), targets...).unstopped()
	silent, err := g.read.silent(ctx, left)
	return slices.Compact(left.running(silent)), err
}

func (g *Guards) vmi(ctx context.Context, vmi *kubevirt.VMI) ([]belay.Blocker, error) {
	all, err := kube.Pods.List(ctx, g.read.client, vmi.Namespace, kube.All)
	if err != nil {
		return nil, err
	}
	left := pods(all).ofVMI(vmi.Name).unstopped()
	// A pod that was force-deleted from a silent node may still run its guest.
	hosts := []string{vmi.Status.NodeName}
	if state := vmi.Status.MigrationState; state != nil && !state.Completed && !state.Failed {
		hosts = append(hosts, state.SourceNode, state.TargetNode)
	}
	hosts = kubevirt.SortedNames(hosts)
	silent, err := g.read.silent(ctx, left, hosts...)
	if err != nil {
		return nil, err
	}
	blockers := left.running(silent)
	for _, node := range hosts {
		if silent[node] {
			blockers = append(blockers, fencingRequired(node))
		}
	}
	if !vmi.Final() {
		blockers = append(blockers, vmiRemains(vmi))
	}
	return blockers, nil
}

func (g *Guards) claim(ctx context.Context, claim *corev1.PersistentVolumeClaim) ([]belay.Blocker, error) {
	all, err := kube.Pods.List(ctx, g.read.client, claim.Namespace, kube.All)
	if err != nil {
		return nil, err
	}
	if users := pods(all).using(claim.Name); len(users) > 0 {
		return users.consumers(kube.Claims.RefTo(claim)), nil
	}
	attached, err := g.read.attachedClaims(ctx, claim.Namespace, claim.Name)
	return attached[claim.Name], err
}

func (g *Guards) unbound(ctx context.Context, pv *corev1.PersistentVolume) ([]belay.Blocker, error) {
	if ref := pv.Spec.ClaimRef; ref != nil {
		claim, err := kube.Claims.Get(ctx, g.read.client, ref.Namespace, ref.Name)
		if err != nil {
			return nil, err
		}
		if claim != nil && (ref.UID == "" || ref.UID == claim.UID) {
			return []belay.Blocker{{
				Reason: ReasonVolumeBound, Object: kube.Volumes.RefTo(pv),
				Message: fmt.Sprintf("The volume is bound to claim %s/%s.", claim.Namespace, claim.Name),
				Remedy:  "Delete the claim first, if its data should go.",
			}}, nil
		}
	}
	return g.detached(ctx, pv)
}

// detached matters to every finalizer of a PersistentVolume: without that
// object, the attacher can never detach.
func (g *Guards) detached(ctx context.Context, pv *corev1.PersistentVolume) ([]belay.Blocker, error) {
	if v, isCSI := volume.FromPV(pv); isCSI {
		attached, err := g.read.attached(ctx, v)
		return attached[v], err
	}
	objects, err := kube.Attachments.List(ctx, g.read.client, "", kube.OfVolume(pv.Name))
	var blockers []belay.Blocker
	for _, object := range objects {
		blockers = append(blockers, unconfirmed(kube.Attachments.RefTo(object), "The volume still has this attachment."))
	}
	return blockers, err
}

func (g *Guards) deprovisioned(ctx context.Context, pv *corev1.PersistentVolume) ([]belay.Blocker, error) {
	blockers, err := g.unbound(ctx, pv)
	if err != nil || len(blockers) > 0 || pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain {
		return blockers, err
	}
	v, _ := volume.FromPV(pv)
	states, err := g.read.longhorn.ReadVolumes(ctx, v)
	if state := states[v]; err != nil || state.Presence == longhorn.NoSuchVolume && len(state.Replicas) == 0 && !lh.Sharded(pv) {
		return nil, err
	}
	return []belay.Blocker{unconfirmed(kube.Volumes.RefTo(pv), "Nothing shows that the volume's storage was deleted.")}, nil
}

func unconfirmed(object belay.Ref, message string) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonBackendUnconfirmed, Object: object, Message: message,
		Remedy: "Check the CSI driver and its sidecars, and let them finish. Stripping the finalizer skips their work.",
	}
}
