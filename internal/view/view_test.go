package view_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic/fake"
	k8stesting "k8s.io/client-go/testing"
	"k8s.io/client-go/tools/cache"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/view"
)

type rig struct {
	*testing.T
	server *fake.FakeDynamicClient
	client *kube.Client
	view   *view.View
	// ctx reads the view, and woken counts the wake-ups of its reader.
	ctx    context.Context
	reader *view.Reader
	woken  atomic.Int64
}

func pod(name, node, app string) *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "v1", "kind": "Pod",
		"metadata": map[string]any{"namespace": "ns", "name": name, "labels": map[string]any{"app": app}},
		"spec":     map[string]any{"nodeName": node},
	}}
}

func newRig(t *testing.T, objects ...runtime.Object) *rig {
	lists := map[schema.GroupVersionResource]string{kube.Pods.GVR: "PodList", kube.Secrets.GVR: "SecretList"}
	r := &rig{T: t, server: fake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(), lists, objects...)}
	r.client = &kube.Client{Host: kube.WithDefaults(belay.Host{Client: r.server})}
	var leave func()
	r.view, leave = view.Open(context.Background(), r.client)
	t.Cleanup(leave)
	r.reader = r.view.Reader(r.client, "", func(int) { r.woken.Add(1) })
	r.ctx = kube.WithSource(context.Background(), r.reader)
	return r
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) pods(filter kube.Filter) string {
	r.Helper()
	pods, err := kube.Pods.List(r.ctx, r.client, "ns", filter)
	r.must(err)
	var names []string
	for _, pod := range pods {
		names = append(names, pod.Name)
	}
	return strings.Join(names, " ")
}

func (r *rig) until(what string, holds func() bool) {
	r.Helper()
	if wait.PollUntilContextTimeout(context.Background(), time.Millisecond, time.Minute, true, func(context.Context) (bool, error) { return holds(), nil }) != nil {
		r.Fatalf("waited in vain for %s", what)
	}
}

func (r *rig) requests(verb string) (n int) {
	for _, action := range r.server.Actions() {
		if action.GetVerb() == verb {
			n++
		}
	}
	return n
}

func TestAChangeMovesAnObjectBetweenFiltersAndWakesItsReaders(t *testing.T) {
	r := newRig(t, pod("a", "n1", "db"), pod("b", "n2", "web"))
	r.pods(kube.All)
	if got := r.pods(kube.OnNode("n1")) + "," + r.pods(kube.Label("app", "db")); got != "a,a" {
		t.Fatalf("got %s", got)
	}
	r.must(r.server.Tracker().Update(kube.Pods.GVR, pod("b", "n3", "cache"), "ns"))
	r.until("the change", func() bool {
		pods, _ := kube.Pods.List(r.ctx, r.client, "ns", kube.All)
		return pods[1].Spec.NodeName == "n3"
	})
	if n := r.woken.Load(); n > 0 {
		t.Errorf("a pod that no filter passes woke the reader %d times", n)
	}

	r.must(r.server.Tracker().Update(kube.Pods.GVR, pod("b", "n1", "cache"), "ns"))
	r.until("the arrival to wake the reader", func() bool { return r.woken.Load() == 1 })
	r.must(r.server.Tracker().Delete(kube.Pods.GVR, "ns", "a"))
	r.until("the deletion to wake it", func() bool { return r.woken.Load() > 1 })
	if got := r.pods(kube.OnNode("n1")) + "," + r.pods(kube.Label("app", "db")) + "," + r.pods(kube.HasLabel("app")); got != "b,,b" {
		t.Errorf("got %s", got)
	}
	if lists := r.requests("list"); lists != 1 {
		t.Errorf("it took %d lists", lists)
	}
}

func TestAPatientReaderWaitsForTheMirror(t *testing.T) {
	r := newRig(t, pod("a", "n1", "x"), pod("b", "n1", "y"))
	r.reader.Patient = true
	if got := r.pods(kube.Label("app", "x")); got != "a" || r.requests("list") != 1 || r.requests("watch") != 1 {
		t.Errorf("got %q, with the requests %v", got, r.server.Actions())
	}
}

