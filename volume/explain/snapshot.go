package explain

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

// snapshot is the cluster as one answer sees it. Each read is made once, when it is
// first needed, so every finding is a function of the same objects and the same time.
//
// Its getters return no error. What may not be read is noted as hidden, and any other
// failure fails the whole answer.
type snapshot struct {
	*Explainer
	// ctx has the snapshot as its kube.Source.
	ctx context.Context
	now time.Time
	err error

	// mu guards what the concurrent reads of a volume.Inspector reach.
	mu        sync.Mutex
	tables    map[query]*table
	extras    map[objectKey]extra
	hidden    map[access]bool
	malformed []belay.Blocker

	inspector *volume.Inspector
	reports   map[types.NamespacedName]volume.Report
	// surveyed holds every volume, once one answer has needed them all.
	surveyed   []volume.Report
	isSurveyed bool
	fenced     map[string]*fencing.Evidence

	// These are joins, by namespace and then by the name of a VM or a claim.
	residents  map[string]map[string]*resident
	users      map[string]map[string][]*corev1.Pod
	podsListed map[string]bool
	// activeMigrations is nil until a queued migration has asked. seesFlying means that it is whole.
	activeMigrations []activeMigration
	seesFlying       bool
	uploadList       []*lh.Backup
}

type query struct {
	resource  schema.GroupVersionResource
	namespace string
	filter    kube.Filter
}

// table is the answer to one query.
type table struct {
	once    sync.Once
	loaded  bool
	err     error
	objects []metav1.Object
	indexes map[kube.Field]map[string][]metav1.Object
}

type objectKey struct {
	resource schema.GroupVersionResource
	types.NamespacedName
}

// extra is what a snapshot keeps of an object beside the view that workflows have.
type extra struct {
	detail any
	// written is when anyone last changed the object, or zero.
	written time.Time
}

// errOmitted is Forbidden, which every reader tells from an absence.
var errOmitted = &apierrors.StatusError{ErrStatus: metav1.Status{Reason: metav1.StatusReasonForbidden, Message: "its namespace was left out"}}

func (e *Explainer) snapshot(ctx context.Context) *snapshot {
	s := &snapshot{
		Explainer: e, now: e.opts.Now(), tables: map[query]*table{}, extras: map[objectKey]extra{}, hidden: map[access]bool{},
		reports: map[types.NamespacedName]volume.Report{}, fenced: map[string]*fencing.Evidence{}, residents: map[string]map[string]*resident{},
		users: map[string]map[string][]*corev1.Pod{}, podsListed: map[string]bool{},
	}
	s.ctx = kube.WithSource(ctx, s)
	s.inspector, s.err = e.newInspector(s)
	return s
}

// Find implements kube.Source.
func (s *snapshot) Find(ctx context.Context, kind kube.Kind, namespace string, filter kube.Filter) ([]metav1.Object, bool, error) {
	if s.omits(namespace) {
		s.hide(access{Namespace: namespace})
		return nil, true, errOmitted
	}
	q := query{kind.GVR, namespace, filter}
	t := s.tableFor(q)
	t.once.Do(func() { t.objects, t.err = s.load(ctx, kind, q) })
	if apierrors.IsForbidden(t.err) {
		s.hide(access{Resource: kind.GVR.GroupResource().String(), Namespace: namespace})
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	t.loaded = t.err == nil || apierrors.IsNotFound(t.err)
	return t.find(q), true, t.err
}

func (s *snapshot) omits(namespace string) bool { return slices.Contains(s.opts.Omitted, namespace) }

func (s *snapshot) hide(what access) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hidden[what] = true
}

// tableFor prefers a wider table that has been read.
func (s *snapshot) tableFor(q query) *table {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, namespace := range []string{"", q.namespace} {
		if t := s.tables[query{q.resource, namespace, kube.All}]; t != nil && t.loaded {
			return t
		}
	}
	if s.tables[q] == nil {
		s.tables[q] = &table{indexes: map[kube.Field]map[string][]metav1.Object{}}
	}
	return s.tables[q]
}

func (t *table) find(q query) (found []metav1.Object) {
	candidates, field, value := t.objects, q.filter.Field, q.filter.Value
	valuesOf := field.Of
	if q.filter == kube.All {
		valuesOf, value = func(obj metav1.Object) []string { return []string{obj.GetNamespace()} }, q.namespace
	}
	if q.filter != kube.All || q.namespace != "" {
		if t.indexes[field] == nil {
			t.indexes[field] = map[string][]metav1.Object{}
			for _, obj := range t.objects {
				for _, value := range valuesOf(obj) {
					t.indexes[field][value] = append(t.indexes[field][value], obj)
				}
			}
		}
		candidates = t.indexes[field][value]
	}
	for _, obj := range candidates {
		if q.namespace == "" || obj.GetNamespace() == q.namespace {
			found = append(found, obj)
		}
	}
	return found
}

