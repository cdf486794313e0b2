package failover

import (
	"errors"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/powersource"
)

var (
	firstOff = reading{Reading: off.Reading}
	noRoute  = reading{err: errors.New("no route")}
	caught   = powersource.Source{Distrust: "it lied"}
)

func TestOnlyABelievedOffIsEvidence(t *testing.T) {
	// bmc leaves the node one fencer, with that belief and reading.
	bmc := func(source powersource.Source, r reading) func(*policy, *snapshot) {
		return func(p *policy, s *snapshot) {
			p.Fencers, s.beliefs, s.readings = p.Fencers[:1], s.beliefs.With("bmc", source), []reading{r}
		}
	}
	edited := func(r reading, edit func(*reading)) reading { edit(&r); return r }
	unverified, noted := reasons{ReasonSourceUnverified, belay.ReasonFencingRequired}, verbs{saveBeliefs}
	testDecisions(t, dueForPowerOff, map[string]decisionCase{
		"on, then off twice": {change: bmc(readOn, off), writes: verbs{saveBeliefs, recordEvidence}},
		"off once":           {change: bmc(readOn, firstOff), writes: noted, blocked: reasons{ReasonNodeSilent}},
		"never on":           {change: bmc(powersource.Source{}, off), writes: noted, blocked: unverified},
		"on, but another device": {
			change: bmc(readOn, edited(off, func(r *reading) { r.Device = "outlet 11" })), writes: noted, blocked: unverified,
		},
		"on for one feed of two": {change: bmc(powersource.Source{}, edited(running, func(r *reading) { r.Partial = true })), blocked: unverified},
		"off before a renewal":   {change: bmc(powersource.Source{ReadOn: readOn.ReadOn, ReadOff: "earlier"}, off), blocked: unverified},
		"distrusted, and off":    {change: bmc(caught, off), blocked: reasons{ReasonSourceDistrusted, belay.ReasonFencingRequired}},
		"distrusted, and on":     {change: bmc(caught, running), blocked: reasons{ReasonSourceDistrusted, belay.ReasonFencingRequired}},
		"delegated": {
			change: bmc(powersource.Source{}, edited(off, func(r *reading) { r.Delegated = true })), writes: verbs{saveBeliefs, recordEvidence},
		},
		"first on while the node is silent": {
			change: bmc(powersource.Source{}, running), writes: verbs{saveBeliefs, takeLocks, commitToken, saveJournal, powerOff}, blocked: reasons{ReasonPowerOffPending},
		},
		"an unreadable record": {
			change: func(p *policy, s *snapshot) {
				bmc(powersource.Source{}, off)(p, s)
				s.beliefsErr = errors.New("version 2")
			},
			blocked: unverified,
		},
	})
}

func TestADissentOutlastsItsSource(t *testing.T) {
	p, s := dueForPowerOff()
	s.readings = []reading{running, firstOff}
	s.beliefs = p.learn(s)
	s.readings = []reading{noRoute, off}
	if got := decide(p, s); slices.Contains(got.verbs(), recordEvidence) || !slices.Contains(got.reasons(), ReasonSourceUnverified) {
		t.Errorf("once the BMC has failed: %q, blocked by %v", got.verbs(), got.reasons())
	}

	// Here belay has cut the BMC's power, between the two answers.
	p, s = dueForPowerOff()
	s.readings, s.journal.Asked = []reading{running, firstOff}, []string{"pdu"}
	s.beliefs = p.learn(s)
	s.readings = []reading{noRoute, off}
	if got := decide(p, s); !slices.Contains(got.verbs(), recordEvidence) {
		t.Errorf("after our own power-off: %q, blocked by %v", got.verbs(), got.reasons())
	}
}

// watched is a healthy node with one fencer, and a process that steps it.
type watched struct {
	policy  policy
	clock   *clocktesting.FakeClock
	memory  *memory
	node    *corev1.Node
	stored  powersource.Record
	reading reading
	reads   int
	warned  reasons
}

func newWatched(r reading) *watched {
	w := &watched{policy: policyOf(Options{Fencers: stagesNamed("bmc")}), clock: clocktesting.NewFakeClock(epoch), reading: r}
	w.memory, w.node = newMemory(w.clock), newNode("a", corev1.ConditionTrue)
	w.node.Status.NodeInfo.BootID = "first"
	return w
}

// live lets the node renew its Lease for that long.
func (w *watched) live(period time.Duration) {
	for range period / renewalPeriod {
		w.clock.Step(renewalPeriod)
		s := snapshot{name: "a", renewed: w.clock.Now()}
		w.memory.place(w.policy, &s, &fencing.Target{Node: w.node, Renewed: s.renewed})
		w.memory.placeBeliefs(w.policy, &s, w.stored)
		if len(w.memory.toRead(w.policy, s)) > 0 {
			s.readings, w.reads = []reading{w.reading}, w.reads+1
			w.memory.sawReadings(w.policy, &s, w.clock.Now())
		}
		decided := decide(w.policy, s)
		for _, write := range decided.writes {
			w.stored = write.beliefs
		}
		for _, warning := range decided.warnings {
			w.warned = with(w.warned, warning.Reason)
		}
		if decided.checked {
			w.memory.checked(w.policy, "a")
		}
	}
}

