package cancellationtest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/utils/clock"

	"github.com/belay-k8s/belay/cancellation"
)

var (
	leaseResource   = coordinationv1.Resource("leases")
	errDisconnected = errors.New("the fake cluster is disconnected")
)

// revision is one change. Before is nil for a creation, and after for a deletion.
type revision struct{ before, after *coordinationv1.Lease }

// server is a leases.Client in memory. A Lease is never modified once stored.
type server struct {
	clock clock.PassiveClock

	mu     sync.Mutex
	leases map[string]*coordinationv1.Lease
	// history[i] has the resourceVersion i+1.
	history []revision
	down    bool
	// changed is closed and replaced when either of those changes.
	changed chan struct{}
}

func newServer(clock clock.PassiveClock) *server {
	return &server{clock: clock, leases: map[string]*coordinationv1.Lease{}, changed: make(chan struct{})}
}

// serve runs one request.
func serve[T any](ctx context.Context, s *server, request func() (T, error)) (none T, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.down {
		return none, errDisconnected
	}
	if err := ctx.Err(); err != nil {
		return none, err
	}
	return request()
}

func (s *server) Get(ctx context.Context, name string, _ metav1.GetOptions) (*coordinationv1.Lease, error) {
	return serve(ctx, s, func() (*coordinationv1.Lease, error) {
		if s.leases[name] == nil {
			return nil, apierrors.NewNotFound(leaseResource, name)
		}
		return s.leases[name].DeepCopy(), nil
	})
}

func (s *server) List(ctx context.Context, opts metav1.ListOptions) (*coordinationv1.LeaseList, error) {
	return serve(ctx, s, func() (*coordinationv1.LeaseList, error) {
		matches, err := selector(opts)
		if err != nil {
			return nil, err
		}
		list := &coordinationv1.LeaseList{ListMeta: metav1.ListMeta{ResourceVersion: strconv.Itoa(len(s.history))}}
		for _, lease := range s.leases {
			if matches(lease) {
				list.Items = append(list.Items, *lease.DeepCopy())
			}
		}
		slices.SortFunc(list.Items, func(a, b coordinationv1.Lease) int { return strings.Compare(a.Name, b.Name) })
		return list, nil
	})
}

func (s *server) Create(ctx context.Context, lease *coordinationv1.Lease, opts metav1.CreateOptions) (*coordinationv1.Lease, error) {
	return serve(ctx, s, func() (*coordinationv1.Lease, error) { return s.create(lease.DeepCopy(), len(opts.DryRun) > 0) })
}

func (s *server) create(lease *coordinationv1.Lease, dryRun bool) (*coordinationv1.Lease, error) {
	if s.leases[lease.Name] != nil {
		return nil, apierrors.NewAlreadyExists(leaseResource, lease.Name)
	}
	lease.UID, lease.DeletionTimestamp = types.UID(fmt.Sprint("lease-", len(s.history)+1)), nil
	// A real stamp is cut to whole seconds, so its reader adds half of one. This
	// makes cluster time come out as exactly the fake clock's.
	lease.CreationTimestamp = metav1.NewTime(s.clock.Now().Add(-time.Second / 2))
	if !dryRun {
		s.store(lease.Name, lease)
	}
	return lease.DeepCopy(), nil
}

func (s *server) Update(ctx context.Context, lease *coordinationv1.Lease, opts metav1.UpdateOptions) (*coordinationv1.Lease, error) {
	return serve(ctx, s, func() (*coordinationv1.Lease, error) {
		lease, current := lease.DeepCopy(), s.leases[lease.Name]
		if current == nil && lease.UID == "" {
			return s.create(lease, len(opts.DryRun) > 0)
		}
		if current == nil || (lease.UID != "" && lease.UID != current.UID) || lease.ResourceVersion != current.ResourceVersion {
			return nil, conflict(lease.Name)
		}
		lease.UID, lease.CreationTimestamp, lease.DeletionTimestamp = current.UID, current.CreationTimestamp, current.DeletionTimestamp
		switch {
		case len(opts.DryRun) > 0:
		case lease.DeletionTimestamp != nil && len(lease.Finalizers) == 0:
			s.store(lease.Name, nil)
		default:
			s.store(lease.Name, lease)
		}
		return lease.DeepCopy(), nil
	})
}

