package failover

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/powersource"
	"github.com/belay-k8s/belay/internal/volume"
)

// fault is one entry of a schedule. It follows the last after some ticks.
type fault struct {
	ticks          int
	kind           string
	machine, value int
}

var faultKinds = map[string]func(w *world, m *machine, value int){
	"power loss": func(w *world, m *machine, _ int) {
		if m.name != w.controllers[0].Self {
			m.powerOff()
		}
	},
	"cut off":    func(_ *world, m *machine, _ int) { m.cutOff = true },
	"comes back": func(_ *world, m *machine, _ int) { m.powerOn(); m.cutOff = false },
	"boots":      func(_ *world, m *machine, _ int) { m.powerOn() },
	"blips":      func(w *world, m *machine, _ int) { was := m.cutOff; m.cutOff = false; w.kubelet(m); m.cutOff = was },
	"skew": func(_ *world, m *machine, value int) {
		m.skew = time.Duration(value-50)*time.Minute + time.Duration(value)*time.Millisecond
	},
	"power fault": func(_ *world, m *machine, value int) { m.faults[value%2] = powerFault(value / 2 % int(powerFaults)) },
	"lie":         func(_ *world, m *machine, value int) { m.told[value%2].lie = lie(value / 2 % 3) },
	"slow status": func(_ *world, m *machine, value int) { m.statusLag = time.Duration(value%20) * time.Second },
	"distrust cleared": func(_ *world, m *machine, _ int) {
		for i, name := range simFencers {
			if m.beliefs.Sources[name].Distrust != "" {
				m.beliefs, m.told[i].liedIn = m.beliefs.With(name, powersource.Source{}), ""
			}
		}
	},
	"webhook": func(w *world, _ *machine, _ int) { w.webhookDown = !w.webhookDown },
	"API outage": func(w *world, _ *machine, value int) {
		w.apiDown = true
		w.pass(time.Duration(value)*time.Second, nil)
		w.apiDown = false
	},
	"partition": func(w *world, _ *machine, value int) {
		for i, m := range w.machines {
			m.cutOff = m.cutOff || value>>i&1 == 1
		}
	},
	"Node deleted": func(_ *world, m *machine, _ int) { m.node = nil },
	"cordon": func(_ *world, m *machine, _ int) {
		if m.node != nil {
			m.node.Spec.Unschedulable = !m.node.Spec.Unschedulable
		}
	},
	"attested": func(w *world, m *machine, _ int) {
		if m.off && !kube.NodeReady(m.node) {
			w.record(m, fencing.Attested)
		}
	},
	"revoked": func(_ *world, m *machine, _ int) { m.evidence = nil },
	"orphan": func(_ *world, m *machine, _ int) {
		m.attachments = slices.DeleteFunc(m.attachments, func(string) bool { return m.off })
	},
	"medik8s lock": func(w *world, m *machine, _ int) { m.lock.take("medik8s", w.clock.Now()) },
	"called off": func(w *world, m *machine, value int) {
		if m.journal != nil && value%2 == 0 {
			cancel(w.tokens[m.journal.Token])
		} else if m.node != nil {
			m.node.Annotations[cancellation.AnnotationAbort] = "wait"
		}
	},
	"mishap": func(w *world, _ *machine, value int) {
		w.mishap, w.countdown = mishap(value%int(mishaps)), 1+value/int(mishaps)
	},
}

func drawSchedule(seed uint64) (schedule []fault) {
	kinds := []string{"cut off", "cut off", "power loss", "mishap", "mishap", "mishap", "power fault", "power fault", "comes back", "lie", "lie"}
	for kind := range faultKinds {
		kinds = append(kinds, kind)
	}
	slices.Sort(kinds)
	draw := rand.New(rand.NewPCG(seed, 1))
	for range 4 + draw.IntN(14) {
		// Most faults strike the same few machines.
		schedule = append(schedule, fault{draw.IntN(1 + draw.IntN(70)), kinds[draw.IntN(len(kinds))], draw.IntN(1 + draw.IntN(5)), draw.IntN(100)})
	}
	return schedule
}

