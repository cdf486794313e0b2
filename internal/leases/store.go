// Package leases reads and writes the Leases of one namespace. It writes by
// compare-and-swap, follows changes through one watch, and tells the API server's time,
// so that local clocks may be minutes apart.
package leases

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/retry"
)

const (
	// retryBudget is how long a call goes on retrying passing failures.
	retryBudget = 10 * time.Second
	// maxRaces is how many races one Edit may lose. Each was won by someone, so
	// the next try needs no pause.
	maxRaces = 100
)

// DefaultNamespace holds the tokens unless a host says otherwise.
const DefaultNamespace = "harvester-system"

// Store reads and writes the Leases of one namespace. Its calls retry passing
// failures for ten seconds, and its errors name the Lease. It is safe for
// concurrent use.
type Store struct {
	host      belay.Host
	namespace string
	client    Client
	time      clusterTime
}

// StoreOptions configure a Store.
type StoreOptions struct {
	// Leases, if set, is used instead of the host's client. It must be for the
	// same namespace.
	Leases Client
}

// NewStore returns a store for the namespace. It does no I/O.
func NewStore(host belay.Host, namespace string, opts StoreOptions) (*Store, error) {
	if problems := validation.IsDNS1123Label(namespace); len(problems) > 0 {
		return nil, fmt.Errorf("namespace %q: %s", namespace, strings.Join(problems, "; "))
	}
	if opts.Leases == nil {
		client, err := kube.NewClient(host)
		if err != nil {
			return nil, err
		}
		opts.Leases = dynamicClient{client.Client.Resource(kube.Leases.GVR).Namespace(namespace)}
	}
	return &Store{host: kube.WithDefaults(host), namespace: namespace, client: opts.Leases}, nil
}

// Get reads the Lease live. It returns nil if there is none.
func (s *Store) Get(ctx context.Context, name string) (found *coordinationv1.Lease, err error) {
	err = s.retry(ctx, func(ctx context.Context) error {
		found, err = s.get(ctx, name)
		return err
	})
	return found, err
}

func (s *Store) get(ctx context.Context, name string) (*coordinationv1.Lease, error) {
	found, err := s.client.Get(ctx, name, metav1.GetOptions{})
	if err == nil {
		return found, nil
	}
	if kube.IsGone(err, name) || kube.IsGone(err, s.namespace) {
		return nil, nil
	}
	return nil, s.fail("get", name, err)
}

// List reads the Leases that match the label selector, live.
func (s *Store) List(ctx context.Context, labelSelector string) (found []coordinationv1.Lease, err error) {
	err = retry.Do(ctx, s.host.Clock, retryBudget, func(ctx context.Context) error {
		found, _, err = s.list(ctx, metav1.ListOptions{LabelSelector: labelSelector})
		return err
	})
	return found, err
}

func (s *Store) list(ctx context.Context, opts metav1.ListOptions) (found []coordinationv1.Lease, version string, err error) {
	for opts.Limit = kube.PageSize; ; {
		pageCtx, cancel := kube.Fresh(ctx)
		page, err := s.client.List(pageCtx, opts)
		cancel()
		if err != nil {
			return nil, "", s.fail("list", "", err)
		}
		found = append(found, page.Items...)
		if opts.Continue = page.Continue; opts.Continue == "" {
			return found, page.ResourceVersion, nil
		}
	}
}

// EditFunc is given its own copy of a Lease, or nil if there is none, and
// returns the Lease to store, or nil to write nothing. It may be called many
// times, even after its write has landed if the reply was lost, so it must be
// idempotent.
type EditFunc func(ctx context.Context, current *coordinationv1.Lease) (*coordinationv1.Lease, error)

// Edit changes or creates a Lease by compare-and-swap, and returns it as stored,
// or nil if there is none. It never overwrites a change that edit has not seen,
// and never brings back a Lease that was deleted meanwhile.
//
// A guess, such as a copy from a watch, spares the first read; Edit takes it
// over. A wrong guess does no harm: a write built on it loses the swap, and an
// edit that fails or writes nothing is repeated on a live read.
func (s *Store) Edit(ctx context.Context, name string, guess *coordinationv1.Lease, edit EditFunc) (stored *coordinationv1.Lease, err error) {
	err = s.retry(ctx, func(ctx context.Context) error {
		for range maxRaces {
			current, guessed := guess, guess != nil
			guess = nil
			if !guessed {
				if current, err = s.get(ctx, name); err != nil {
					return err
				}
			}
			var next *coordinationv1.Lease
			if next, err = edit(ctx, current.DeepCopy()); next == nil || err != nil {
				// A step that only waits takes the guess for the answer.
				if guessed && (err != nil || !kube.IsCached(ctx)) {
					continue
				}
				stored = current
				return err
			}
			if stored, err = s.swap(ctx, name, current, next); !kube.IsStale(err) && !apierrors.IsAlreadyExists(err) {
				return err
			}
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return stored, nil
}

var errNotRead = errors.New("it was not read from the cluster: it has no UID or resourceVersion")

func (s *Store) swap(ctx context.Context, name string, current, next *coordinationv1.Lease) (*coordinationv1.Lease, error) {
	next.Namespace, next.Name = s.namespace, name
	if current == nil {
		created, err := s.client.Create(ctx, next, metav1.CreateOptions{FieldManager: s.host.Name})
		return created, s.fail("create", name, err)
	}
	if current.UID == "" || current.ResourceVersion == "" {
		return nil, s.fail("update", name, errNotRead)
	}
	// Without the UID, an update of a deleted Lease would create it.
	next.UID, next.ResourceVersion = current.UID, current.ResourceVersion
	updated, err := s.client.Update(ctx, next, metav1.UpdateOptions{FieldManager: s.host.Name})
	return updated, s.fail("update", name, err)
}

// Delete deletes the Lease exactly as it was read. One that has gone is no
// error; one that has changed gives a conflict.
func (s *Store) Delete(ctx context.Context, seen *coordinationv1.Lease) error {
	if seen.UID == "" || seen.ResourceVersion == "" {
		return s.fail("delete", seen.Name, errNotRead)
	}
	return s.retry(ctx, func(ctx context.Context) error {
		err := s.client.Delete(ctx, seen.Name, metav1.DeleteOptions{
			Preconditions: &metav1.Preconditions{UID: &seen.UID, ResourceVersion: &seen.ResourceVersion},
		})
		if kube.IsGone(err, seen.Name) {
			return nil
		}
		return s.fail("delete", seen.Name, err)
	})
}

// retry bounds each try, so that a request that hangs fails, and a process that
// stalls between a read and its write writes nothing.
func (s *Store) retry(ctx context.Context, try func(context.Context) error) error {
	return retry.Do(ctx, s.host.Clock, retryBudget, func(ctx context.Context) error {
		ctx, cancel := kube.Fresh(ctx)
		defer cancel()
		return try(ctx)
	})
}

func (s *Store) fail(verb, name string, err error) error {
	return kube.Leases.Fail(verb, s.namespace, name, err)
}
