package loop

import (
	"context"
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
)

// Source is a set of objects to watch.
type Source struct {
	Resource schema.GroupVersionResource
	// Namespace is empty for all namespaces.
	Namespace     string
	LabelSelector string
}

const (
	// watchSeconds bounds how long a silently dead watch goes unnoticed.
	watchSeconds = 300
	listPage     = 500
	minRelist    = 250 * time.Millisecond
	maxRelist    = 30 * time.Second
)

// Watch calls seen for each object of the source, and then at each change or
// deletion, until ctx ends. It keeps no copy, so a deletion during an outage
// goes unreported: a step that waits must ask to be called again. A resource
// that the cluster does not serve is awaited quietly.
func (l *Loop[K]) Watch(ctx context.Context, source Source, seen func(*unstructured.Unstructured)) {
	client := l.client.Client.Resource(source.Resource).Namespace(source.Namespace)
	l.spawn(func() {
		for pause := minRelist; ; pause = min(2*pause, maxRelist) {
			started := l.client.Clock.Now()
			err := listAndWatch(ctx, client, source.LabelSelector, seen)
			if ctx.Err() != nil {
				return
			}
			if !apierrors.IsNotFound(err) && !apierrors.IsResourceExpired(err) && !errors.Is(err, errWatchClosed) {
				l.client.Logger(ctx).Error(err, "Watch failed", "resource", source.Resource.GroupResource().String())
			}
			if l.client.Clock.Since(started) > maxRelist {
				pause = minRelist
			}
			select {
			case <-ctx.Done():
				return
			case <-l.client.Clock.After(pause):
			}
		}
	})
}

var errWatchClosed = errors.New("the watch closed without an event")

// listAndWatch returns only when it must list again.
func listAndWatch(ctx context.Context, client dynamic.ResourceInterface, selector string, seen func(*unstructured.Unstructured)) error {
	var version string
	for page := (metav1.ListOptions{LabelSelector: selector, Limit: listPage}); ; {
		list, err := client.List(ctx, page)
		if err != nil {
			return err
		}
		for i := range list.Items {
			seen(&list.Items[i])
		}
		version, page.Continue = list.GetResourceVersion(), list.GetContinue()
		if page.Continue == "" {
			break
		}
	}
	for {
		last, err := watchFrom(ctx, client, selector, version, seen)
		if err != nil {
			return err
		}
		if last == "" {
			return errWatchClosed
		}
		version = last
	}
}

// watchFrom follows one watch to its end, and returns the last version seen.
func watchFrom(ctx context.Context, client dynamic.ResourceInterface, selector, version string, seen func(*unstructured.Unstructured)) (string, error) {
	seconds := int64(watchSeconds)
	ctx, cancel := context.WithTimeout(ctx, (watchSeconds+10)*time.Second)
	defer cancel()
	events, err := client.Watch(ctx, metav1.ListOptions{
		LabelSelector: selector, ResourceVersion: version, AllowWatchBookmarks: true, TimeoutSeconds: &seconds,
	})
	if err != nil {
		return "", err
	}
	defer events.Stop()
	// The watches of client-go's fakes ignore their context.
	defer context.AfterFunc(ctx, events.Stop)()
	var last string
	for event := range events.ResultChan() {
		obj, ok := event.Object.(*unstructured.Unstructured)
		if !ok || event.Type == watch.Error {
			return "", apierrors.FromObject(event.Object)
		}
		last = obj.GetResourceVersion()
		if event.Type != watch.Bookmark {
			seen(obj)
		}
	}
	return last, nil
}
