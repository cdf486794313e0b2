package evacuation

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/lru"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/loop"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/upstream/medik8s"
)

// workers is how many nodes Run steps at once.
const workers = 4

// Run steps every node that is being evacuated, until ctx ends. The token manager
// must be running too. It fails only at the start, if the tokens cannot be read.
func (c *Controller) Run(ctx context.Context) error {
	if err := c.tokens.WaitForSync(ctx); err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	w := waker{nodes: loop.New[string](c.client), seen: lru.New(remembered), sources: lru.New(remembered)}
	defer c.tokens.Subscribe(w.sawToken)()
	w.nodes.Watch(ctx, loop.Source{Resource: kube.Nodes.GVR}, w.sawNode)
	w.nodes.Watch(ctx, loop.Source{Resource: medik8s.Maintenances.GVR}, w.sawMaintenance)
	w.nodes.Watch(ctx, loop.Source{Resource: kubevirt.VMIs.GVR, Namespace: c.opts.Namespace}, w.sawVMI)
	w.nodes.Watch(ctx, loop.Source{Resource: kubevirt.Migrations.GVR, Namespace: c.opts.Namespace}, w.sawMigration)
	w.nodes.Run(ctx, workers, c.Step)
	return nil
}

// waker asks for a step only when something that decides one has changed. A step
// lists every migration, and a migration changes its objects dozens of times.
type waker struct {
	nodes *loop.Loop[string]
	// seen holds a summary of each object, and sources each evacuation's node.
	seen, sources *lru.Cache
}

func (w waker) wake(node, id string, summary ...any) {
	now := fmt.Sprint(node, summary)
	if was, _ := w.seen.Get(id); was != now {
		w.seen.Add(id, now)
		if len(validation.IsDNS1123Subdomain(node)) == 0 {
			w.nodes.Enqueue(node)
		}
	}
}

func (w waker) sawToken(token cancellation.Token) {
	source, _ := w.sources.Get(token.Subject.UID)
	node, _ := source.(string)
	if token.Subject.Kind == Kind {
		node = token.Subject.Name
	}
	w.wake(node, token.Lease.Name, token.State, token.Outcome, token.Facts[factRequested])
}

// sawNode cannot tell which taint is the drain taint. While the node has any,
// each heartbeat asks for a step, which also finds a VM that has just arrived.
func (w waker) sawNode(obj *unstructured.Unstructured) {
	node, err := kube.Nodes.Decode(obj)
	if err != nil {
		return
	}
	_, requested := node.Annotations[annotationDrainRequested]
	if requested || slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Effect == corev1.TaintEffectNoSchedule }) {
		w.wake(node.Name, string(node.UID), requested, node.Spec.Taints, node.Annotations[kubevirt.AnnotationHeartbeat])
	} else {
		w.seen.Remove(string(node.UID))
	}
}

func (w waker) sawMaintenance(obj *unstructured.Unstructured) {
	w.wake(text(obj, "spec", "nodeName"), string(obj.GetUID()), obj.GetResourceVersion())
}

func (w waker) sawVMI(obj *unstructured.Unstructured) {
	w.wake(text(obj, "status", "evacuationNodeName"), string(obj.GetUID()))
}

func (w waker) sawMigration(obj *unstructured.Unstructured) {
	node := evacuates(obj.GetAnnotations())
	if node == "" {
		return
	}
	w.sources.Add(obj.GetUID(), node)
	// A repeat shows at the latest when it gets a pod, before any transfer.
	phase := kubevirt.Phase(text(obj, "status", "phase"))
	w.wake(node, string(obj.GetUID()), phase == "" || phase == kubevirt.PhasePending, phase == kubevirt.PhaseFailed)
}

func text(obj *unstructured.Unstructured, path ...string) string {
	value, _, _ := unstructured.NestedString(obj.Object, path...)
	return value
}
