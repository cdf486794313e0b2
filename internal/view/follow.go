package view

import (
	"context"
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/retry"
)

const (
	// A watch lasts from minWatch to twice that, which bounds how long one that has
	// silently stalled goes unnoticed.
	minWatch = 2 * time.Minute
	// MaxLag is how far behind a mirror can be.
	MaxLag = 3 * minWatch

	minRelist = 250 * time.Millisecond
	maxRelist = 30 * time.Second
	// absentRelist is the pause after a refusal or for a missing CRD, which lasts until a
	// person acts. With watchers, whose work waits for it, the pause is the usual one.
	absentRelist = 5 * time.Minute
)

var errWatchClosed = errors.New("the watch closed at once")

// follow keeps the mirror up to date until ctx ends.
func (m *mirror) follow(ctx context.Context, client *kube.Client, namespace string) {
	log := client.Logger(ctx).WithValues("resource", m.kind.GVR.GroupResource().String())
	for pause := minRelist; ; pause = min(2*pause, maxRelist) {
		started := client.Clock.Now()
		err := m.listAndWatch(ctx, client.Client.Resource(m.kind.GVR).Namespace(namespace))
		if ctx.Err() != nil {
			return
		}
		watched, last := m.fail(err)
		switch {
		case apierrors.IsNotFound(err), apierrors.IsResourceExpired(err), errors.Is(err, errWatchClosed):
		case !apierrors.IsForbidden(err) || watched:
			log.Error(err, "Watch failed")
		case !apierrors.IsForbidden(last):
			log.Info("Reading live, which costs more requests: grant list and watch", "error", err.Error())
		}
		if client.Clock.Since(started) > maxRelist {
			pause = minRelist
		}
		sleep := pause
		if !watched && (apierrors.IsForbidden(err) || apierrors.IsNotFound(err)) {
			sleep = absentRelist
		}
		if !retry.Sleep(ctx, client.Clock, sleep) {
			return
		}
	}
}

// listAndWatch returns only when it must list again.
func (m *mirror) listAndWatch(ctx context.Context, client dynamic.ResourceInterface) error {
	listed := map[types.NamespacedName]metav1.Object{}
	version, err := kube.Pages(ctx, client, metav1.ListOptions{}, func(obj metav1.Object) { listed[kube.Key(obj)] = m.kind.Trim(obj) })
	for err == nil {
		version, err = m.watchFrom(ctx, client, version, listed)
		listed = nil
	}
	return err
}

// watchFrom follows one watch to its end, and returns the last version seen. The list
// that it starts from, if any, counts only once the watch is open.
func (m *mirror) watchFrom(ctx context.Context, client dynamic.ResourceInterface, from string, listed map[types.NamespacedName]metav1.Object) (string, error) {
	started, lasts := time.Now(), wait.Jitter(minWatch, 1)
	seconds := int64(lasts / time.Second)
	ctx, cancel := context.WithTimeout(ctx, lasts+10*time.Second)
	defer cancel()
	events, err := client.Watch(ctx, metav1.ListOptions{ResourceVersion: from, AllowWatchBookmarks: true, TimeoutSeconds: &seconds})
	if listed != nil {
		m.replace(listed, err == nil)
	}
	if err != nil {
		return "", err
	}
	defer events.Stop()
	// The watches of client-go's fakes ignore their context.
	defer context.AfterFunc(ctx, events.Stop)()
	version := from
	for event := range events.ResultChan() {
		obj, ok := event.Object.(metav1.Object)
		if !ok || event.Type == watch.Error {
			return "", apierrors.FromObject(event.Object)
		}
		if version = obj.GetResourceVersion(); event.Type != watch.Bookmark {
			obj = m.kind.Trim(obj)
			m.mu.Lock()
			m.put(obj, event.Type == watch.Deleted)
			m.mu.Unlock()
		}
	}
	if version == from && time.Since(started) < time.Second {
		return "", errWatchClosed
	}
	return version, ctx.Err()
}

func (m *mirror) replace(listed map[types.NamespacedName]metav1.Object, sound bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for key, old := range m.objects {
		if listed[key] == nil {
			m.put(old, true)
		}
	}
	for _, obj := range listed {
		m.put(obj, false)
	}
	m.setState(sound, nil)
}

// fail sends reads to the API server, and returns the failure before this one.
func (m *mirror) fail(err error) (watched bool, last error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	last = m.failure
	if m.setState(false, err); m.watchers.Len() == 0 {
		clear(m.objects)
		clear(m.indexes)
	}
	return m.watchers.Len() > 0, last
}

func (m *mirror) setState(sound bool, failure error) {
	if m.sound = sound; sound || failure != nil {
		m.failure = failure
	}
	select {
	case <-m.tried:
	default:
		close(m.tried)
	}
}
