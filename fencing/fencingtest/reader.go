package fencingtest

import (
	"context"
	"sync"
	"time"

	"github.com/belay-k8s/belay/fencing"
)

// Reader is a fencing.Reader for unit tests. In its zero value, no node is fenced.
// It may be changed while it is read.
type Reader struct {
	mu       sync.Mutex
	evidence map[string]fencing.Evidence
	err      error
}

// Fence gives the node evidence that it was seen off at that time. As real evidence, it
// covers no object that was created later.
func (r *Reader) Fence(node string, at time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.evidence == nil {
		r.evidence = map[string]fencing.Evidence{}
	}
	r.evidence[node] = fencing.Evidence{Node: node, Time: at, Method: "fake", Strength: fencing.Observed, State: fencing.Off}
}

// Revive voids the node's evidence, as a sign of life does.
func (r *Reader) Revive(node string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.evidence, node)
}

// Fail makes every read return the error, until it is called with nil.
func (r *Reader) Fail(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.err = err
}

// Evidence implements fencing.Reader.
func (r *Reader) Evidence(_ context.Context, node string) (*fencing.Evidence, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if evidence, fenced := r.evidence[node]; fenced && r.err == nil {
		return &evidence, nil
	}
	return nil, r.err
}
