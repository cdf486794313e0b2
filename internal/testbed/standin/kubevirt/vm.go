package kubevirt

import (
	"cmp"
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// VMOptions describe a VM. Its disks are existing claims in the world's
// Namespace, and it can migrate if all are ReadWriteMany.
type VMOptions struct {
	// Name is "vm1" by default, and Namespace the world's.
	Name, Namespace string
	// Node is where the VM first starts; by default, the world's first. It does
	// not bind later launchers.
	Node string
	// Memory is "1Gi", RunStrategy is Always and EvictionStrategy is
	// "LiveMigrate" by default.
	Memory, RunStrategy, EvictionStrategy string

	// Claims, DataVolumes, Ephemeral and Hotplug name claims by how the VM
	// refers to them.
	Claims, DataVolumes, Ephemeral, Hotplug []string
	// StateClaim holds persistent TPM state, and is in no spec.volumes. A real
	// controller needs its name to start with "persistent-state-for".
	StateClaim string
	// NextStateClaim, if set, makes the claim of each migration target's own
	// state. Otherwise both sides share StateClaim. A real controller ignores it,
	// and makes a claim itself unless StateClaim is ReadWriteMany.
	NextStateClaim func(ctx context.Context) (string, error)

	// Labels and Annotations go on both the VM and its VMIs.
	Labels, Annotations map[string]string
}

// VM is a handle on a virtual machine, across its VMIs.
type VM struct {
	Namespace, Name string
	k               *KubeVirt
}

// VM returns the handle on a VM in the world's Namespace, whoever made it.
func (k *KubeVirt) VM(name string) *VM { return &VM{Namespace: k.world.Namespace, Name: name, k: k} }

// CreateVM creates a VM and, unless it is Halted, waits until it runs. Call it
// from several goroutines to start many.
func (k *KubeVirt) CreateVM(ctx context.Context, opts VMOptions) (*VM, error) {
	vm := k.VM(cmp.Or(opts.Name, "vm1"))
	vm.Namespace = cmp.Or(opts.Namespace, vm.Namespace)
	opts.Node = cmp.Or(opts.Node, k.world.Nodes[0])
	object, err := k.renderVM(vm, opts)
	if err != nil {
		return nil, err
	}
	if opts.StateClaim != "" {
		if err := k.labelClaim(ctx, vm.Namespace, opts.StateClaim, fmt.Sprintf("%q:%q", labelStateFor, vm.Name)); err != nil {
			return nil, err
		}
	}
	k.script.edit(func(s *script) { s.vms[vm.key()] = opts })
	if _, err := k.vms.create(ctx, authorUser, object); err != nil {
		return nil, err
	}
	switch opts.RunStrategy {
	case Halted:
		return vm, nil
	case Manual:
		if err := vm.patch(ctx, `{"status":{"stateChangeRequests":[{"action":"Start"}]}}`, "status"); err != nil {
			return nil, err
		}
	}
	return vm, vm.AwaitRunning(ctx, opts.Node)
}

func (k *KubeVirt) renderVM(vm *VM, opts VMOptions) (*vmObject, error) {
	memory, err := resource.ParseQuantity(cmp.Or(opts.Memory, "1Gi"))
	if err != nil {
		return nil, fmt.Errorf("memory %q: %w", opts.Memory, err)
	}
	spec := instanceSpec{EvictionStrategy: cmp.Or(opts.EvictionStrategy, "LiveMigrate")}
	spec.Domain.Memory.Guest = &memory
	if opts.StateClaim != "" {
		spec.Domain.Devices.TPM = &tpm{Persistent: true}
	}
	add := func(claims []string, refer func(claim string) volume) {
		for _, claim := range claims {
			v := refer(claim)
			v.Name = fmt.Sprint("disk-", len(spec.Volumes))
			spec.Volumes = append(spec.Volumes, v)
		}
	}
	add(opts.Claims, func(claim string) volume { return volume{Claim: &volumeSource{ClaimName: claim}} })
	add(opts.DataVolumes, func(claim string) volume { return volume{DataVolume: &volumeSource{Name: claim}} })
	add(opts.Ephemeral, func(claim string) volume { return volume{Ephemeral: &ephemeralSource{volumeSource{ClaimName: claim}}} })
	add(opts.Hotplug, func(claim string) volume { return volume{Claim: &volumeSource{ClaimName: claim, Hotpluggable: true}} })
	if k.real != nil {
		completeSpec(&spec)
	}

	object := &vmObject{ObjectMeta: metav1.ObjectMeta{Namespace: vm.Namespace, Name: vm.Name, Labels: opts.Labels, Annotations: opts.Annotations}}
	object.Spec.RunStrategy = cmp.Or(opts.RunStrategy, Always)
	object.Spec.Template.Metadata = metav1.ObjectMeta{Labels: opts.Labels, Annotations: opts.Annotations}
	object.Spec.Template.Spec, err = runtime.DefaultUnstructuredConverter.ToUnstructured(&spec)
	return object, err
}

func (v *VM) key() string { return key(v.Namespace, v.Name) }

func (v *VM) patch(ctx context.Context, patch string, subresource ...string) error {
	_, err := v.k.vms.client(authorUser, v.Namespace).Patch(ctx, v.Name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}, subresource...)
	return err
}

