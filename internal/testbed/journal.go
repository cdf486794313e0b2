package testbed

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// Journal holds every change to a cell's pods, nodes, claims, volumes,
// attachments, Leases, ConfigMaps and custom resources. It is fed by watches, so
// it lags a little: use Cell.Await before asserting on its end.
type Journal struct {
	authors *standin.Authors
	started time.Time

	mu      sync.Mutex
	entries []Entry
	notes   []note
}

type note struct {
	time time.Time
	text string
}

// Entry is one change.
type Entry struct {
	standin.Event
	Resource schema.GroupVersionResource
	// Revision is etcd's, so it orders changes across all resources.
	Revision uint64
	// Time is when the watch delivered it.
	Time time.Time

	authors *standin.Authors
}

func (j *Journal) record(resource schema.GroupVersionResource, event standin.Event) {
	revision, _ := strconv.ParseUint(event.Object.GetResourceVersion(), 10, 64)
	j.mu.Lock()
	defer j.mu.Unlock()
	j.entries = append(j.entries, Entry{Event: event, Resource: resource, Revision: revision, Time: time.Now(), authors: j.authors})
}

// Notef adds a line to what String prints.
func (j *Journal) Notef(format string, args ...any) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.notes = append(j.notes, note{time.Now(), fmt.Sprintf(format, args...)})
}

// Clear forgets what has happened so far, which keeps a long test's journal small.
func (j *Journal) Clear() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.entries, j.notes = nil, nil
}

// Entries returns the changes in the order in which etcd made them.
func (j *Journal) Entries() []Entry {
	j.mu.Lock()
	defer j.mu.Unlock()
	slices.SortStableFunc(j.entries, func(a, b Entry) int { return cmp.Compare(a.Revision, b.Revision) })
	return slices.Clone(j.entries)
}

// First returns the earliest entry that matches.
func (j *Journal) First(match func(Entry) bool) (Entry, bool) {
	for _, entry := range j.Entries() {
		if match(entry) {
			return entry, true
		}
	}
	return Entry{}, false
}

func (j *Journal) hasControlledPod(namespace string) bool {
	_, found := j.First(func(e Entry) bool {
		pod, ok := e.Object.(*corev1.Pod)
		if !ok || pod.Namespace != namespace {
			return false
		}
		owner := metav1.GetControllerOf(pod)
		return owner != nil && owner.APIVersion == "apps/v1"
	})
	return found
}

// String prints entries and notes, a line each.
func (j *Journal) String() string {
	entries := j.Entries()
	j.mu.Lock()
	notes := slices.Clone(j.notes)
	j.mu.Unlock()
	var out strings.Builder
	line := func(at time.Time, text any) { fmt.Fprintf(&out, "%7.2f %s\n", at.Sub(j.started).Seconds(), text) }
	for _, entry := range entries {
		for ; len(notes) > 0 && notes[0].time.Before(entry.Time); notes = notes[1:] {
			line(notes[0].time, "# "+notes[0].text)
		}
		if len(entry.Changes()) > 0 {
			line(entry.Time, entry)
		}
	}
	for _, note := range notes {
		line(note.time, "# "+note.text)
	}
	return out.String()
}

// Is reports whether the entry is about an object.
func (e Entry) Is(resource schema.GroupVersionResource, name string) bool {
	return e.Resource.GroupResource() == resource.GroupResource() && e.Object.GetName() == name
}

// Deleting reports whether this is the change that began the object's deletion.
func (e Entry) Deleting() bool {
	if e.Gone {
		return e.Object.GetDeletionTimestamp() == nil
	}
	return e.Object.GetDeletionTimestamp() != nil && (e.Old == nil || e.Old.GetDeletionTimestamp() == nil)
}

// Writer returns who made the change: an author given to As, a Client's Name,
// "test" for the cell's own clients, or "kubernetes" for any other process. A
// write is credited only once its reply has arrived, and an object whose last
// finalizer Kubernetes removes is credited to whoever deleted it.
func (e Entry) Writer() string {
	writer := e.authors.Of(e.Object.GetResourceVersion())
	// A forced deletion is two changes, and its reply names only the second.
	forced := e.Deleting() && ptr.Deref(e.Object.GetDeletionGracePeriodSeconds(), 1) == 0 && len(e.Object.GetFinalizers()) == 0
	if writer == "" && (e.Gone || forced) {
		writer = e.authors.Deleter(e.Object.GetUID())
	}
	return cmp.Or(writer, "kubernetes")
}

func (e Entry) String() string {
	changes := strings.Join(e.Changes(), " ")
	if len(changes) > 600 {
		changes = changes[:600] + "…"
	}
	return fmt.Sprintf("%-16s %s %s: %s", e.Writer(), e.Resource.GroupResource(), e.Object.GetName(), changes)
}