func drawWorld(seed uint64, storage bool) *world {
	draw := rand.New(rand.NewPCG(seed, 2))
	w := &world{clock: clocktesting.NewFakeClock(epoch), tokens: map[types.UID]*cancellation.Token{}, seen: map[string]int{}}
	planes := []int{0, 1, 3, 5}[draw.IntN(4)]
	for i := range 3 + draw.IntN(3) {
		m := &machine{name: fmt.Sprint("node-", i), controlPlane: i < planes, guests: map[string]bool{}, cuts: map[string]cut{}}
		if draw.IntN(8) == 0 {
			m.told[draw.IntN(2)].lie = alwaysOff
		}
		m.pods = append(m.pods, newPod("agent", "DaemonSet"))
		w.machines, w.homeless = append(w.machines, m), append(w.homeless, fmt.Sprint("vm-", i))
	}
	opts := Options{
		Fencers: stagesNamed(simFencers...)[:1+draw.IntN(2)], PowerOff: draw.IntN(5) > 0,
		Self: []string{OutsideCluster, "node-1"}[draw.IntN(2)], DeleteAttachments: draw.IntN(2) == 0,
	}
	opts.LeaveOff = draw.IntN(2) == 0
	if opts.FenceLonghorn = storage; storage && seed%2 == 0 {
		opts.Fencers, opts.PowerOff = nil, false
	}
	for i := range 1 + draw.IntN(2) {
		opts.LockHolder = fmt.Sprint("controller-", i)
		c := &simController{policy: policyOf(opts), watches: draw.IntN(3) > 0}
		w.restart(c)
		w.controllers = append(w.controllers, c)
	}
	return w
}

// pass lets the time go by, or less if unsettled finds nothing. It returns the last finding.
func (w *world) pass(limit time.Duration, unsettled func(*machine) string) (finding string) {
	for end := w.clock.Now().Add(limit); w.clock.Now().Before(end) && w.failure == nil; {
		w.advance()
		if unsettled != nil && !slices.ContainsFunc(w.machines, func(m *machine) bool {
			finding = unsettled(m)
			if finding != "" {
				finding = m.name + ": " + finding
			}
			return finding != ""
		}) {
			break
		}
	}
	return finding
}

// simulate plays a schedule. Then the equipment is repaired, and every node must
// be failed over or have a true blocker. Then the nodes are too, and nothing may
// be left.
func simulate(seed uint64, storage bool, schedule []fault) *world {
	w := drawWorld(seed, storage)
	w.pass(2*tick, nil)
	for _, f := range schedule {
		w.pass(time.Duration(f.ticks)*tick, nil)
		faultKinds[f.kind](w, w.machines[f.machine%len(w.machines)], f.value)
	}
	w.pass(4*time.Minute, nil)
	w.webhookDown, w.mishap = false, noMishap
	for _, m := range w.machines {
		m.faults, m.told[0].lie, m.told[1].lie = [2]powerFault{}, honest, honest
	}
	if finding := w.pass(10*time.Minute, w.unresolved); finding != "" {
		w.fail("with the faults over, %s", finding)
	}
	if finding := w.pass(5*time.Minute, w.untidy); finding != "" {
		w.fail("with every node repaired, %s", finding)
	}
	for uid, token := range w.tokens {
		if token.Outcome == "" {
			w.fail("token %s is unsettled", uid)
		}
	}
	return w
}

func (w *world) unresolved(m *machine) string {
	c := w.controllers[0]
	last := c.last[m.name]
	isTrue := map[belay.Reason]bool{
		belay.ReasonFencingRequired: m.node == nil || !m.off && !c.PowerOff,
		ReasonOwnNode:               m.name == c.Self,
		ReasonVMIRemains:            len(w.homeless) > 0,
		volume.ReasonDetachPending:  m.node == nil && !c.DeleteAttachments,
	}
	if m.node != nil {
		isTrue[ReasonSourceUnverified], isTrue[ReasonSourceDistrusted] = !m.owedBelief(c), !m.owedBelief(c)
	}
	if c.fencesStorage() {
		isTrue[ReasonVolumeNotFenced] = m.hasPod(unfenceable)
		isTrue[belay.ReasonFencingRequired] = m.node == nil || !slices.ContainsFunc(m.pods, isLauncher)
		// A node that has rebooted, and is cut off, cannot say that its pods have stopped.
		isTrue[ReasonStorageFencePending] = m.fence != nil && m.node != nil && (m.fence.Ended(m.node) || m.node.Spec.Unschedulable)
	}
	if m.node != nil && (!m.off || c.fencesStorage()) {
		isTrue[ReasonExcluded] = m.node.Spec.Unschedulable
		isTrue[ReasonTooFewHealthy] = !w.majority(renewalPeriod, anyMachine)
		isTrue[ReasonQuorum] = m.controlPlane && !w.majority(renewalPeriod, inControlPlane)
		isTrue[ReasonLocked] = m.controlPlane && w.planeLock.holder != m.name && w.planeLock.holder != ""
		isTrue[ReasonCalledOff] = m.journal != nil && m.journal.CalledOff != "" || m.node.Annotations[cancellation.AnnotationAbort] != ""
		isTrue[ReasonNodeNotReady] = !slices.ContainsFunc(m.pods, isLauncher)
	}
	switch {
	case m.alive():
		return w.untidy(m)
	case m.node != nil && hasOurTaint(m.node) && len(m.guests) > 0:
		return "it runs guests under our taint"
	case slices.ContainsFunc(last.reasons(), func(reason belay.Reason) bool { return isTrue[reason] }):
		return ""
	case m.node == nil && m.journal == nil, m.fence != nil && last.done && !slices.ContainsFunc(m.pods, isLauncher):
		return ""
	case !last.done || m.validEvidence() == nil || slices.ContainsFunc(m.pods, isLauncher) || len(m.attachments)+len(m.tickets) > 0:
		return fmt.Sprintf("it is not failed over: %q, blocked by %v", last.verbs(), last.reasons())
	}
	return ""
}

