package tokencontract

import (
	"context"
	"errors"
	"strconv"
	"sync"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/leases"
)

const counterName = "counter"

func (s *scene) store() *leases.Store {
	return must(leases.NewStore(s.Host, s.Namespace, leases.StoreOptions{Leases: s.Client}))
}

// count creates the Lease if need be, and adds one to its annotation.
func count(_ context.Context, l *coordinationv1.Lease) (*coordinationv1.Lease, error) {
	if l == nil {
		l = &coordinationv1.Lease{}
	}
	n, _ := strconv.Atoi(l.Annotations["n"])
	metav1.SetMetaDataAnnotation(&l.ObjectMeta, "n", strconv.Itoa(n+1))
	return l, nil
}

var storeCases = map[string]func(*scene){
	"racing edits lose none": func(s *scene) {
		var editors sync.WaitGroup
		for range 4 {
			editors.Add(1)
			go func() {
				defer editors.Done()
				store := s.store()
				var last *coordinationv1.Lease
				for range 3 {
					var err error
					last, err = store.Edit(s.ctx, counterName, last, count)
					s.want(err == nil, "Edit: %v", err)
				}
			}()
		}
		editors.Wait()
		n := s.lease(counterName).Annotations["n"]
		s.want(n == "12", "twelve edits counted to %s", n)
	},

	"a stale guess neither decides an edit nor brings a Lease back": func(s *scene) {
		store := s.store()
		stale := must(store.Edit(s.ctx, counterName, nil, count))
		current := must(store.Edit(s.ctx, counterName, nil, count))
		found, err := store.Edit(s.ctx, counterName, stale, func(_ context.Context, l *coordinationv1.Lease) (*coordinationv1.Lease, error) {
			if l.Annotations["n"] == "1" {
				return nil, errors.New("judged on the guess")
			}
			return nil, nil
		})
		s.want(err == nil && found.Annotations["n"] == "2", "got %v and %v", found, err)

		s.must(store.Delete(s.ctx, current))
		found, err = store.Edit(s.ctx, counterName, current, func(_ context.Context, l *coordinationv1.Lease) (*coordinationv1.Lease, error) { return l, nil })
		s.want(err == nil && found == nil && s.lease(counterName) == nil, "got %v and %v", found, err)
	},

	"a Lease is deleted only as it was read": func(s *scene) {
		store := s.store()
		stale := must(store.Edit(s.ctx, counterName, nil, count))
		current := must(store.Edit(s.ctx, counterName, nil, count))
		s.want(apierrors.IsConflict(store.Delete(s.ctx, stale)), "a Lease that had changed was deleted")
		s.wantError(store.Delete(s.ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: counterName}}), counterName, "not read from the cluster")
		s.must(store.Delete(s.ctx, current))
		s.must(store.Delete(s.ctx, current))
		must(store.Edit(s.ctx, counterName, nil, count))
		s.want(apierrors.IsConflict(store.Delete(s.ctx, current)), "the Lease's successor was deleted")
	},
}
