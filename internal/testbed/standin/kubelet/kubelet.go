// Package kubelet plays the kubelets of a world's nodes. One whose machine is off
// or cut off writes nothing, and catches up when it is back.
package kubelet

import (
	"cmp"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// Options configure Start.
type Options struct {
	// Heartbeat is how often a node's Lease is renewed. It is not scaled, since
	// the real controller manager reads it. The default is kubelet's 10 seconds.
	Heartbeat time.Duration
}

// Kubelets are those of one world.
type Kubelets struct {
	world     *standin.World
	kube      kubernetes.Interface
	heartbeat time.Duration

	podRunner, nodeRunner *standin.Runner
	nodeCache             cache.GenericLister

	mu    sync.Mutex
	pods  map[string]*podState // By UID.
	nodes map[string]*nodeState
}

// Start registers the world's nodes as Ready, and runs their pods.
func Start(w *standin.World, opts Options) (*Kubelets, error) {
	k := &Kubelets{
		world:     w,
		kube:      w.As("kubelet").Kube,
		heartbeat: cmp.Or(opts.Heartbeat, 10*time.Second),
		pods:      map[string]*podState{},
		nodes:     map[string]*nodeState{},
	}
	informer, err := w.Informer(standin.Nodes)
	if err != nil {
		return nil, err
	}
	k.nodeCache = informer.Lister()
	for _, node := range w.Nodes {
		k.nodes[node] = &nodeState{bootID: w.Machine(node).BootID(), renewed: time.Now()}
		if err := k.register(w.Context(), node); err != nil {
			return nil, err
		}
	}
	k.podRunner = w.NewRunner("kubelet: pod", k.syncPod)
	k.nodeRunner = w.NewRunner("kubelet: node", k.syncNode)
	w.Truth.OnChange(k.wake)
	wake := func(standin.Event) { k.wake() }
	_, nodesErr := w.Watch(standin.Nodes, wake)
	_, attachmentsErr := w.Watch(standin.VolumeAttachments, wake)
	_, podsErr := w.Watch(standin.Pods, k.observePod)
	return k, errors.Join(nodesErr, attachmentsErr, podsErr)
}

func (k *Kubelets) wake() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for uid := range k.pods {
		k.podRunner.Add(uid)
	}
	for node := range k.nodes {
		k.nodeRunner.Add(node)
	}
}

func (k *Kubelets) observePod(event standin.Event) {
	pod := event.Object.(*corev1.Pod)
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.nodes[pod.Spec.NodeName] == nil {
		return
	}
	// After a relist, a pod may have been replaced by one of the same name.
	if event.Old != nil && event.Old.GetUID() != pod.UID {
		if old := k.pods[string(event.Old.GetUID())]; old != nil {
			old.gone = true
			k.podRunner.Add(string(event.Old.GetUID()))
		}
	}
	uid := string(pod.UID)
	if k.pods[uid] == nil {
		k.pods[uid] = &podState{}
	}
	k.pods[uid].pod, k.pods[uid].gone = pod, event.Gone
	k.podRunner.Add(uid)
}

// write makes a request from a node. One that is lost with the node is no error:
// the node's return wakes its kubelet.
func (k *Kubelets) write(node string, request func() error) error {
	if err := k.world.Act(node, request); !errors.Is(err, standin.ErrDisconnected) {
		return err
	}
	return nil
}
