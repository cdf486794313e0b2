package loop_test

import (
	"context"
	"errors"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic/fake"
	k8stesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/loop"
)

func TestAKeyThatFailsHoldsUpNoOther(t *testing.T) {
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	defer stop()
	l, steps := loop.New[string](&kube.Client{Host: kube.WithDefaults(belay.Host{})}), map[string]int{}
	for _, key := range []string{"fails", "waits", "done"} {
		l.Enqueue(key)
	}
	l.Run(ctx, 1, func(_ context.Context, key string) (belay.Progress, error) {
		if steps[key]++; steps["fails"] >= 2 && steps["waits"] >= 2 {
			stop()
		}
		if key == "fails" {
			return belay.Progress{}, errors.New("it fails")
		}
		return belay.Progress{Done: key == "done", RequeueAfter: time.Millisecond}, nil
	})
	if steps["fails"] < 2 || steps["waits"] < 2 || steps["done"] != 1 {
		t.Errorf("got the steps %v", steps)
	}
}

func TestAnExpiredWatchListsAgain(t *testing.T) {
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	defer stop()
	pod := &unstructured.Unstructured{Object: map[string]any{"apiVersion": "v1", "kind": "Pod", "metadata": map[string]any{"name": "p"}}}
	client := fake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(), map[schema.GroupVersionResource]string{kube.Pods.GVR: "PodList"}, pod)
	client.PrependWatchReactor("*", func(k8stesting.Action) (bool, watch.Interface, error) {
		events := watch.NewFakeWithChanSize(1, false)
		events.Error(&apierrors.NewResourceExpired("too old").ErrStatus)
		return true, events, nil
	})

	l, sightings := loop.New[string](&kube.Client{Host: kube.WithDefaults(belay.Host{Client: client})}), 0
	l.Watch(ctx, loop.Source{Resource: kube.Pods.GVR}, func(*unstructured.Unstructured) {
		if sightings++; sightings == 2 {
			stop()
		}
	})
	l.Run(ctx, 0, nil)
	if sightings < 2 {
		t.Errorf("the pod was seen %d times", sightings)
	}
}
