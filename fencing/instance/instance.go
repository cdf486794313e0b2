// Package instance fences nodes that are themselves virtual machines.
//
// An instance is gone only when its provider says exactly that, about exactly
// that instance. A failed call, a missing CRD or a wrong namespace is unknown:
// reading those as absence deletes the Nodes of machines that run. A stopped
// instance is off, and not gone.
//
// [NewKubeVirt] gives the provider for guest clusters on Harvester and KubeVirt. For
// another platform, implement [Provider]. Package failover can delete the Node
// of a gone instance, so that its Machine is replaced.
package instance

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay/fencing"
)

// Provider is a platform's API for the instances under nodes. It finds one by the
// Node's spec.providerID, and returns [fencing.ErrNotManaged] for an ID of
// another platform. Its methods follow those of [fencing.Fencer].
type Provider interface {
	// Name is a short constant, such as "kubevirt".
	Name() string
	// Lookup returns the instance, or a [*NotFoundError] if it exists no more.
	Lookup(ctx context.Context, node *corev1.Node) (Instance, error)
	// Stop stops the instance at once, and keeps it stopped.
	Stop(ctx context.Context, node *corev1.Node) error
	// Start undoes Stop.
	Start(ctx context.Context, node *corev1.Node) error
}

// Instance is a virtual machine that exists.
type Instance struct {
	// State is Running, Stopping, Off or Unknown.
	State fencing.State
	// SystemUUID is the firmware's, if the platform knows it.
	SystemUUID string
	// Detail is a phrase for people.
	Detail string
}

// NotFoundError is a provider's word that an instance has stopped and been
// destroyed. It is not for a 404 that could have another cause.
type NotFoundError struct {
	// ProviderID is the instance's, as in a Node's spec.
	ProviderID string
}

func (e *NotFoundError) Error() string {
	return fmt.Sprintf("the instance %s does not exist", e.ProviderID)
}

// fencer is a [fencing.Fencer] that works through a [Provider].
type fencer struct{ provider Provider }

// New returns a fencer for the provider's instances.
func New(provider Provider) (fencing.Fencer, error) {
	if provider == nil {
		return nil, errors.New("instance: the provider is nil")
	}
	return &fencer{provider: provider}, nil
}

// Name returns the provider's name.
func (f *fencer) Name() string { return f.provider.Name() }

// Strength returns [fencing.Observed].
func (*fencer) Strength() fencing.Strength { return fencing.Observed }

// Status returns the state of the node's instance.
func (f *fencer) Status(ctx context.Context, target fencing.Target) (fencing.Reading, error) {
	id := target.Node.Spec.ProviderID
	if id == "" {
		return fencing.Reading{}, fmt.Errorf("%w: node %s has no spec.providerID", fencing.ErrNotManaged, target.Node.Name)
	}
	found, err := f.provider.Lookup(ctx, target.Node)
	var missing *NotFoundError
	if errors.As(err, &missing) && missing.ProviderID == id {
		return fencing.Reading{State: fencing.Gone, Strength: fencing.Observed, Detail: missing.Error()}, nil
	}
	if err == nil {
		err = target.CheckUUID(found.SystemUUID)
	}
	if err != nil {
		return fencing.Reading{}, fmt.Errorf("instance %s: %w", id, err)
	}
	reading := fencing.Reading{State: found.State, SystemUUID: found.SystemUUID, Detail: found.Detail}
	switch found.State {
	case fencing.Off:
		reading.Strength = fencing.Observed
	case fencing.Running, fencing.Stopping, fencing.Unknown:
	default:
		return fencing.Reading{}, fmt.Errorf("instance %s: its provider gives the state %s to an instance that exists", id, found.State)
	}
	return reading, nil
}

// PowerOff stops the node's instance, unless it is gone.
func (f *fencer) PowerOff(ctx context.Context, target fencing.Target) error {
	return f.ifExists(ctx, target, f.provider.Stop)
}

// PowerOn starts the node's instance again, unless it is gone.
func (f *fencer) PowerOn(ctx context.Context, target fencing.Target) error {
	return f.ifExists(ctx, target, f.provider.Start)
}

func (f *fencer) ifExists(ctx context.Context, target fencing.Target, act func(context.Context, *corev1.Node) error) error {
	if reading, err := f.Status(ctx, target); err != nil || reading.State == fencing.Gone {
		return err
	}
	if err := act(ctx, target.Node); err != nil {
		return fmt.Errorf("instance %s: %w", target.Node.Spec.ProviderID, err)
	}
	return nil
}
