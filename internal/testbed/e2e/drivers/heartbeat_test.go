package drivers_test

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	clocktesting "k8s.io/utils/clock/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/fencing/heartbeat"
	"github.com/belay-k8s/belay/internal/pulse"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/e2e/drivers/rig"
	"github.com/belay-k8s/belay/internal/testbed/standin/bmc"
)

// watcher is a reader with a window of an hour on a clock of its own, so that no
// stall of this machine looks like silence.
type watcher struct {
	*heartbeat.Reader
	// hurry lets the window pass in a second.
	hurry atomic.Bool
}

func (s *scene) watch(dir fs.FS) *watcher {
	clock := clocktesting.NewFakeClock(time.Now())
	reader, err := heartbeat.NewReader(belay.Host{Clock: clock}, dir, heartbeat.ReaderOptions{Window: time.Hour})
	s.Must(err)
	w := &watcher{Reader: reader}
	s.background(reader.Run)
	s.background(func(ctx context.Context) error {
		for s.Sleep(ctx, 10*time.Second) == nil {
			if clock.Step(time.Second); w.hurry.Load() {
				clock.Step(6 * time.Minute)
			}
		}
		return nil
	})
	return w
}

// heartbeatDir is removed twice, as a writer's last write may outlast its Run and
// bring the file back.
func (s *scene) heartbeatDir() string {
	dir := s.t.TempDir()
	s.t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func (s *scene) write(dir, node string) (stop func()) {
	writer, err := heartbeat.NewWriter(belay.Host{}, dir, node, heartbeat.WriterOptions{Interval: 100 * time.Millisecond})
	s.Must(err)
	return s.background(writer.Run)
}

// withHeartbeat starts the victim's. The function ends it, and lets it be seen silent.
func (s *scene) withHeartbeat() (store fencing.StoreOptions, silence func()) {
	dir := s.heartbeatDir()
	stop, w, node := s.write(dir, s.victim), s.watch(os.DirFS(dir)), s.target().Node
	await := func(want pulse.State) {
		s.Until("the heartbeat to be "+want.String(), func() bool {
			pulse, _ := pulse.Read(s.Context(), w, node)
			return pulse == want
		})
	}
	await(pulse.Alive)
	return fencing.StoreOptions{Heartbeat: w}, func() {
		stop()
		// A last write that lands late starts the window again.
		s.background(func(ctx context.Context) error {
			for s.Sleep(ctx, 10*time.Second) == nil {
				beat, _ := pulse.Read(ctx, w, node)
				w.hurry.Store(beat != pulse.Silent)
			}
			return nil
		})
		await(pulse.Silent)
	}
}

func TestHeartbeatVetoesABMCThatSaysOff(t *testing.T) {
	s := newScene(t, 3).withGuest()
	store, silence := s.withHeartbeat()
	miswired := &rig.Machine{}
	c := s.controller(config{store: store}, s.redfishAt(s.startBMC(miswired, "")))
	c.earnBelief()
	s.isolate(s.victim)
	miswired.PowerOff()
	c.stepUntilBlocked(failover.ReasonHeartbeatAlive)
	s.wantNothingForced()

	s.hardware.PowerOff()
	silence()
	c.run()
	s.awaitMoved()
}

func TestIsolatedNodeIsPoweredOffByDefault(t *testing.T) {
	testbed.Long(t)
	s := newScene(t, 3).withGuest()
	store, silence := s.withHeartbeat()
	c := s.controller(config{failover.Options{PowerOff: true}, store}, s.redfish())
	s.isolate(s.victim)
	c.stepUntilBlocked(failover.ReasonHeartbeatAlive)
	s.wantStops(1)
	s.wantNothingForced()

	silence()
	c.run()
	s.awaitMoved()
}

func TestIsolatedNodeIsLeftRunningByPolicy(t *testing.T) {
	testbed.Long(t)
	s := newScene(t, 3).withGuest()
	store, silence := s.withHeartbeat()
	source := s.redfish()
	c := s.controller(config{failover.Options{PowerOff: true, LeaveIsolatedRunning: true}, store}, source)
	s.isolate(s.victim)
	c.stepUntilBlocked(failover.ReasonHeartbeatAlive)
	s.wantStops(0)

	// The writer dies and the guest runs on, so silence alone must release nothing.
	silence()
	s.controller(config{store: store}, source).stepUntilBlocked(belay.ReasonFencingRequired)
	s.wantNothingForced()

	c.run()
	s.awaitMoved()
	s.wantStops(1)
}

// hangingDir never opens one file.
type hangingDir struct {
	fs.FS
	name  string
	until <-chan struct{}
}

func (d hangingDir) Open(name string) (fs.File, error) {
	if name == d.name {
		<-d.until
	}
	return d.FS.Open(name)
}

func TestBadHeartbeatsBlockNoWorker(t *testing.T) {
	testbed.Long(t)
	s := newScene(t, 5)
	// The guest must not move to a node whose loss the scheduler has yet to see.
	for _, node := range s.Nodes[1:4] {
		s.patchNode(node, `{"spec":{"taints":[{"key":"example.com/doomed","effect":"NoSchedule"}]}}`)
	}
	s.withGuest()
	dir, healthy := s.heartbeatDir(), s.Nodes[4]
	s.write(dir, healthy)
	s.Must(os.WriteFile(filepath.Join(dir, s.Nodes[1]), make([]byte, 512), 0o600))
	s.Must(os.Symlink(healthy, filepath.Join(dir, s.Nodes[2])))
	s.Must(os.Mkdir(filepath.Join(dir, s.Nodes[3]), 0o700))
	causes := []string{"storage hangs", "torn", "another node", "is a directory"}
	w := s.watch(hangingDir{os.DirFS(dir), s.victim, s.Context().Done()})
	w.hurry.Store(true)

	bmcs := []*bmc.BMC{s.ownBMC()}
	for _, node := range s.Nodes[1:4] {
		bmcs = append(bmcs, s.startBMC(s.Machine(node), ""))
	}
	c := s.controller(config{
		failover.Options{PowerOff: true, LeaveIsolatedRunning: true, MinHealthyPercent: 1}, fencing.StoreOptions{Heartbeat: w},
	}, s.redfishAt(bmcs...))
	for i, cause := range causes {
		s.isolate(s.Nodes[i])
		c.stepUntil(s.Nodes[i], "a blocker that says "+cause, func(p belay.Progress) bool {
			return slices.ContainsFunc(p.Blockers, func(b belay.Blocker) bool {
				return b.Reason == failover.ReasonHeartbeatUnknown && strings.Contains(b.Message, cause)
			})
		})
	}
	s.wantNothingForced()

	// A heartbeat that cannot be read does not stand against a BMC that says Off.
	s.hardware.PowerOff()
	c.stepUntil(s.victim, "the failover", func(p belay.Progress) bool { return p.Done })
	s.awaitMoved()
}
