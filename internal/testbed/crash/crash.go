// Package crash kills a controller before and after each of its writes, and has
// a fresh one finish the job.
package crash

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/testbed"
)

// Scenario is one run of a workflow, in a cell of its own.
type Scenario struct {
	Cell *testbed.Cell
	// Roles are the controller's RBAC roles.
	Roles []string
	// Cached are the resources of which a host may lend its caches.
	Cached []schema.GroupVersionResource
	// BeforeWrite, if set, is added to each controller's Client.Before.
	BeforeWrite func(testbed.Write) error
	// Controller is one process. It builds all that it needs from the host, and
	// returns when ctx ends. It runs on another goroutine, so it must not call t.Fatal.
	Controller func(ctx context.Context, host belay.Host) error
	// Play runs once the controllers have been started. It sets the work off,
	// waits for its end, and checks the outcome.
	Play func()
}

// mode is the company that the controller is in.
type mode string

const (
	alone  mode = "alone"
	paired mode = "with a second controller"
	stale  mode = "with stale caches"
)

// point is the moment of a death: before or after the nth write of a kind.
type point struct {
	kind  string
	nth   int
	after bool
}

func (p point) String() string {
	when := "before"
	if p.after {
		when = "after"
	}
	return fmt.Sprintf("%s %s #%d", when, p.kind, p.nth)
}

// Test plays the scenario once to learn its writes, and then with a death at
// each: alone, beside a second controller, and with stale caches. That needs
// BELAY_LONG; without it, BELAY_SEED draws one point and one of the three.
//
// The setup must not call t.Parallel.
func Test(t *testing.T, setup func(*testing.T) Scenario) {
	var points []point
	if !t.Run("undisturbed", func(t *testing.T) { points = play(t, setup(t), alone, point{}).points() }) {
		return
	}
	if len(points) == 0 {
		t.Fatal("the controller wrote nothing, so it has no crash point")
	}
	modes := []mode{alone, paired, stale}
	if os.Getenv("BELAY_LONG") == "" {
		// The name keeps every workflow from drawing the same mode.
		seed := seed(t)
		draw := rand.New(rand.NewPCG(seed, uint64(crc32.ChecksumIEEE([]byte(t.Name())))))
		modes, points = []mode{modes[draw.IntN(len(modes))]}, []point{points[draw.IntN(len(points))]}
		t.Logf("BELAY_SEED=%d draws: %s, %s", seed, points[0], modes[0])
		record(t, fmt.Sprintf("Crash point of %s with BELAY_SEED=%d: %s, %s\n", t.Name(), seed, points[0], modes[0]))
	}
	for _, m := range modes {
		for _, at := range points {
			t.Run(fmt.Sprintf("%s %s", at, m), func(t *testing.T) {
				t.Parallel()
				if !play(t, setup(t), m, at).struck() && !t.Failed() {
					t.Skip("the outcome was right, but this run needed fewer such writes")
				}
			})
		}
	}
}

// record adds the line to the file that BELAY_CRASH_LOG names: go test shows nothing of a
// test that passes.
func record(t *testing.T, line string) {
	path := os.Getenv("BELAY_CRASH_LOG")
	if path == "" {
		return
	}
	file, err := os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
	if err == nil {
		_, err = file.WriteString(line)
		err = errors.Join(err, file.Close())
	}
	if err != nil {
		t.Error(err)
	}
}

func seed(t *testing.T) uint64 {
	text, set := os.LookupEnv("BELAY_SEED")
	if !set {
		return 1
	}
	n, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		t.Fatalf("BELAY_SEED: %v", err)
	}
	return n
}

// play keeps the mode's number of controllers running, and replaces the one that dies.
func play(t *testing.T, s Scenario, m mode, at point) *trap {
	count := 1
	if m == paired {
		count = 2
	}
	trap := newTrap(at)
	processes := make([]*process, count+1)
	for i := range processes {
		processes[i] = newProcess(t, s, trap, m == stale)
	}
	for _, p := range processes[:count] {
		p.start(nil)
	}
	processes[count].start(trap.sprung)
	s.Play()
	for _, p := range processes {
		p.stop()
	}
	return trap
}

// RunAll runs a process's loops, such as a token manager's and a workflow's, until
// ctx ends or one fails.
func RunAll(ctx context.Context, loops ...func(context.Context) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, loop := range loops {
		group.Go(func() error { return loop(ctx) })
	}
	return group.Wait()
}
