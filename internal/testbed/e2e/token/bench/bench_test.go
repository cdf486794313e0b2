package bench_test

import (
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/belay-k8s/belay/cancellation"
)

// race is two managers and their floor.
type race struct {
	bench
	canceller, listener *cancellation.Manager
	floor               floor
}

func newRace(x bench) race { return race{x, x.running(nil), x.running(nil), x.floor()} }

// tokens returns the contexts of n new tokens: a participant's, and a listener's in
// another client.
func (r race) tokens(n int) (here, there []*cancellation.Context) {
	here, there = make([]*cancellation.Context, n), make([]*cancellation.Context, n)
	r.each(n, func(i int) (err error) {
		spec := newSpec()
		if _, err = r.canceller.Open(r.Context(), spec); err != nil {
			return err
		}
		if here[i], err = r.canceller.Join(r.Context(), spec.Subject.UID, cancellation.Participant{Name: "compute"}); err != nil {
			return err
		}
		there[i], err = r.listener.Join(r.Context(), spec.Subject.UID, cancellation.Participant{})
		return err
	})
	return here, there
}

func (r race) bareLeases(n int) []func() error {
	updates := make([]func() error, n)
	seen := inBackground(func() error { return r.floor.await(n, watch.Added) })
	r.each(n, func(i int) (err error) {
		updates[i], err = r.floor.create()
		return err
	})
	r.must(<-seen)
	return updates
}

func inBackground(do func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- do() }()
	return result
}

// inTurns calls both, and changes which goes first.
func inTurns(turn int, a, b func()) {
	if turn%2 == 1 {
		a, b = b, a
	}
	a()
	b()
}

// Each iteration takes 1,000 samples of each, so that there is a 99th percentile.
func BenchmarkCancelLatency(b *testing.B) {
	const perIteration = 1000
	var election func() time.Duration
	withEachClient(b, func(x bench) {
		r := newRace(x)
		var token, bare samples
		for x.Loop() {
			here, there := r.tokens(perIteration)
			updates := r.bareLeases(perIteration)
			for i := range perIteration {
				inTurns(i, func() {
					var sent <-chan error
					token.time(func() {
						sent = inBackground(func() error { return here[i].Cancel("maintenance") })
						<-there[i].Done()
					})
					x.must(<-sent)
				}, func() {
					var sent <-chan error
					bare.time(func() {
						sent = inBackground(updates[i])
						x.must(r.floor.await(1, watch.Modified))
					})
					x.must(<-sent)
				})
			}
		}
		if election == nil {
			election = sync.OnceValue(x.leaderElectionLoss)
		}
		x.ReportMetric(0, "ns/op")
		x.ReportMetric(token.ms(0.5), "ms")
		x.ReportMetric(token.ms(0.99), "ms-p99")
		x.ReportMetric(token.ms(0.5)/bare.ms(0.5), "x-floor")
		x.ReportMetric(token.ms(0.99)/bare.ms(0.99), "x-floor-p99")
		x.ReportMetric(election().Seconds()*1000, "ms-leader-election")
	})
}

// Each iteration times 1,000 cancels until all are seen, 20 times over, and the
// same for bare updates. The figures are medians.
func BenchmarkCancelMany(b *testing.B) {
	const many, rounds = 1000, 20
	withEachClient(b, func(x bench) {
		r := newRace(x)
		var token, bare samples
		for x.Loop() {
			for round := range rounds {
				here, there := r.tokens(many)
				updates := r.bareLeases(many)
				inTurns(round, func() {
					token.time(func() {
						x.each(many, func(i int) error { return here[i].Cancel("maintenance") })
						for _, joined := range there {
							<-joined.Done()
						}
					})
				}, func() {
					bare.time(func() {
						seen := inBackground(func() error { return r.floor.await(many, watch.Modified) })
						x.each(many, func(i int) error { return updates[i]() })
						x.must(<-seen)
					})
				})
			}
		}
		x.ReportMetric(0, "ns/op")
		x.Logf("cancels took %v, and bare updates %v", token, bare)
		x.ReportMetric(token.ms(0.5), "ms")
		x.ReportMetric(token.ms(0.5)/bare.ms(0.5), "x-floor")
	})
}

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// The baseline is the same Leases as the dynamic client lists them, which is what
// an informer would hold.
func BenchmarkIdleTokens(b *testing.B) {
	const idle = 3 * time.Second
	for _, n := range []int{1000, 10000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			for b.Loop() {
				x := newBench(b, false)
				opener, uids := x.manager(nil), make([]types.UID, n)
				x.each(n, func(i int) error {
					spec := newSpec()
					spec.Participants, uids[i] = []cancellation.Participant{{Name: "compute"}}, spec.Subject.UID
					_, err := opener.Open(x.Context(), spec)
					return err
				})
				listed := x.listedBytes()

				var count traffic
				heap, goroutines := liveHeap(), runtime.NumGoroutine()
				m := x.running(&count)
				x.each(n, func(i int) error {
					joined, err := m.Join(x.Context(), uids[i], cancellation.Participant{Name: "compute"})
					if err == nil {
						joined.Done()
					}
					return err
				})
				reads := count.reads.Load()
				time.Sleep(idle)
				heap = liveHeap() - heap
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(heap/float64(n), "heap-B/token")
				b.ReportMetric(heap/listed, "x-unstructured")
				b.ReportMetric(float64(count.watches.Load()), "watches")
				b.ReportMetric(float64(count.reads.Load()-reads), "idle-reads")
				b.ReportMetric(float64(runtime.NumGoroutine()-goroutines), "goroutines")
				runtime.KeepAlive(uids)
			}
		})
	}
}

// The baseline is a live read.
func BenchmarkCheck(b *testing.B) {
	x := newBench(b, false)
	var count traffic
	m, spec := x.running(&count), newSpec()
	_, err := m.Open(x.Context(), spec)
	x.must(err)
	var live samples
	for range 200 {
		live.time(func() { _, err = m.Get(x.Context(), spec.Subject.UID) })
		x.must(err)
	}
	reads := count.reads.Load()
	b.ReportAllocs()
	for b.Loop() {
		if m.Check(spec.Subject.UID) != cancellation.Active {
			b.Fatal("the token is not active")
		}
	}
	b.ReportMetric(float64(count.reads.Load()-reads), "reads")
	b.ReportMetric(b.Elapsed().Seconds()*1000/float64(b.N)/live.ms(0.5), "x-live-read")
}
