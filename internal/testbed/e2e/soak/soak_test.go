// Package soak_test runs many migrations, with random aborts and faults, and checks
// that the cluster's status shows every stall and nothing else. It is
// skipped unless BELAY_SOAK says how many, as `make soak` does.
package soak_test

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/backups"
)

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == controllerCommand {
		os.Exit(runController(os.Args[2:]))
	}
	testbed.Main(m, testbed.Options{CRDs: []string{"kubevirt", "longhorn", "harvester", "snapshots"}})
}

const (
	// atOnce is how many migrations make a round.
	atOnce = 10
	// The controller remembers the UIDs of its last 16,384 migrations, which this
	// allows for. A token that leaked would be several times as large.
	heapPerMigration = 768
	heapSlack        = 256 << 10
)

// TestSoak kills the controller only in the first two fifths of the rounds. One
// process lives through the rest, and is measured at half time and at the end.
func TestSoak(t *testing.T) {
	if os.Getenv("BELAY_SOAK") == "" {
		t.Skip("run it with make soak")
	}
	total, seed := positive(t, "BELAY_SOAK", ""), positive(t, "BELAY_SEED", "1")
	width := max(1, min(atOnce, total/4))
	rounds := (total + width - 1) / width
	w := newWorld(t, width)
	draw := rand.New(rand.NewPCG(uint64(seed), 0))

	stopWatching := w.watchStatus(t, time.Minute)
	var base usage
	started, done, measuredFrom := time.Now(), 0, 0
	for round := range rounds {
		if round == rounds/2 {
			base, measuredFrom = w.restingUsage(), done
		}
		w.Journal.Clear()
		count := min(width, total-done)
		if err := w.playRound(draw, count, 5*round < 2*rounds && round < rounds/2); err != nil {
			t.Fatalf("seed %d, round %d: %v", seed, round+1, err)
		}
		if done += count; (round+1)%10 == 0 {
			t.Logf("%d migrations in %s; %s", done, time.Since(started).Round(time.Second), w.usage())
		}
	}

	end := w.restingUsage()
	t.Logf("at rest after %d migrations: %s; after %d: %s", measuredFrom, base, done, end)
	harvester, err := backups.Start(w.World)
	w.Must(err)
	stopWatching()
	stopWatching = w.watchStatus(t, 15*time.Second)
	w.drainAmidBackups(harvester)
	stopWatching()
	w.findStalls(harvester)
	t.Logf("seed %d:\n%s", seed, &w.counts)
	// A resource is watched from its first use, which a rare fault can bring late.
	const perWatch, resources = 6, 20
	if end.Watches > resources || end.Goroutines > base.Goroutines+perWatch*(end.Watches-base.Watches) {
		t.Errorf("at first %s, and now %s", base, end)
	}
	if limit := base.Heap + heapSlack + heapPerMigration*(done-measuredFrom); end.Heap > limit {
		t.Errorf("the heap grew from %d to %d bytes, which is over %d", base.Heap, end.Heap, limit)
	}
}

func positive(t *testing.T, variable, fallback string) int {
	text := cmp.Or(os.Getenv(variable), fallback)
	n, err := strconv.Atoi(text)
	if err != nil || n < 1 {
		t.Fatalf("%s is %q, not a positive whole number", variable, text)
	}
	return n
}

// playRound migrates some VMs at once, among faults that each end by themselves.
func (w *world) playRound(draw *rand.Rand, count int, mayKill bool) error {
	group, ctx := errgroup.WithContext(w.Context())
	for _, g := range w.guests[:count] {
		p := drawPlan(draw)
		w.Logf("%s: %s", g.Name, p)
		group.Go(func() error {
			if err := w.migrate(ctx, g, p); err != nil {
				return fmt.Errorf("%s: %w; %s", p, err, g)
			}
			return nil
		})
	}
	for _, f := range w.drawFaults(draw, mayKill) {
		group.Go(func() error { return w.inflict(ctx, f) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	if violations := w.Truth.TakeViolations(); len(violations) > 0 {
		return fmt.Errorf("safety violations: %q", violations)
	}
	_, err := w.controller.measure()
	return err
}

// counts says what a run really did.
type counts struct {
	mu sync.Mutex
	of map[string]int
}

func (c *counts) add(what string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.of == nil {
		c.of = map[string]int{}
	}
	c.of[what]++
}

func (c *counts) String() (text string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, what := range slices.Sorted(maps.Keys(c.of)) {
		text += fmt.Sprintf("%6d %s\n", c.of[what], what)
	}
	return text
}
