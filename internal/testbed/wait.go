package testbed

import (
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Patience is how long a wait lasts before it fails the test.
const Patience = time.Minute

// Eventually waits until check returns nil. On failure it prints what it waited
// for and the last error, which should say what was there instead.
func (c *Cell) Eventually(what string, check func() error) {
	c.t.Helper()
	c.Within(Patience, what, check)
}

// Within is Eventually for what takes Kubernetes' own timers longer than Patience.
func (c *Cell) Within(limit time.Duration, what string, check func() error) {
	c.t.Helper()
	started := time.Now()
	for {
		err := check()
		if err == nil {
			return
		}
		waited := time.Since(started)
		if waited > limit || c.Context().Err() != nil {
			c.t.Fatalf("waited %s for %s: %v", waited.Round(time.Second), what, err)
		}
		time.Sleep(min(10*time.Millisecond+waited/10, 250*time.Millisecond))
	}
}

// Until is Eventually for a condition with nothing to explain.
func (c *Cell) Until(what string, holds func() bool) {
	c.t.Helper()
	c.Eventually(what, func() error {
		if !holds() {
			return errors.New("it did not happen")
		}
		return nil
	})
}

// AwaitGone waits until no object has that name.
func (c *Cell) AwaitGone(resource schema.GroupVersionResource, namespace, name string) {
	c.t.Helper()
	c.Eventually(fmt.Sprintf("%s %s to go", resource.Resource, name), func() error {
		object, err := c.Dynamic.Resource(resource).Namespace(namespace).Get(c.Context(), name, metav1.GetOptions{})
		switch {
		case apierrors.IsNotFound(err):
			return nil
		case err != nil:
			return err
		}
		return fmt.Errorf("it has deletionTimestamp %v and finalizers %q", object.GetDeletionTimestamp(), object.GetFinalizers())
	})
}

// Await waits for the first journal entry that matches.
func (c *Cell) Await(what string, match func(Entry) bool) Entry {
	c.t.Helper()
	var entry Entry
	c.Until(what, func() (found bool) {
		entry, found = c.Journal.First(match)
		return found
	})
	return entry
}
