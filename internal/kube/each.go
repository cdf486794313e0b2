package kube

import (
	"cmp"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
)

// AtOnce is how many requests one step has under way together.
const AtOnce = 16

// Each makes one layer of requests together, and returns their results in the items'
// order, with the first error. Reads whose order matters belong in separate layers.
func Each[I, R any](items []I, request func(I) (R, error)) ([]R, error) {
	results, errs := make([]R, len(items)), make([]error, len(items))
	var next atomic.Int64
	work := func() {
		for i := int(next.Add(1)) - 1; i < len(items); i = int(next.Add(1)) - 1 {
			errs[i] = Contain(func() (err error) {
				results[i], err = request(items[i])
				return err
			})
		}
	}
	var others sync.WaitGroup
	for range min(AtOnce, len(items)) - 1 {
		others.Add(1)
		go func() {
			defer others.Done()
			work()
		}()
	}
	work()
	others.Wait()
	// Callers may go on after an error, but not with what a panic has left half done.
	if i := slices.IndexFunc(errs, func(err error) bool { return errors.Is(err, errPanicked) }); i >= 0 {
		panic(errs[i])
	}
	return results, cmp.Or(errs...)
}

// Together is Each for requests of different kinds.
func Together(requests ...func() error) error {
	_, err := Each(requests, func(request func() error) (struct{}, error) { return struct{}{}, request() })
	return err
}

var errPanicked = errors.New("belay panicked")

// Contain returns a panic as an error. On a goroutine of belay's own no host could recover
// it, and the object that caused it would end the host again after every restart.
func Contain(do func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("%w: %v\n%s", errPanicked, value, debug.Stack())
		}
	}()
	return do()
}
