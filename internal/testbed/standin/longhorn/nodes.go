package longhorn

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// health is why a Longhorn Node is not Ready, or "" if it is.
type health string

const (
	nodeGone       health = "KubernetesNodeGone"
	nodeNotReady   health = "KubernetesNodeNotReady"
	managerMissing health = "ManagerPodMissing"
	managerDown    health = "ManagerPodDown"
)

// readyFalseIgnoredFor is how long Longhorn disbelieves Ready=False. It believes
// Unknown at once.
const readyFalseIgnoredFor = 15 * time.Second

// clusterSignal cannot be the name of a volume.
const clusterSignal = "/"

func (h health) ready() bool { return h == "" }
func (h health) down() bool  { return h == nodeGone || h == nodeNotReady }

// forfeits reports whether the node loses what it owns. A manager that is merely
// down does not.
func (h health) forfeits() bool { return h.down() || h == managerMissing }

// health is what the Longhorn Node says, which may be out of date.
func (l *Longhorn) health(name string) health {
	n := l.nodes.get(name)
	if n == nil || len(n.Status.Conditions) == 0 {
		return nodeGone
	}
	return health(n.Status.Conditions[0].Reason)
}

// NodeReady returns a Longhorn Node's Ready condition and, if false, its reason.
func (l *Longhorn) NodeReady(node string) (ready bool, reason string) {
	h := l.health(node)
	return h.ready(), string(h)
}

// serving reports whether the node's manager answers its API and webhook.
func (l *Longhorn) serving(node string) bool {
	l.mu.Lock()
	_, stopped := l.stopped[node]
	l.mu.Unlock()
	return !stopped && l.w.Connected(node) && l.pod(node, isManager) != nil
}

// managing reports whether the node's manager runs its controllers.
func (l *Longhorn) managing(node string) bool {
	l.mu.Lock()
	hung := l.hung[node]
	l.mu.Unlock()
	return !hung && l.serving(node)
}

// responsible returns the manager that may work on an object, or "" if that one
// is not running.
func (l *Longhorn) responsible(preferred, owner string) string {
	for _, node := range []string{preferred, owner} {
		if !l.health(node).forfeits() {
			if l.managing(node) {
				return node
			}
			return ""
		}
	}
	for _, node := range l.w.Nodes {
		if l.managing(node) && !l.health(node).forfeits() {
			return node
		}
	}
	return ""
}

func isManager(pod *corev1.Pod) bool { return pod.Labels["app"] == Manager }

func isInstanceManager(pod *corev1.Pod) bool {
	return pod.Labels["longhorn.io/component"] == "instance-manager"
}

// InstanceManagerPod returns the name of the node's instance-manager pod.
func InstanceManagerPod(node string) string { return "instance-manager-" + node }

func (l *Longhorn) onPod(event standin.Event) {
	pod := event.Object.(*corev1.Pod)
	if pod.Namespace != l.w.LonghornNamespace || pod.Spec.NodeName == "" {
		return
	}
	l.mu.Lock()
	l.pods[pod.UID] = pod
	if event.Gone {
		delete(l.pods, pod.UID)
	}
	l.mu.Unlock()
	l.perNode.Add(pod.Spec.NodeName)
	l.signal(clusterSignal)
	l.cluster.Add("")
}

func (l *Longhorn) pod(node string, match func(*corev1.Pod) bool) *corev1.Pod {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, pod := range l.pods {
		if pod.Spec.NodeName == node && match(pod) {
			return pod
		}
	}
	return nil
}

// instanceManager returns the UID of the node's instance-manager pod, or "" if
// it has failed. Longhorn takes a deletion for a failure.
func (l *Longhorn) instanceManager(node string) types.UID {
	if pod := l.pod(node, isInstanceManager); pod != nil && pod.DeletionTimestamp == nil {
		return pod.UID
	}
	return ""
}

func (l *Longhorn) canLaunchOn(node string) bool {
	return !l.health(node).down() && l.instanceManager(node) != ""
}

// noticeChanges wakes every controller if anything about a node has changed.
// It is called far more often than that.
func (l *Longhorn) noticeChanges() {
	var summary strings.Builder
	for _, node := range l.w.Nodes {
		machine := l.w.Machine(node)
		fmt.Fprintln(&summary, machine.Powered(), machine.BootID(), l.w.Connected(node), l.serving(node), l.managing(node), l.health(node), l.instanceManager(node))
	}
	if summary.String() != l.lastSeen {
		l.lastSeen = summary.String()
		l.syncWebhooks()
		l.wakeAll()
		l.signal(clusterSignal)
	}
}

