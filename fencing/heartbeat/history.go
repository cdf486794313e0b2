package heartbeat

import (
	"cmp"
	"fmt"
	"time"

	"github.com/belay-k8s/belay/internal/pulse"
)

// beatsPerWindow is how many of a writer's intervals a window must span, so that
// a slow write or two is not silence.
const beatsPerWindow = 3

// history is what a reader has seen of one file. All its times are the reader's.
type history struct {
	last record
	// since is when the first read that showed last ended, and confirmed is when
	// the latest one began. The file was unchanged at least between the two.
	since, confirmed time.Time
	// changed means that last replaced another record.
	changed bool
	// good is when the latest good read ended, or else when watching began.
	good time.Time
	// err is the failure of the latest read.
	err error
}

func (h *history) observe(began, ended time.Time, seen record, err error) {
	if h.err = err; err != nil {
		return
	}
	if seen != h.last {
		h.changed = h.last != record{}
		h.last, h.since = seen, ended
	}
	h.confirmed, h.good = began, ended
}

func (h *history) alive(now time.Time, window time.Duration) bool {
	return h.changed && now.Sub(h.since) < window
}

// pulse judges the history. A failure is reported only when it has lasted for a
// window, since callers may go on without a heartbeat that cannot be read.
func (h *history) pulse(now time.Time, window time.Duration) (pulse.State, error) {
	switch {
	case h.alive(now, window):
		return pulse.Alive, nil
	case now.Sub(h.good) >= window:
		return pulse.Unknown, cmp.Or(h.err, fmt.Errorf("the storage hangs: no read has ended for %s", now.Sub(h.good).Round(time.Millisecond)))
	case h.err != nil, h.last == record{}, h.confirmed.Sub(h.since) < window:
		return pulse.Unknown, nil
	case h.good.Sub(h.confirmed) > window/2:
		// Such reads never show silence, so callers would wait for ever.
		return pulse.Unknown, fmt.Errorf("the storage is too slow for a window of %s: a read took %s", window, h.good.Sub(h.confirmed).Round(time.Millisecond))
	case now.Sub(h.confirmed) > window/2:
		return pulse.Unknown, nil
	case h.last.interval() > window/beatsPerWindow:
		return pulse.Unknown, fmt.Errorf("it is written every %s, too seldom for a window of %s", h.last.interval(), window)
	}
	return pulse.Silent, nil
}