// VMI returns the VM's instance as last seen, or nil. Like the pods and
// migrations that handles return, it is shared: do not modify it.
func (v *VM) VMI() *VMI { return v.k.vmis.get(v.key()) }

// Launcher returns the launcher on the node that the VMI names, or nil.
func (v *VM) Launcher() *corev1.Pod {
	if vmi := v.VMI(); vmi != nil {
		return v.k.currentPod(vmi)
	}
	return nil
}

// Pods returns the VM's launchers and hotplug pods, oldest first.
func (v *VM) Pods() []*corev1.Pod { return v.k.pods.list(v.key()) }

// Guest returns the guest of the current VMI, if it really runs.
func (v *VM) Guest() (standin.Guest, bool) {
	if vmi := v.VMI(); vmi != nil {
		return v.k.world.Truth.Guest(string(vmi.UID))
	}
	return standin.Guest{}, false
}

// RunsOn returns the node where that guest really runs, or "".
func (v *VM) RunsOn() string {
	guest, _ := v.Guest()
	return guest.Node
}

// AwaitRunning waits until the guest runs on the node, or on any if that is "",
// and its VMI says so and is Ready.
func (v *VM) AwaitRunning(ctx context.Context, node string) error {
	return v.await(ctx, "running on "+cmp.Or(node, "any node"), func() bool {
		vmi, actual := v.VMI(), v.RunsOn()
		return vmi != nil && actual == cmp.Or(node, actual) && vmi.Status.NodeName == actual && vmi.Status.Phase == Running &&
			conditionStatus(vmi.Status.Conditions, "Ready") == corev1.ConditionTrue
	})
}

func (v *VM) await(ctx context.Context, what string, done func() bool) error {
	const interval, limit = 10 * time.Millisecond, time.Minute
	if err := wait.PollUntilContextTimeout(ctx, interval, limit, true, func(context.Context) (bool, error) { return done(), nil }); err != nil {
		return fmt.Errorf("waiting for %s: %w; %s", what, err, v)
	}
	return nil
}

// String describes the VM's objects, for a test that fails.
func (v *VM) String() string {
	text := fmt.Sprintf("VM %s runs on %q", v.key(), v.RunsOn())
	if vmi := v.VMI(); vmi != nil {
		text += fmt.Sprintf("; VMI %s on %q %v", vmi.Status.Phase, vmi.Status.NodeName, vmi.Status.Conditions)
	}
	for _, m := range v.k.migrations.list(v.key()) {
		text += fmt.Sprintf("; migration %s %s", m.Name, m.Status.Phase)
	}
	for _, pod := range v.Pods() {
		text += fmt.Sprintf("; pod %s %s on %q %s", pod.Name, pod.Status.Phase, pod.Spec.NodeName, podCondition(pod, corev1.PodScheduled).Message)
	}
	return text
}

// Hold stops this VM's migrations at a point, whoever creates them.
func (v *VM) Hold(point Point) (release func()) { return v.k.hold(v.key(), point) }

// Crash kills the guest, and the launcher with it.
func (v *VM) Crash() {
	if guest, ok := v.Guest(); ok {
		v.k.world.Truth.Exit(guest.Pod, 1)
	}
}

// SetRunStrategy starts or stops the VM as its user would.
func (v *VM) SetRunStrategy(ctx context.Context, strategy string) error {
	return v.patch(ctx, fmt.Sprintf(`{"spec":{"runStrategy":%q}}`, strategy))
}

// Delete asks for the VM's deletion, and does not wait.
func (v *VM) Delete(ctx context.Context) error {
	return v.k.vms.client(authorUser, v.Namespace).Delete(ctx, v.Name, metav1.DeleteOptions{})
}

// Evict tries to evict the launcher, as a drain does. KubeVirt's refusal, with
// which it marks the VMI for evacuation, is no error.
func (v *VM) Evict(ctx context.Context) error {
	pod := v.Launcher()
	if pod == nil {
		return fmt.Errorf("no launcher to evict: %s", v)
	}
	eviction := &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name}}
	if err := v.k.world.As(authorUser).Kube.CoreV1().Pods(pod.Namespace).EvictV1(ctx, eviction); !apierrors.IsTooManyRequests(err) {
		return err
	}
	return nil
}