// untidy repairs the machine as often as it takes.
func (w *world) untidy(m *machine) string {
	if m.fence != nil && m.fence.BootID == m.realBootID() {
		m.powerOff()
	}
	m.powerOn()
	m.cutOff = false
	// Only evidence lets belay remove a ticket, so an operator sweeps the orphans.
	m.tickets = slices.DeleteFunc(m.tickets, func(name string) bool { return !slices.Contains(m.attachments, name) })
	if !kube.NodeReady(m.node) || len(m.node.Spec.Taints)+len(m.cuts) > 0 || m.fence != nil || m.journal != nil || m.evidence != nil || w.clock.Now().Before(m.lock.until) || !m.stopsAt.IsZero() {
		return fmt.Sprintf("something is left: the journal %+v, the lock %v", m.journal, m.lock)
	}
	return ""
}

// shrink drops each fault that the failure does not need.
func shrink(seed uint64, storage bool, schedule []fault) []fault {
	for i := len(schedule) - 1; i >= 0; i-- {
		shorter := slices.Delete(slices.Clone(schedule), i, i+1)
		if i < len(shorter) {
			shorter[i].ticks += schedule[i].ticks
		}
		if simulate(seed, storage, shorter).failure != nil {
			schedule = shorter
		}
	}
	return schedule
}

// TestSimulation plays 300 schedules, or 20,000 with BELAY_LONG, starting from BELAY_FIRST_SCHEDULE.
// That is not the seed that CI varies, since some runs of 300 miss a rare case.
func TestSimulation(t *testing.T) {
	playSchedules(t, false, 300, 20_000,
		string(powerOff), string(powerOn), string(forceDeletePod), string(removeTaint), string(releaseVolumes), string(cancelToken),
		string(ReasonTooFewHealthy), string(ReasonQuorum), string(ReasonOwnNode), string(ReasonExcluded), string(ReasonWrongMachine),
		string(ReasonFencersExhausted), string(ReasonSourceUnverified), string(ReasonSourceDistrusted), string(ReasonReadingsConflict),
	)
}

// Half of these worlds have no power source.
func TestSimulationWithStorageFences(t *testing.T) {
	playSchedules(t, true, 150, 5_000, string(powerOff), string(releaseFencedPod), string(markUnmounted), string(removeStorageTaint), string(ReasonTooFewHealthy))
}

func playSchedules(t *testing.T, storage bool, count, long uint64, mustMeet ...string) {
	first, err := strconv.ParseUint(cmp.Or(os.Getenv("BELAY_FIRST_SCHEDULE"), "1"), 10, 64)
	if err != nil {
		t.Fatalf("BELAY_FIRST_SCHEDULE: %v", err)
	}
	if os.Getenv("BELAY_LONG") != "" {
		count = long
	}
	seen := map[string]int{}
	for seed := first; seed < first+count; seed++ {
		w := simulate(seed, storage, drawSchedule(seed))
		if w.failure != nil {
			least := shrink(seed, storage, drawSchedule(seed))
			t.Fatalf("BELAY_FIRST_SCHEDULE=%d: %v\nafter %+v", seed, simulate(seed, storage, least).failure, least)
		}
		for what := range w.seen {
			seen[what]++
		}
	}
	t.Logf("of %d schedules, these many met each: %v", count, seen)
	for _, what := range mustMeet {
		if seen[what] == 0 {
			t.Errorf("no schedule met %q", what)
		}
	}
}