func TestWorkflowsWithOneClientShareAMirror(t *testing.T) {
	r := newRig(t, pod("a", "n1", "db"))
	r.pods(kube.All)
	other, leave := view.Open(context.Background(), &kube.Client{Host: r.client.Host})
	var seen int
	other.Watch(kube.Pods.Untyped(), "", func(metav1.Object) { seen++ })()
	leave()
	r.must(r.server.Tracker().Add(pod("b", "n1", "db")))
	r.until("the mirror to outlast the other workflow", func() bool { return r.pods(kube.All) == "a b" })
	if lists := r.requests("list"); seen != 1 || lists != 1 {
		t.Errorf("it saw %d pods, after %d lists", seen, lists)
	}
}

func TestReadsAreLiveWhereTheWatchIsRefused(t *testing.T) {
	r := newRig(t, pod("a", "n1", "db"))
	r.server.PrependWatchReactor("*", func(k8stesting.Action) (bool, watch.Interface, error) {
		return true, nil, apierrors.NewForbidden(kube.Pods.GVR.GroupResource(), "", errors.New("no"))
	})
	r.pods(kube.All)
	r.must(r.server.Tracker().Add(pod("b", "n1", "db")))
	if got := r.pods(kube.All); got != "a b" {
		t.Errorf("got %s", got)
	}
}

func TestAnExpiredWatchMissesNoDeletion(t *testing.T) {
	r := newRig(t, pod("a", "n1", "db"), pod("b", "n1", "db"))
	first, opened := watch.NewFake(), atomic.Bool{}
	r.server.PrependWatchReactor("*", func(k8stesting.Action) (bool, watch.Interface, error) { return !opened.Swap(true), first, nil })
	var sightings atomic.Int64
	defer r.view.Watch(kube.Pods.Untyped(), "", func(obj metav1.Object) {
		if obj.GetName() == "a" {
			sightings.Add(1)
		}
	})()
	r.pods(kube.All)
	r.must(r.server.Tracker().Delete(kube.Pods.GVR, "ns", "a"))
	first.Error(&apierrors.NewResourceExpired("too old").ErrStatus)
	r.until("the deletion to be told", func() bool { return sightings.Load() == 2 })
	if got := r.pods(kube.Label("app", "db")); got != "b" {
		t.Errorf("got %s", got)
	}
}

func TestAnObjectThatCannotBeDecodedFailsOnlyItsOwnReaders(t *testing.T) {
	bad := pod("bad", "n2", "web")
	bad.Object["status"] = "text"
	r := newRig(t, pod("a", "n1", "db"), bad)
	_, err := kube.Pods.List(r.ctx, r.client, "ns", kube.All)
	if blocker, _ := kube.BlockerFor(err); blocker.Object.Name != "bad" || r.pods(kube.OnNode("n1")) != "a" {
		t.Errorf("got %v", err)
	}
}

func TestNoSecretIsKept(t *testing.T) {
	leaky := pod("a", "n1", "db")
	leaky.SetAnnotations(map[string]string{"kubevirt.io/a-whole-object": strings.Repeat("hunter2 ", 100)})
	leaky.Object["spec"] = map[string]any{"containers": []any{map[string]any{"args": []any{"hunter2"}}}}
	r := newRig(t, leaky)
	pods, err := kube.Pods.List(r.ctx, r.client, "ns", kube.All)
	if err != nil || len(pods) != 1 || strings.Contains(fmt.Sprint(pods), "hunter2") {
		t.Errorf("got %v, %v", pods, err)
	}
	if _, known, _ := r.reader.Find(r.ctx, kube.Secrets.Untyped(), "ns", kube.All); known {
		t.Error("Secrets are mirrored")
	}
}

func TestAHostsCacheSparesAMirror(t *testing.T) {
	r, store := newRig(t), cache.NewStore(cache.MetaNamespaceKeyFunc)
	r.must(errors.Join(store.Add(pod("a", "n1", "db")), store.Add(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "typed"}})))
	r.client.Caches = map[schema.GroupResource]belay.Cache{kube.Pods.GVR.GroupResource(): store}
	if got := r.pods(kube.All) + "," + r.pods(kube.OnNode("n1")); got != "a typed,a" || !r.reader.Borrowed() || len(r.server.Actions()) > 0 {
		t.Errorf("got %s after the requests %v", got, r.server.Actions())
	}
	if pod, err := kube.Pods.Get(kube.Live(r.ctx), r.client, "ns", "a"); pod != nil || err != nil {
		t.Errorf("a live read gave %v, %v", pod, err)
	}
}
