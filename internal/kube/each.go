package kube

import (
	"cmp"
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
			results[i], errs[i] = request(items[i])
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
	return results, cmp.Or(errs...)
}

// Together is Each for requests of different kinds.
func Together(requests ...func() error) error {
	_, err := Each(requests, func(request func() error) (struct{}, error) { return struct{}{}, request() })
	return err
}