func (s *snapshot) load(ctx context.Context, kind kube.Kind, q query) (objects []metav1.Object, err error) {
	keep := func(obj metav1.Object) {
		if view := s.decode(kind, obj.(*unstructured.Unstructured)); view != nil {
			objects = append(objects, view)
		}
	}
	api := s.client.Client.Resource(q.resource).Namespace(q.namespace)
	if q.filter.Field != kube.Name {
		opts, _ := q.filter.Selector(q.resource.Resource)
		_, err = kube.Pages(ctx, api, opts, keep)
		return objects, err
	}
	// A tenant can write a name that no object has, and that no request may hold.
	if len(validation.IsDNS1123Subdomain(q.filter.Value)) > 0 {
		return nil, nil
	}
	obj, err := api.Get(ctx, q.filter.Value, metav1.GetOptions{})
	if err == nil {
		keep(obj)
	} else if kube.IsGone(err, q.filter.Value) {
		err = nil
	}
	return objects, err
}

// decode returns nil for an object that cannot be understood, which hides no other.
func (s *snapshot) decode(kind kube.Kind, obj *unstructured.Unstructured) metav1.Object {
	more := extra{written: lastWrite(obj)}
	// These are most of an object, and of the time to decode it.
	unstructured.RemoveNestedField(obj.Object, "metadata", "managedFields")
	unstructured.RemoveNestedField(obj.Object, "spec", "containers")
	if decode := details[kind.GVR]; decode != nil {
		more.detail = decode(obj)
	}
	view := kind.Trim(obj)
	s.mu.Lock()
	defer s.mu.Unlock()
	if view == metav1.Object(obj) {
		s.malformed = append(s.malformed, belay.Blocker{
			Reason: belay.ReasonInvalidInput, Object: belay.Ref{Kind: obj.GetKind(), Namespace: obj.GetNamespace(), Name: obj.GetName()},
			Message: "One of its fields is of the wrong type, so it is left out.", Remedy: "Correct it with `kubectl edit`.",
		})
		return nil
	}
	s.extras[objectKey{kind.GVR, kube.Key(obj)}] = more
	return view
}

func lastWrite(obj *unstructured.Unstructured) (last time.Time) {
	field, _, _ := unstructured.NestedFieldNoCopy(obj.Object, "metadata", "managedFields")
	entries, _ := field.([]any)
	for _, entry := range entries {
		fields, _ := entry.(map[string]any)
		stamp, _ := fields["time"].(string)
		last = latest(last, kube.Stamp(stamp).Time())
	}
	return last
}

// known takes a read's error. A project that is not installed has no objects.
func (s *snapshot) known(err error) bool {
	if err = kube.UnlessAbsent(err); !apierrors.IsForbidden(err) {
		s.err = cmp.Or(s.err, err)
	}
	return err == nil
}

// list and get return false if an absence would prove nothing.
func list[T any](s *snapshot, kind kube.Resource[T], namespace string, filter kube.Filter) ([]*T, bool) {
	found, err := kind.List(s.ctx, s.client, namespace, filter)
	return found, s.known(err)
}

func get[T any](s *snapshot, kind kube.Resource[T], namespace, name string) (*T, bool) {
	if name == "" {
		return nil, true
	}
	found, err := kind.Get(s.ctx, s.client, namespace, name)
	return found, s.known(err)
}

// all and named are list and get for a caller that concludes nothing from an absence.
func all[T any](s *snapshot, kind kube.Resource[T], namespace string, filter kube.Filter) []*T {
	found, _ := list(s, kind, namespace, filter)
	return found
}

func named[T any](s *snapshot, kind kube.Resource[T], namespace, name string) *T {
	found, _ := get(s, kind, namespace, name)
	return found
}

func extraOf[T any](s *snapshot, kind kube.Resource[T], namespace, name string) extra {
	return s.extras[objectKey{kind.GVR, types.NamespacedName{Namespace: namespace, Name: name}}]
}

// detail returns the entry of [details] for an object that has been read, or else zero.
func detail[D, T any](s *snapshot, kind kube.Resource[T], namespace, name string) D {
	found, _ := extraOf(s, kind, namespace, name).detail.(D)
	return found
}

// unseen returns what was hidden, in order, and without what a wider entry covers.
func (s *snapshot) unseen() (hidden []access) {
	for h := range s.hidden {
		if h.Namespace == "" || !s.hidden[access{Resource: h.Resource}] {
			hidden = append(hidden, h)
		}
	}
	slices.SortFunc(hidden, func(a, b access) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Resource, b.Resource))
	})
	return hidden
}