func TestHowOftenAHealthyNodesSourceIsRead(t *testing.T) {
	for name, tc := range map[string]struct {
		reading     reading
		least, most int
		warned      reasons
	}{
		"sound":       {running, 12, 15, nil},
		"unreachable": {noRoute, 14, 18, reasons{ReasonFencerFailed}},
		"always off":  {firstOff, 14, 18, reasons{ReasonSourceUnverified, ReasonSourceDistrusted}},
	} {
		w := newWatched(tc.reading)
		if w.live(time.Hour); w.reads < tc.least || w.reads > tc.most || !slices.Equal(w.warned, tc.warned) {
			t.Errorf("%s: %d readings in an hour, and the warnings %v", name, w.reads, w.warned)
		}
	}
}

func TestEachBootEarnsItsOwnBelief(t *testing.T) {
	w := newWatched(running)
	w.live(renewalPeriod)
	w.node.Status.NodeInfo.BootID, w.reading = "second", noRoute
	if w.live(renewalPeriod); w.reads != 2 || len(w.stored.During("second").Sources) > 0 {
		t.Errorf("after %d readings, the new boot has %+v", w.reads, w.stored.During("second"))
	}
}

func TestAnOffThatANodeOutlives(t *testing.T) {
	for bootID, distrusted := range map[string]bool{"first": true, "second": false} {
		w := newWatched(firstOff)
		w.live(renewalPeriod)
		// A kubelet that has booted may renew its Lease before it reports its boot ID.
		w.reading = running
		w.live(2 * renewalPeriod)
		w.node.Status.NodeInfo.BootID = bootID
		w.live(time.Minute)
		w.node.Status.NodeInfo.BootID = "third"
		w.live(time.Hour)
		if got := w.stored.Sources["bmc"]; (got.Distrust != "") != distrusted || (got.ReadOn == "") != distrusted {
			t.Errorf("back with the %s boot ID: %+v", bootID, got)
		}
	}
}

func TestASourceThatFailsHasSixSecondsToDissent(t *testing.T) {
	p, s := dueForPowerOff()
	clock := clocktesting.NewFakeClock(epoch)
	m := newMemory(clock)
	for i, confirmed := range []bool{false, false, false, true} {
		s.readings = []reading{noRoute, firstOff}
		if m.sawReadings(p, &s, clock.Now()); s.readings[1].confirmed != confirmed {
			t.Errorf("reading %d: confirmed is %t", i+1, !confirmed)
		}
		clock.Step(2 * time.Second)
	}
}

func TestTheGraceStartsAgainWhenAFencerComesBack(t *testing.T) {
	p, s := dueForPowerOff()
	clock := clocktesting.NewFakeClock(epoch)
	m := newMemory(clock)
	for i, step := range []struct {
		bmc      reading
		restarts bool
	}{
		{noRoute, false}, {running, true}, {running, false},
		{noRoute, false}, {running, false}, // One failure is no outage of the network.
		{noRoute, false}, {noRoute, false}, {running, true},
	} {
		clock.Step(renewalPeriod)
		m.edit("a", func(r *nodeState) { r.calm = epoch })
		s.readings = []reading{step.bmc, {err: fencing.ErrNotManaged}}
		if m.sawReadings(p, &s, clock.Now()); m.recall("a").calm.IsZero() != step.restarts {
			t.Errorf("step %d: want %+v", i, step)
		}
	}
}

func TestAStalledReleaseReadsItsSourceAgain(t *testing.T) {
	p, s := fenced()
	s.evidence.Method = "pdu"
	m := newMemory(clocktesting.NewFakeClock(epoch))
	if got := m.toRead(p, s); got != nil {
		t.Errorf("a release that has just begun reads %v", got)
	}
	s.fencedFor = time.Minute
	if got := m.toRead(p, s); !slices.Equal(got, []int{1}) {
		t.Errorf("a stalled release reads %v", got)
	}
	s.readings = []reading{{err: fencing.ErrNotManaged}, {Reading: fencing.Reading{State: fencing.Powered}}}
	if got := decide(p, s).verbs(); !slices.Equal(got, verbs{revokeEvidence}) {
		t.Errorf("with its outlet on again: %q", got)
	}
}

func TestWhatWasPoweredOffIsStartedAgain(t *testing.T) {
	clean := func() (policy, snapshot) {
		p, s := fenced()
		s.journal.Token, s.journal.Asked, s.journal.Cleared, s.journal.Verified = "", []string{"bmc"}, true, true
		return p, s
	}
	testDecisions(t, clean, map[string]decisionCase{
		"by default":  {writes: verbs{takeLocks, powerOn}},
		"told not to": {change: func(p *policy, _ *snapshot) { p.LeaveOff = true }, done: true},
		"attested":    {change: func(_ *policy, s *snapshot) { s.evidence.Strength = fencing.Attested }, done: true},
		"cordoned":    {change: func(_ *policy, s *snapshot) { s.node.Spec.Unschedulable = true }, done: true},
		"annotated":   {change: func(_ *policy, s *snapshot) { s.node.Annotations[cancellation.AnnotationAbort] = "" }, done: true},
	})
}
