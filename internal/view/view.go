// Package view keeps one trimmed, indexed copy of each resource that the workflows of a
// process read, so that a step which only waits makes no request.
package view

import (
	"context"
	"reflect"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/belay-k8s/belay/internal/kube"
)

// View holds the mirrors of one client. Each starts when it is first needed.
type View struct {
	client *kube.Client
	// ctx ends when the last user has left.
	ctx     context.Context
	stop    context.CancelFunc
	running wait.Group
	users   int

	mu      sync.Mutex
	mirrors map[scope]*mirror
}

// scope is a resource in one namespace, or in all.
type scope struct {
	resource  schema.GroupVersionResource
	namespace string
	readAs    reflect.Type
	lean      bool
}

// open holds the views in use, by dynamic client: the same client means the same
// cluster and the same rights.
var open = struct {
	sync.Mutex
	views map[any]*View
}{views: map[any]*View{}}

// Open returns the client's view. The last call to leave stops it, and waits for that.
func Open(ctx context.Context, client *kube.Client) (v *View, leave func()) {
	var key any = client
	if reflect.ValueOf(client.Client).Comparable() {
		key = client.Client
	}
	open.Lock()
	defer open.Unlock()
	if v = open.views[key]; v == nil {
		v = &View{client: client, mirrors: map[scope]*mirror{}}
		v.ctx, v.stop = context.WithCancel(context.WithoutCancel(ctx))
		open.views[key] = v
	}
	v.users++
	return v, func() {
		open.Lock()
		v.users--
		last := v.users == 0
		if last {
			delete(open.views, key)
		}
		open.Unlock()
		if last {
			v.stop()
			v.running.Wait()
		}
	}
}

// Watch calls seen for each object of a namespace, or of all, and then at each change or
// deletion. It must not block, or read the view. A resource that the cluster does not
// serve is awaited quietly.
func (v *View) Watch(kind kube.Kind, namespace string, seen func(metav1.Object)) (stop func()) {
	return v.mirror(kind, namespace, true).watch(seen)
}

// mirror returns nil if there is none and none is to be started.
func (v *View) mirror(kind kube.Kind, namespace string, start bool) *mirror {
	v.mu.Lock()
	defer v.mu.Unlock()
	at := scope{kind.GVR, namespace, kind.Type, kind.Lean}
	if v.mirrors[at] == nil && start {
		m := newMirror(kind)
		v.mirrors[at] = m
		v.running.Start(func() { m.follow(v.ctx, v.client, namespace) })
	}
	return v.mirrors[at]
}