func (s *server) Delete(ctx context.Context, name string, opts metav1.DeleteOptions) error {
	_, err := serve(ctx, s, func() (any, error) {
		lease, want := s.leases[name].DeepCopy(), opts.Preconditions
		switch {
		case lease == nil:
			return nil, apierrors.NewNotFound(leaseResource, name)
		case want != nil && want.UID != nil && *want.UID != lease.UID,
			want != nil && want.ResourceVersion != nil && *want.ResourceVersion != lease.ResourceVersion:
			return nil, conflict(name)
		case len(opts.DryRun) > 0:
		case len(lease.Finalizers) == 0:
			s.store(name, nil)
		case lease.DeletionTimestamp == nil:
			lease.DeletionTimestamp = &metav1.Time{Time: s.clock.Now().Truncate(time.Second)}
			s.store(name, lease)
		}
		return nil, nil
	})
	return err
}

func conflict(name string) error {
	return apierrors.NewConflict(leaseResource, name, errors.New("the object has been modified"))
}

// store records a change. A nil Lease is a deletion.
func (s *server) store(name string, lease *coordinationv1.Lease) {
	s.history = append(s.history, revision{before: s.leases[name], after: lease})
	if lease == nil {
		delete(s.leases, name)
	} else {
		lease.ResourceVersion, lease.ManagedFields = strconv.Itoa(len(s.history)), nil
		s.leases[name] = lease
	}
	s.wake()
}

func (s *server) wake() {
	close(s.changed)
	s.changed = make(chan struct{})
}

func (s *server) setDown(down bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.down = down
	s.wake()
}

// subjects returns the subject of every token that there has been.
func (s *server) subjects() []types.UID {
	s.mu.Lock()
	defer s.mu.Unlock()
	var uids []types.UID
	for _, change := range s.history {
		var subject cancellation.Subject
		if change.before == nil && json.Unmarshal([]byte(change.after.Annotations["cancellation.harvesterhci.io/subject"]), &subject) == nil {
			uids = append(uids, subject.UID)
		}
	}
	return uids
}

func selector(opts metav1.ListOptions) (func(*coordinationv1.Lease) bool, error) {
	byLabel, labelErr := labels.Parse(opts.LabelSelector)
	byField, fieldErr := fields.ParseSelector(opts.FieldSelector)
	if err := errors.Join(labelErr, fieldErr); err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	return func(lease *coordinationv1.Lease) bool {
		return lease != nil && byLabel.Matches(labels.Set(lease.Labels)) && byField.Matches(fields.Set{"metadata.name": lease.Name})
	}, nil
}

// Watch replays the history after the resourceVersion, or all of it.
func (s *server) Watch(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
	return serve(ctx, s, func() (watch.Interface, error) {
		matches, err := selector(opts)
		if err != nil {
			return nil, err
		}
		from, _ := strconv.Atoi(opts.ResourceVersion)
		events := make(chan watch.Event)
		watcher := watch.NewProxyWatcher(events)
		go func() {
			defer close(events)
			var timeout <-chan time.Time
			if opts.TimeoutSeconds != nil {
				timer := time.NewTimer(time.Duration(*opts.TimeoutSeconds) * time.Second)
				defer timer.Stop()
				timeout = timer.C
			}
			for {
				event, next, changed, up := s.nextEvent(from, matches)
				if !up {
					return
				}
				var out chan<- watch.Event
				if changed == nil {
					out = events
				}
				select {
				case out <- event:
				case <-changed:
				case <-timeout:
					return
				case <-ctx.Done():
					return
				case <-watcher.StopChan():
					return
				}
				from = next
			}
		}()
		return watcher, nil
	})
}

// nextEvent returns the first event after a version and the version to go on from,
// or else a channel to wait on.
func (s *server) nextEvent(from int, matches func(*coordinationv1.Lease) bool) (event watch.Event, next int, changed <-chan struct{}, up bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for next = from; next < len(s.history); {
		change := s.history[next]
		next++
		switch was, is := matches(change.before), matches(change.after); {
		case was && is:
			return watch.Event{Type: watch.Modified, Object: change.after.DeepCopy()}, next, nil, !s.down
		case is:
			return watch.Event{Type: watch.Added, Object: change.after.DeepCopy()}, next, nil, !s.down
		case was:
			last := change.before.DeepCopy()
			last.ResourceVersion = strconv.Itoa(next)
			return watch.Event{Type: watch.Deleted, Object: last}, next, nil, !s.down
		}
	}
	return event, next, s.changed, !s.down
}
