package evacuation

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/lru"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/upstream/medik8s"
)

// workers is how many nodes Run steps at once.
const workers = 4

// Run steps every node that is being evacuated, until ctx ends. The token manager
// must be running too. It fails only at the start, if the tokens cannot be read.
func (c *Controller) Run(ctx context.Context) error {
	return owner.Run(ctx, c.tokens, func() {
		l := engine.NewLoop[string](ctx, c.client, c.opts.Namespace)
		w := eventFilter{enqueue: l.Enqueue, seen: lru.New(remembered)}
		defer c.Subscribe(l.Enqueue)()
		engine.Watch(l, kube.Nodes, "", w.sawNode)
		engine.Watch(l, medik8s.Maintenances, "", func(m *medik8s.Maintenance) { w.wake(m.Spec.NodeName, m.UID, m.ResourceVersion) })
		engine.Watch(l, kubevirt.VMIs, c.opts.Namespace, func(vmi *kubevirt.VMI) { w.wake(vmi.Status.EvacuationNodeName, vmi.UID) })
		engine.Watch(l, kubevirt.Migrations, c.opts.Namespace, w.sawMigration)
		l.Run(ctx, workers, c.Step)
	})
}

// Subscribe is for a host with a queue of its own. It calls enqueue with the node of
// each drain whose token is unsettled, and again when the token of a drain, or of one of
// its migrations, is opened, decided or settled. The callback must not block.
func (c *Controller) Subscribe(enqueue func(node string)) (unsubscribe func()) {
	w, nodes := eventFilter{enqueue: enqueue, seen: lru.New(remembered)}, lru.New(remembered)
	return c.tokens.Subscribe(func(token cancellation.Token) {
		parent, _ := nodes.Get(token.Parent)
		node, _ := parent.(string)
		if token.Subject.Kind == drainKind {
			node = token.Subject.Name
			nodes.Add(token.Subject.UID, node)
		}
		w.wake(node, token.Subject.UID, token.State, token.Outcome, token.Facts[factRequested])
	})
}

// eventFilter asks for a step only when something that decides one has changed. A step
// that finds nothing to do reads live, and a migration changes its objects dozens of times.
type eventFilter struct {
	enqueue func(node string)
	// seen holds a summary of each object.
	seen *lru.Cache
}

func (w eventFilter) wake(node string, id types.UID, summary ...any) {
	now := fmt.Sprint(node, summary)
	if was, _ := w.seen.Get(id); was != now {
		w.seen.Add(id, now)
		if len(validation.IsDNS1123Subdomain(node)) == 0 {
			w.enqueue(node)
		}
	}
}

// sawNode cannot tell which taint is the drain taint. While the node has any,
// each heartbeat asks for a step, which also finds a VM that has just arrived.
func (w eventFilter) sawNode(node *corev1.Node) {
	requested := harvester.DrainRequested(node)
	if requested || slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Effect == corev1.TaintEffectNoSchedule }) {
		w.wake(node.Name, node.UID, requested, node.Spec.Taints, node.Annotations[kubevirt.AnnotationHeartbeat])
	} else {
		w.seen.Remove(node.UID)
	}
}

// sawMigration finds a repeat at the latest when it gets a pod, before any transfer.
func (w eventFilter) sawMigration(m *kubevirt.Migration) {
	phase := m.Status.Phase
	w.wake(evacuates(m.Annotations), m.UID, phase == "" || phase == kubevirt.PhasePending, phase == kubevirt.PhaseFailed)
}