func (l *Longhorn) syncWebhooks() {
	l.webhookMu.Lock()
	defer l.webhookMu.Unlock()
	l.webhooks.SetDown(!slices.ContainsFunc(l.w.Nodes, l.serving))
}

// syncNode keeps a Longhorn Node's condition and its instance manager. Any
// running manager reports on every node.
func (l *Longhorn) syncNode(ctx context.Context, name string) (time.Duration, error) {
	seen := l.nodes.get(name)
	if seen == nil || !slices.ContainsFunc(l.w.Nodes, l.managing) {
		return 0, nil
	}
	h, recheck := l.examine(name)
	status := nodeStatus{Conditions: withCondition(seen.Status.Conditions, "Ready", h.ready(), string(h), "")}
	if _, err := l.nodes.setStatus(ctx, seen, status); err != nil {
		return 0, err
	}
	if h.down() || !l.managing(name) || l.pod(name, isInstanceManager) != nil {
		return recheck, nil
	}
	_, err := l.w.As(Manager).Kube.CoreV1().Pods(l.w.LonghornNamespace).Create(ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: InstanceManagerPod(name), Labels: map[string]string{
			"longhorn.io/component": "instance-manager", "longhorn.io/instance-manager-type": "aio",
			"longhorn.io/managed-by": Manager, "longhorn.io/node": name, "longhorn.io/data-engine": "v1",
		}},
		Spec: corev1.PodSpec{
			NodeName: name, RestartPolicy: corev1.RestartPolicyNever,
			Containers: []corev1.Container{{Name: "instance-manager", Image: "longhorn-instance-manager"}},
		},
	}, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		err = nil
	}
	return recheck, err
}

func (l *Longhorn) examine(name string) (h health, recheck time.Duration) {
	object, err := l.kubeNodes.Get(name)
	if err != nil {
		return nodeGone, 0
	}
	for _, condition := range object.(*corev1.Node).Status.Conditions {
		if condition.Type != corev1.NodeReady || condition.Status == corev1.ConditionTrue {
			continue
		}
		if condition.Status == corev1.ConditionFalse {
			recheck = l.w.Remaining(fmt.Sprint("longhorn/ready/", name, condition.LastTransitionTime), readyFalseIgnoredFor)
		}
		if recheck == 0 {
			return nodeNotReady, 0
		}
	}
	switch pod := l.pod(name, isManager); {
	case pod == nil:
		return managerMissing, recheck
	case !podReady(pod):
		return managerDown, recheck
	}
	return "", recheck
}

func podReady(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

func (l *Longhorn) install(ctx context.Context) error {
	err := l.w.As("helm").Dynamic.Resource(Nodes).Namespace(l.w.LonghornNamespace).Delete(ctx, elsewhere, metav1.DeleteOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	for _, name := range l.w.Nodes {
		if _, err := l.nodes.create(ctx, metav1.ObjectMeta{Name: name}, nodeSpec{Name: name, AllowScheduling: true}); err != nil {
			return err
		}
		l.perNode.Add(name)
	}
	labels := map[string]string{"app": Manager}
	_, err = l.w.As("helm").Kube.AppsV1().DaemonSets(l.w.LonghornNamespace).Create(ctx, &appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{Name: Manager, Labels: labels},
		Spec: appsv1.DaemonSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: corev1.PodTemplateSpec{
				ObjectMeta: metav1.ObjectMeta{Labels: maps.Clone(labels)},
				Spec: corev1.PodSpec{
					NodeSelector: map[string]string{standin.CellLabel: l.w.Name},
					Containers:   []corev1.Container{{Name: Manager, Image: Manager}},
				},
			},
		},
	}, metav1.CreateOptions{})
	return err
}

// awaitReady waits until Longhorn can use the nodes.
func (l *Longhorn) awaitReady(ctx context.Context, nodes ...string) error {
	for _, node := range nodes {
		if err := l.until(ctx, clusterSignal, func() bool { return l.health(node).ready() && l.canLaunchOn(node) }); err != nil {
			return fmt.Errorf("waiting for Longhorn on %s (%s): %w", node, l.health(node), err)
		}
	}
	return nil
}

// elsewhere is the Longhorn node of InstallElsewhere.
const elsewhere = "elsewhere"

// InstallElsewhere shows Longhorn as installed on none of the world's nodes, until Start.
// The cluster has other worlds' Longhorn volumes, beside which an empty namespace
// could only be the wrong one.
func InstallElsewhere(w *standin.World) error {
	node := &unstructured.Unstructured{}
	node.SetGroupVersionKind(Nodes.GroupVersion().WithKind("Node"))
	node.SetName(elsewhere)
	_, err := w.As("helm").Dynamic.Resource(Nodes).Namespace(w.LonghornNamespace).Create(w.Context(), node, metav1.CreateOptions{})
	return err
}
