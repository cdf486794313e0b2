package sim

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/leases"
)

// The token's public format.
const (
	prefix                            = "cancellation.harvesterhci.io/"
	keyState, keyOutcome, keyBlockers = prefix + "state", prefix + "outcome", prefix + "blockers"
	factSource, factTarget            = "fact." + prefix + "source-node", "fact." + prefix + "target-node"
)

var leaseResource = coordinationv1.Resource("leases")

// leaseStore holds the tokens. One is never modified once stored.
type leaseStore struct {
	w   *world
	all []*coordinationv1.Lease
}

func leaseName(m *migration) string { return "harvester-cancellation-" + string(m.uid) }

func (l *leaseStore) get(name string) *coordinationv1.Lease {
	if i := slices.IndexFunc(l.all, func(found *coordinationv1.Lease) bool { return found.Name == name }); i >= 0 {
		return l.all[i]
	}
	return nil
}

func (l *leaseStore) of(m *migration) *coordinationv1.Lease { return l.get(leaseName(m)) }

func (l *leaseStore) drop(name string) {
	l.all = slices.DeleteFunc(l.all, func(found *coordinationv1.Lease) bool { return found.Name == name })
}

func (l *leaseStore) store(next *coordinationv1.Lease, by string) {
	w, old := l.w, l.get(next.Name)
	m := w.migrations[slices.IndexFunc(w.migrations, func(m *migration) bool { return leaseName(m) == next.Name })]
	if w.tracing {
		var facts []string
		for key, value := range next.Annotations {
			if name, ok := strings.CutPrefix(key, "fact."+prefix); ok && strings.ContainsAny(name[:1], "st") {
				facts = append(facts, name+"="+value)
			}
		}
		slices.Sort(facts)
		var reasons []string
		for _, b := range blockersOf(next) {
			reasons = append(reasons, string(b.Reason)+":"+b.Object.Name)
		}
		w.did("token of %s (%s), by %s: %s %s %v %v", m.name, m.uid, by, next.Annotations[keyState], next.Annotations[keyOutcome], facts, reasons)
	}
	if next.Annotations[keyOutcome] != "" && (old == nil || old.Annotations[keyOutcome] == "") {
		w.checkOutcome(m, next)
	}
	m.cancelled = m.cancelled || next.Annotations[keyState] == string(cancellation.Cancelled)
	l.drop(next.Name)
	w.serial++
	if next.ResourceVersion = strconv.Itoa(w.serial); next.DeletionTimestamp == nil || len(next.Finalizers) > 0 {
		l.all = append(l.all, next)
	}
}

// edit is a person's, with kubectl.
func (l *leaseStore) edit(m *migration, edit func(*coordinationv1.Lease)) {
	if found := l.of(m).DeepCopy(); found != nil {
		edit(found)
		l.store(found, "hand")
	}
}

// leaseClient serves a manager that is not running, which neither watches nor deletes.
type leaseClient struct {
	leases.Client
	p *process
}

func (c leaseClient) Get(_ context.Context, name string, _ metav1.GetOptions) (*coordinationv1.Lease, error) {
	if err := c.p.request(); err != nil {
		return nil, err
	}
	if found := c.p.w.tokens.get(name); found != nil {
		return found.DeepCopy(), nil
	}
	return nil, apierrors.NewNotFound(leaseResource, name)
}

func (c leaseClient) List(context.Context, metav1.ListOptions) (*coordinationv1.LeaseList, error) {
	err, list := c.p.request(), &coordinationv1.LeaseList{}
	for _, found := range c.p.w.tokens.all {
		list.Items = append(list.Items, *found.DeepCopy())
	}
	return list, err
}

func (c leaseClient) Create(_ context.Context, next *coordinationv1.Lease, opts metav1.CreateOptions) (*coordinationv1.Lease, error) {
	w, next := c.p.w, next.DeepCopy()
	next.CreationTimestamp = metav1.NewTime(w.now.Truncate(time.Second))
	if len(opts.DryRun) > 0 {
		return next, nil
	}
	err := c.p.write(func() error {
		if w.tokens.get(next.Name) != nil {
			return apierrors.NewAlreadyExists(leaseResource, next.Name)
		}
		next.UID = w.create("").uid
		w.tokens.store(next, c.p.name)
		return nil
	})
	return next.DeepCopy(), err
}

func (c leaseClient) Update(_ context.Context, next *coordinationv1.Lease, _ metav1.UpdateOptions) (*coordinationv1.Lease, error) {
	w, next := c.p.w, next.DeepCopy()
	err := c.p.write(func() error {
		if old := w.tokens.get(next.Name); old == nil || old.UID != next.UID || old.ResourceVersion != next.ResourceVersion {
			return apierrors.NewConflict(leaseResource, next.Name, errModified)
		}
		w.tokens.store(next, c.p.name)
		return nil
	})
	return next.DeepCopy(), err
}
