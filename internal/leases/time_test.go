package leases

import (
	"context"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/belay-k8s/belay"
)

// timeServer answers dry runs as an API server whose clock is ahead of the local one.
type timeServer struct {
	Client
	local *clocktesting.FakeClock
	ahead time.Duration
	// delays are how long the first requests take to arrive.
	delays   []time.Duration
	readings int
}

func (s *timeServer) Create(context.Context, *coordinationv1.Lease, metav1.CreateOptions) (*coordinationv1.Lease, error) {
	if s.readings < len(s.delays) {
		s.local.Step(s.delays[s.readings])
	}
	s.readings++
	stamp := metav1.NewTime(s.local.Now().Add(s.ahead).Truncate(time.Second))
	return &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{CreationTimestamp: stamp}}, nil
}

func newTimeServer(ahead time.Duration, delays ...time.Duration) (*timeServer, *Store) {
	server := &timeServer{local: clocktesting.NewFakeClock(time.Date(2030, time.January, 1, 0, 0, 0, 0, time.UTC)), ahead: ahead, delays: delays}
	return server, &Store{host: belay.Host{Clock: server.local}, client: server}
}

func (s *timeServer) wantWithin(t *testing.T, store *Store, tolerance time.Duration) {
	t.Helper()
	now, err := store.Now(context.Background())
	if off := now.Sub(s.local.Now().Add(s.ahead)); err != nil || off.Abs() > tolerance {
		t.Errorf("with the server %s ahead, Now is off by %s: %v", s.ahead, off, err)
	}
}

func TestNowIsTheServersAndRarelyAsks(t *testing.T) {
	for _, ahead := range []time.Duration{10 * time.Minute, -10*time.Minute - time.Millisecond} {
		server, store := newTimeServer(ahead)
		for range 15 {
			server.wantWithin(t, store, time.Second/2)
			server.local.Step(time.Minute)
		}
		if server.readings != 2 {
			t.Errorf("%d readings in a quarter of an hour", server.readings)
		}
	}
}

func TestSlowFirstReadingIsRepeated(t *testing.T) {
	server, store := newTimeServer(time.Minute, 8*time.Second)
	server.wantWithin(t, store, time.Second/2)
}

func TestNowFollowsAClockThatWasSet(t *testing.T) {
	server, store := newTimeServer(time.Minute)
	server.wantWithin(t, store, time.Second/2)
	server.ahead = -time.Hour
	server.local.Step(rereadAfter)
	server.wantWithin(t, store, time.Second/2)
}

func TestReadingsAtTheTurnOfASecondSharpenNow(t *testing.T) {
	for ahead := time.Duration(0); ahead < time.Second; ahead += 37 * time.Millisecond {
		server, store := newTimeServer(ahead)
		for range maxSamples {
			now, _ := store.Now(context.Background())
			server.local.Step(untilNextSecond(now))
			store.tryReadClock(context.Background())
		}
		server.wantWithin(t, store, targetError/2)
	}
}
