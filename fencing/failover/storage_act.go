package failover

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/storagefence"
)

// confirmFence is the live read before a write that rests on the stored fence: it is as it
// was read, and the node has not rebooted since. It returns the Node, or nil.
func (a *executor) confirmFence(ctx context.Context) (node *corev1.Node, err error) {
	var stored *corev1.ConfigMap
	if err := kube.Together(
		func() (err error) { node, err = kube.Nodes.Get(ctx, a.client, "", a.name); return err },
		func() (err error) {
			_, stored, err = storagefence.Read(ctx, a.client, a.policy.store.Namespace, a.name)
			return err
		},
	); err != nil {
		return nil, err
	}
	if fence := a.storage.fence; stored == nil || stored.ResourceVersion != a.storage.stored.ResourceVersion || fence.Ended(node) != fence.Ended(a.node) {
		return nil, kube.ErrChanged
	}
	return node, nil
}

// forceFenced makes a write that a fence at the storage licenses.
func (a *executor) forceFenced(ctx context.Context, w write) (made bool, err error) {
	planned, node := engine.Write{Action: w.action(), Confirm: engine.ByPreconditions}, a.node
	switch w.verb {
	case fenceVolume:
		planned = *w.backend
	case stopFencedPod:
		planned.Target = kube.Pods.Reference(w.pod)
		planned.Do = func(ctx context.Context) error { return kube.Pods.Delete(ctx, a.client, w.pod) }
	case releaseFencedPod:
		planned.Target = kube.Pods.Reference(w.pod)
		planned.Confirm = func(ctx context.Context) ([]belay.Blocker, error) {
			steps, err := a.nextSteps(ctx, a.name, w.volumes, false)
			if err == nil && slices.ContainsFunc(steps, func(step storagefence.Step) bool { return step.Stage != storagefence.Holds }) {
				err = kube.ErrChanged
			}
			return nil, err
		}
		planned.Do = func(ctx context.Context) error { return kube.Pods.ForceDeleteByUID(ctx, a.client, w.pod) }
	case markUnmounted:
		// For these volumes alone, it does what the out-of-service taint does for all.
		planned.Target = kube.Nodes.Reference(a.node)
		planned.Do = func(ctx context.Context) error {
			left := slices.DeleteFunc(slices.Clone(node.Status.VolumesInUse), func(name corev1.UniqueVolumeName) bool { return slices.Contains(w.unmounted, name) })
			_, err := kube.Nodes.Patch(ctx, a.client, node, kube.Fields{"status": kube.Fields{"volumesInUse": left}}, "status")
			return err
		}
	}
	own := planned.Confirm
	planned.Confirm = func(ctx context.Context) (blockers []belay.Blocker, err error) {
		err = kube.Together(
			func() (err error) { blockers, err = own(ctx); return err },
			func() (err error) { node, err = a.confirmFence(ctx); return err },
			func() error {
				switch {
				case w.first:
					return a.recheck(ctx, beginFence)
				case w.verb == releaseFencedPod && a.phase(a.policy) != phaseFence && a.evidence == nil:
					return a.recheckDisks(ctx, w)
				case a.node != nil && (w.verb == releaseFencedPod || w.verb == markUnmounted):
					// A node that lives can hotplug a disk, and speaks for its own mounts.
					_, err := a.sameOutage(ctx)
					return err
				}
				return nil
			},
		)
		if err == nil && node == nil && w.verb == markUnmounted {
			err = kube.ErrChanged
		}
		return blockers, err
	}
	result, err := a.writer.Write(ctx, planned)
	if len(result.Blockers) > 0 {
		return false, blocked{result.Blockers[0]}
	}
	return result.Done, err
}

// recheckDisks is for a pod whose node is back, and may have given it another disk.
func (a *executor) recheckDisks(ctx context.Context, w write) error {
	users, err := a.readDiskUsers(ctx, a.name)
	if slices.ContainsFunc(users, func(u user) bool { return u.pod.UID == w.pod.UID && u.uncovered(w.volumes) != "" }) {
		return kube.ErrChanged
	}
	return err
}

// copyAddresses warns of a node that could not be fenced, while there is time to repair that.
func (a *executor) copyAddresses(ctx context.Context) {
	unknown, err := a.networkFence().Copy(ctx, a.node)
	a.memory.copied(a.policy, a.name)
	if err != nil && !lostRace(err) {
		a.warn(ctx, a.snapshot, "Warning: the node needs attention", storageUnreadable(a.ref(), err))
	} else if len(unknown) > 0 {
		a.warn(ctx, a.snapshot, "Warning: the node needs attention", belay.Blocker{
			Reason: ReasonVolumeNotFenced, Object: a.ref(),
			Message: fmt.Sprintf("No CSIAddonsNode gives its addresses for the NetworkFenceClass %s, so those volumes could not be fenced.", strings.Join(unknown, ", ")),
			Remedy:  "Check that the class exists, and that the driver's csi-addons sidecar runs on the node.",
		})
	}
}
