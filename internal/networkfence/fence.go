// Package networkfence fences a node through csi-addons' NetworkFence, which has Ceph and
// its like refuse the node's addresses.
package networkfence

import (
	"context"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/storagefence"
)

var (
	groupVersion = schema.GroupVersion{Group: "csiaddons.openshift.io", Version: "v1alpha1"}

	fences   = kube.Resource[fence]{GVR: groupVersion.WithResource("networkfences"), Kind: "NetworkFence"}
	classes  = kube.Resource[class]{GVR: groupVersion.WithResource("networkfenceclasses"), Kind: "NetworkFenceClass"}
	sidecars = kube.Resource[sidecar]{GVR: groupVersion.WithResource("csiaddonsnodes"), Kind: "CSIAddonsNode"}
)

const (
	fenced, unfenced = "Fenced", "Unfenced"
	// The result is the same for both directions, and the status has no generation.
	fencedMessage, unfencedMessage = "fencing operation successful", "unfencing operation successful"

	annotationNode = "fencing.harvesterhci.io/node"
)

type fence struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Class string   `json:"networkFenceClassName"`
		State string   `json:"fenceState"`
		CIDRs []string `json:"cidrs"`
	} `json:"spec"`
	Status struct {
		Result  string `json:"result,omitempty"`
		Message string `json:"message,omitempty"`
	} `json:"status"`
}

func (f *fence) says(message string) bool {
	return f.Status.Result == "Succeeded" && f.Status.Message == message
}

// Fencer is a [storagefence.Driver]. It needs get on networkfenceclasses, list on
// csiaddonsnodes, and list, create, patch and delete on networkfences.
type Fencer struct {
	Client *kube.Client
	// Namespace is that of the evidence.
	Namespace string
	// Classes are the NetworkFenceClasses that may be used.
	Classes []string
}

var _ storagefence.Driver = Fencer{}

// Next implements [storagefence.Driver]. The volumes of one class share their steps.
func (f Fencer) Next(ctx context.Context, node string, volumes []storagefence.Volume, ended bool) ([]storagefence.Step, error) {
	all, err := fences.List(kube.Live(ctx), f.Client, "", kube.All)
	if err != nil {
		return nil, err
	}
	steps := make([]storagefence.Step, len(volumes))
	for i, v := range volumes {
		var own *fence
		if at := slices.IndexFunc(all, func(o *fence) bool { return o.Name == v.ID }); at >= 0 {
			own = all[at]
		}
		if ended {
			steps[i] = f.lift(node, v, own, all)
		} else {
			steps[i] = f.raise(node, v, own)
		}
	}
	return steps, nil
}

func (f Fencer) raise(node string, v storagefence.Volume, own *fence) storagefence.Step {
	switch {
	case own == nil && v.Proven:
		return storagefence.Step{Stage: storagefence.Begun, Write: f.create(node, v, fenced)}
	case own == nil:
		return storagefence.Step{Stage: storagefence.Untouched, Write: f.create(node, v, fenced)}
	case own.Generation != 1 || own.Spec.State != fenced || own.Spec.Class != v.Class || !slices.Equal(own.Spec.CIDRs, v.CIDRs):
		return storagefence.Waiting(storagefence.Begun, fences.RefTo(own), "Delete it, and it is made again.",
			"It has been changed or deleted, so its status proves nothing about node %s.", node)
	case !own.says(fencedMessage):
		return waiting(own, "fence node "+node)
	case v.Proven:
		return storagefence.Step{Stage: storagefence.Holds}
	}
	return storagefence.Step{Stage: storagefence.Proven}
}

