package teardown

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// observe reads objects in the order in which they let go, so that whatever is
// seen gone was gone when the later ones were read. With an error, the snapshot
// is partial.
func (c *Controller) observe(ctx context.Context, key types.NamespacedName) (*snapshot, error) {
	s, err := c.observeCompute(ctx, key)
	if err != nil || s.vm == nil {
		return s, err
	}
	if deleting(s.vm) {
		return s, c.observeDeleted(ctx, s)
	}
	// The editor reads each claim again, live, before it writes.
	if err := c.observeClaims(engine.Peek(ctx, c.client), s); err != nil {
		return s, err
	}
	var leaving []string
	for _, claim := range s.claims {
		if deleting(claim) && s.holds(claim) {
			leaving = append(leaving, claim.Name)
		}
	}
	if len(leaving) == 0 {
		return s, nil
	}
	if s.pods, err = kube.Pods.List(ctx, c.client, key.Namespace, kube.All); err != nil {
		return s, err
	}
	// A claim can stay in use for months, and its attachments are then no news.
	leaving = slices.DeleteFunc(leaving, func(claim string) bool { return len(s.pods.using(claim).unstopped()) > 0 })
	s.attached, err = c.read.attachedClaims(ctx, key.Namespace, leaving...)
	return s, err
}

func (c *Controller) observeCompute(ctx context.Context, key types.NamespacedName) (s *snapshot, err error) {
	s = &snapshot{name: key.Name}
	if key.Namespace == "" || key.Name == "" {
		return s, errors.New("a VM's key needs a namespace and a name")
	}
	if s.vm, err = kubevirt.VMs.Get(ctx, c.client, key.Namespace, key.Name); err != nil {
		return s, err
	}
	// Uninstalling KubeVirt deletes these two CRDs while held VMs keep theirs. Their
	// absence can only release a hold: a guard that needs them still fails.
	if s.migrations, err = kubevirt.MigrationsOf(ctx, c.client, key.Namespace, key.Name); kube.UnlessAbsent(err) != nil {
		return s, err
	}
	s.vmi, err = kubevirt.VMIs.Get(ctx, c.client, key.Namespace, key.Name)
	return s, kube.UnlessAbsent(err)
}

func (c *Controller) observeDeleted(ctx context.Context, s *snapshot) (err error) {
	namespace := s.vm.Namespace
	if s.orphaned() {
		return c.observeClaims(ctx, s)
	}
	if s.operations, err = c.operations(ctx, s); err != nil {
		return err
	}
	if s.pods, err = kube.Pods.List(ctx, c.client, namespace, kube.All); err != nil {
		return err
	}
	if s.silent, err = c.read.silent(ctx, s.pods.ofVMI(s.name).unstopped()); err != nil {
		return err
	}
	if err = c.observeClaims(ctx, s); err != nil {
		return err
	}
	names := make([]string, len(s.claims))
	for i, claim := range s.claims {
		names[i] = claim.Name
	}
	s.attached, err = c.read.attachedClaims(ctx, namespace, names...)
	return err
}

// observeClaims reads those that the VM holds, which only a claim itself says, and uses.
func (c *Controller) observeClaims(ctx context.Context, s *snapshot) error {
	held, err := kube.Claims.List(ctx, c.client, s.vm.Namespace, kube.Finalizer(holdOf(s.vm.UID)))
	if err != nil {
		return err
	}
	used := kubevirt.SortedNames(append(s.vm.Spec.Template.Spec.Claims(), kubevirt.Claims(s.vmi, s.pods.ofVMI(s.name))...))
	others, err := kube.Claims.GetEach(ctx, c.client, s.vm.Namespace, slices.DeleteFunc(used, func(name string) bool {
		// A tenant can write a name that no request may hold.
		return len(validation.IsDNS1123Subdomain(name)) > 0 || slices.ContainsFunc(held, func(claim *corev1.PersistentVolumeClaim) bool { return claim.Name == name })
	}))
	s.claims = slices.Concat(held, others)
	return err
}
