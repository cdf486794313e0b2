package heartbeat

import (
	"errors"
	"math/rand"
	"strings"
	"testing"
	"time"

	"github.com/belay-k8s/belay/internal/pulse"
)

func TestAnyDamageToARecordIsNoticed(t *testing.T) {
	name := strings.Repeat("n", 253)
	want := record{Version: version, Node: name, Run: 1<<64 - 1, Beat: 1<<64 - 1, IntervalMS: 1<<63 - 1}
	data := want.encode()
	if got, err := decode(data, name); got != want || err != nil {
		t.Fatalf("got %+v, %v", got, err)
	}
	for i := range data {
		damaged := append([]byte(nil), data...)
		damaged[i] ^= 1
		if _, err := decode(damaged, name); err == nil {
			t.Errorf("a flipped bit in byte %d passes", i)
		}
		if _, err := decode(data[:i], name); err == nil {
			t.Errorf("the first %d bytes pass", i)
		}
	}
}

// Whatever reads are slow or fail, a file is silent only if it went unwritten for
// a whole window that ended within the last half of one.
func TestSilenceIsNeverFalse(t *testing.T) {
	const window = 10 * time.Second
	start, counts := time.Unix(0, 0), map[pulse.State]int{}
	for seed := range int64(200) {
		random := rand.New(rand.NewSource(seed))
		// The writer beats every second, and stops at its death.
		death := time.Duration(random.Intn(60)) * time.Second
		h, now := history{good: start}, time.Duration(0)
		for now < 90*time.Second {
			began, took := now, time.Duration(random.Intn(100))*time.Millisecond
			if random.Intn(10) == 0 {
				took = time.Duration(random.Intn(25)) * time.Second
			}
			sampled := began + time.Duration(random.Int63n(int64(took)+1))
			var failure error
			if random.Intn(8) == 0 {
				failure = errors.New("torn")
			}
			now += took
			h.observe(start.Add(began), start.Add(now), record{Version: version, Beat: uint64(min(sampled, death) / time.Second)}, failure)
			beat, err := h.pulse(start.Add(now), window)
			counts[beat]++
			if beat == pulse.Silent && (now-death < window || now-began > window/2 || failure != nil) {
				t.Fatalf("seed %d: silent at %s, of a writer that died at %s, after a read from %s that gave %v", seed, now, death, began, failure)
			}
			if err != nil && beat != pulse.Unknown {
				t.Fatalf("seed %d: %s beside %v", seed, beat, err)
			}
			now += time.Second
		}
	}
	if len(counts) != 3 {
		t.Errorf("the runs gave only %v", counts)
	}
}

func TestSlowStorageIsAnErrorAndNoEndlessWait(t *testing.T) {
	at := func(second int64) time.Time { return time.Unix(second, 0) }
	h := history{good: at(0)}
	for began := int64(0); began <= 21; began += 7 {
		h.observe(at(began), at(began+6), record{Beat: 1}, nil)
	}
	if beat, err := h.pulse(at(28), 10*time.Second); beat != pulse.Unknown || err == nil || !strings.Contains(err.Error(), "a read took 6s") {
		t.Errorf("got %s, %v", beat, err)
	}
}

// Callers may go on past an error, so one bad read must not lift a veto.
func TestOneBadReadIsNoError(t *testing.T) {
	at := func(second int64) time.Time { return time.Unix(second, 0) }
	h := history{good: at(0)}
	h.observe(at(0), at(0), record{}, errors.New("torn"))
	if beat, err := h.pulse(at(0), 10*time.Second); beat != pulse.Unknown || err != nil {
		t.Errorf("at the start: got %s, %v", beat, err)
	}
	h.observe(at(1), at(1), record{Beat: 1}, nil)
	h.observe(at(2), at(2), record{Beat: 2}, nil)
	h.observe(at(3), at(3), record{}, errors.New("torn"))
	if beat, err := h.pulse(at(3), 10*time.Second); beat != pulse.Alive || err != nil {
		t.Errorf("after a change: got %s, %v", beat, err)
	}
}