// lift unfences first, since deleting the object unfences nothing.
func (f Fencer) lift(node string, v storagefence.Volume, own *fence, all []*fence) storagefence.Step {
	switch {
	case v.Unfenced && own == nil:
		return storagefence.Step{Stage: storagefence.Lifted}
	case v.Unfenced && own.DeletionTimestamp == nil:
		return storagefence.Step{Stage: storagefence.Begun, Write: &engine.Write{
			Action: belay.Action{Verb: "delete", Object: fences.RefTo(own)}, Target: fences.Reference(own), Confirm: engine.ByPreconditions,
			Do: func(ctx context.Context) error { return fences.Delete(ctx, f.Client, own) },
		}}
	case own == nil && !v.Proven:
		return storagefence.Step{Stage: storagefence.Untouched}
	case own != nil && own.DeletionTimestamp != nil:
		return waiting(own, "let it go")
	case own != nil && own.Spec.State == unfenced && own.says(unfencedMessage):
		return storagefence.Step{Stage: storagefence.Unfenced}
	case own != nil && own.Spec.State == unfenced:
		return waiting(own, "unfence node "+node)
	}
	if other := rival(node, v, all); other != nil {
		return storagefence.Waiting(storagefence.Begun, fences.RefTo(other), "Have its owner unfence it.",
			"It fences an address of node %s too, and unfencing the node would undo it.", node)
	}
	write := f.create(node, v, unfenced)
	if own != nil {
		write.Action, write.Target = belay.Action{Verb: "unfence", Object: fences.RefTo(own), Detail: "node " + node + " has rebooted"}, fences.Reference(own)
		write.Do = func(ctx context.Context) error {
			_, err := fences.Patch(ctx, f.Client, own, kube.Fields{"spec": kube.Fields{"fenceState": unfenced}})
			return err
		}
	}
	write.Confirm = func(ctx context.Context) ([]belay.Blocker, error) {
		all, err := fences.List(ctx, f.Client, "", kube.All)
		if err == nil && rival(node, v, all) != nil {
			err = kube.ErrChanged
		}
		return nil, err
	}
	return storagefence.Step{Stage: storagefence.Begun, Write: write}
}

// rival returns someone else's fence of the same addresses. The backend keeps one list.
func rival(node string, v storagefence.Volume, all []*fence) *fence {
	for _, other := range all {
		if other.Annotations[annotationNode] != node && other.Spec.State == fenced && overlap(other.Spec.CIDRs, v.CIDRs) {
			return other
		}
	}
	return nil
}

func (f Fencer) create(node string, v storagefence.Volume, state string) *engine.Write {
	object := &fence{ObjectMeta: metav1.ObjectMeta{Name: v.ID, Annotations: map[string]string{annotationNode: node}}}
	object.Spec.Class, object.Spec.State, object.Spec.CIDRs = v.Class, state, v.CIDRs
	write := &engine.Write{
		Action: belay.Action{Verb: "create", Object: fences.RefTo(object), Detail: state + ": " + strings.Join(v.CIDRs, ", ")},
		Target: fences.Reference(object), Confirm: engine.ByPreconditions,
		Do: func(ctx context.Context) error { _, err := fences.Create(ctx, f.Client, object); return err },
	}
	if state == fenced {
		write.Confirm = func(ctx context.Context) ([]belay.Blocker, error) {
			known, err := f.survey(ctx)
			if err != nil {
				return nil, err
			}
			if why := known.shared(node, v.CIDRs); why != "" {
				return []belay.Blocker{*storagefence.Waiting(storagefence.Untouched, write.Object, "Power the node off, and attest that.", "It cannot be made: %s.", why).Blocker}, nil
			}
			return nil, nil
		}
	}
	return write
}

func waiting(own *fence, what string) storagefence.Step {
	const remedy = "Check the csi-addons controller and the driver's leading sidecar, which may have run on that node. A call may take three minutes, and is retried."
	if own.Status.Result == "Failed" {
		return storagefence.Waiting(storagefence.Begun, fences.RefTo(own), remedy, "The driver has failed to %s: %.300q.", what, own.Status.Message)
	}
	return storagefence.Waiting(storagefence.Begun, fences.RefTo(own), remedy, "The driver has yet to %s.", what)
}
