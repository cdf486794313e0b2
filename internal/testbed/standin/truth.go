package standin

import (
	"fmt"
	"maps"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
)

// GuestAnnotation on a plain pod makes its process count as a guest, whose ID
// is the pod's UID and which needs all the pod's volumes.
const GuestAnnotation = "testbed.belay.test/guest"

// Guest is a running workload that must not lose its disks.
type Guest struct {
	// ID tells one run from the next, as a VMI's UID does. Name is for people.
	ID, Name string
	Node     string
	// Pod holds the guest, which stops when its containers do.
	Pod types.UID
	// Volumes are CSI volume handles.
	Volumes []string
}

// Truth is what really runs where, and where each volume is really served. It
// records a violation when a running guest lacks a disk, when the code under
// test deletes a guest's pod, and when two nodes write to one disk.
type Truth struct {
	machines map[string]*Machine

	mu         sync.Mutex
	containers map[types.UID]Container
	guests     map[string]Guest
	served     map[string][]string
	deleters   map[types.UID]string
	violations []string
	reported   map[string]bool
	listeners  []func()
	trappers   []func(*corev1.Pod) bool
}

func newTruth(nodes []string) *Truth {
	t := &Truth{
		machines:   map[string]*Machine{},
		containers: map[types.UID]Container{},
		guests:     map[string]Guest{},
		served:     map[string][]string{},
		deleters:   map[types.UID]string{},
		reported:   map[string]bool{},
	}
	for _, node := range nodes {
		t.machines[node] = &Machine{truth: t, name: node, systemUUID: string(uuid.NewUUID()), bootID: string(uuid.NewUUID())}
	}
	return t
}

// OnChange registers a function to call after each change to machines,
// containers, guests, volumes or holds. It may read the truth, and must not block.
func (t *Truth) OnChange(listener func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.listeners = append(t.listeners, listener)
}

func (t *Truth) change(apply func()) {
	t.mu.Lock()
	apply()
	t.check()
	listeners := t.listeners
	t.mu.Unlock()
	for _, listener := range listeners {
		listener()
	}
}

func read[T any](t *Truth, get func() T) T {
	t.mu.Lock()
	defer t.mu.Unlock()
	return get()
}

// RunGuest starts a guest or, under a known ID, moves it or changes its volumes.
// It returns false, and changes nothing, if the machine is off or the pod's
// containers have exited.
func (t *Truth) RunGuest(guest Guest) (ok bool) {
	t.change(func() {
		container, started := t.containers[guest.Pod]
		machine := t.machines[guest.Node]
		if ok = machine != nil && !machine.off && (!started || container.Running); ok {
			t.guests[guest.ID] = guest
		}
	})
	return ok
}

// StopGuest shuts a guest down.
func (t *Truth) StopGuest(id string) { t.change(func() { delete(t.guests, id) }) }

// Guest returns a guest, if it runs.
func (t *Truth) Guest(id string) (Guest, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	guest, ok := t.guests[id]
	return guest, ok
}

// Guests returns those that run, ordered by ID.
func (t *Truth) Guests() []Guest { return read(t, t.sortedGuests) }

func (t *Truth) sortedGuests() []Guest {
	var guests []Guest
	for _, id := range slices.Sorted(maps.Keys(t.guests)) {
		guests = append(guests, t.guests[id])
	}
	return guests
}

// SetServed says on exactly which nodes a volume can do I/O.
func (t *Truth) SetServed(handle string, nodes ...string) {
	if !slices.Equal(t.Served(handle), nodes) {
		t.change(func() { t.served[handle] = slices.Clone(nodes) })
	}
}

// Serve adds a node to those where a volume can do I/O.
func (t *Truth) Serve(handle, node string) {
	t.change(func() { t.served[handle] = append(without(t.served[handle], node), node) })
}

// Unserve undoes Serve.
func (t *Truth) Unserve(handle, node string) {
	t.change(func() { t.served[handle] = without(t.served[handle], node) })
}

func without(nodes []string, node string) []string {
	return slices.DeleteFunc(nodes, func(n string) bool { return n == node })
}

// Served returns the nodes where a volume can do I/O.
func (t *Truth) Served(handle string) []string {
	return read(t, func() []string { return slices.Clone(t.served[handle]) })
}

// PodDeletedBy records that the code under test deleted a pod. It is a
// violation if a guest runs there, now or later.
func (t *Truth) PodDeletedBy(pod types.UID, who string) { t.change(func() { t.deleters[pod] = who }) }

// Violate records a violation that only a stand-in can see.
func (t *Truth) Violate(format string, args ...any) {
	t.change(func() { t.violate(format, args...) })
}

// TakeViolations returns the violations since the last call. A test that causes
// one on purpose takes it, or else fails.
func (t *Truth) TakeViolations() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	violations := t.violations
	t.violations = nil
	return violations
}

func (t *Truth) violate(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !t.reported[text] {
		t.reported[text] = true
		t.violations = append(t.violations, text)
	}
}

func (t *Truth) check() {
	writers := map[string]Guest{}
	for _, guest := range t.sortedGuests() {
		if who, ok := t.deleters[guest.Pod]; ok {
			t.violate("%s deleted the pod of guest %s, which runs on %s", who, guest.Name, guest.Node)
		}
		for _, handle := range guest.Volumes {
			if !slices.Contains(t.served[handle], guest.Node) {
				t.violate("guest %s runs on %s without its disk %s", guest.Name, guest.Node, handle)
				continue
			}
			if other, ok := writers[handle]; ok && other.Node != guest.Node {
				t.violate("two nodes write to disk %s: %s for guest %s, and %s for guest %s", handle, other.Node, other.Name, guest.Node, guest.Name)
			}
			writers[handle] = guest
		}
	}
}
