package engine

import (
	"slices"
	"sync"

	"github.com/belay-k8s/belay"
)

// News picks the blockers that are worth an Event and a line in the log: the first of
// each reason, when that reason appears. The zero value is ready.
type News[K comparable] struct {
	mu   sync.Mutex
	told map[K][]belay.Reason
}

// Of takes all that a key now waits for.
func (n *News[K]) Of(key K, blockers []belay.Blocker) (news []belay.Blocker) {
	n.mu.Lock()
	defer n.mu.Unlock()
	var reasons []belay.Reason
	for _, blocker := range blockers {
		if slices.Contains(reasons, blocker.Reason) {
			continue
		}
		if reasons = append(reasons, blocker.Reason); !slices.Contains(n.told[key], blocker.Reason) {
			news = append(news, blocker)
		}
	}
	if n.told == nil {
		n.told = map[K][]belay.Reason{}
	}
	if n.told[key] = reasons; len(reasons) == 0 {
		delete(n.told, key)
	}
	return news
}
