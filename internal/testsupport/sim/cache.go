package sim

import (
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// withLag lets the caches of one schedule in eight fall behind, each resource by itself.
func (s Schedule) withLag(draw func(int) int, event func(Kind) Event) Schedule {
	if s.Setup.Lagging = draw(8) == 0; s.Setup.Lagging {
		for range 1 + len(s.Events)/8 {
			s.Events = slices.Insert(s.Events, draw(len(s.Events)), event(Lag))
		}
	}
	return s
}

// lag picks about half of the resources. Those that had stopped already stay where they were.
func (w *world) lag(e Event) {
	picked := int(e.A) | int(e.B)<<8
	for i, resource := range cached {
		if _, stopped := w.mirror[resource]; picked>>i&1 == 0 {
			delete(w.mirror, resource)
		} else if !stopped {
			w.mirror[resource] = w.views(resource)
			w.did("the cache of %s stops", resource)
		}
	}
}

func (w *world) views(resource string) (views []any) {
	for _, o := range w.stored(resource) {
		views = append(views, o.view)
	}
	return views
}

// cache, unless it has stopped, is a live read that spares converting the objects.
type cache struct {
	p        *process
	resource string
}

func (c cache) GetByKey(key string) (any, bool, error) {
	for _, view := range c.List() {
		if object, _ := view.(metav1.Object); object.GetName() == key[strings.IndexByte(key, '/')+1:] {
			return view, true, c.p.alive()
		}
	}
	return nil, false, c.p.alive()
}

// List cannot fail, but after a failure no request of that pass succeeds.
func (c cache) List() []any {
	w := c.p.w
	_ = c.p.request()
	views, stopped := w.mirror[c.resource]
	if !stopped {
		return w.views(c.resource)
	}
	if !slices.Equal(views, w.views(c.resource)) {
		w.saw("read a stale cache")
	}
	return views
}
