package failover

import (
	"errors"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/powersource"
	"github.com/belay-k8s/belay/internal/pulse"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
)

type (
	verbs   = []verb
	reasons = []belay.Reason
)

// decisionCase changes one thing in a snapshot, and says what must follow.
type decisionCase struct {
	change  func(*policy, *snapshot)
	writes  verbs
	blocked reasons
	done    bool
}

func testDecisions(t *testing.T, base func() (policy, snapshot), cases map[string]decisionCase) {
	for name, tc := range cases {
		t.Run(name, func(t *testing.T) {
			p, s := base()
			if tc.change != nil {
				tc.change(&p, &s)
			}
			got := decide(p, s)
			if !slices.Equal(got.verbs(), tc.writes) || !slices.Equal(got.reasons(), tc.blocked) || got.done != tc.done {
				t.Errorf("got %q, blocked by %v, done %t\nwant %q, blocked by %v, done %t", got.verbs(), got.reasons(), got.done, tc.writes, tc.blocked, tc.done)
			}
			if err := got.malformed(); err != nil {
				t.Error(err)
			}
		})
	}
}

var (
	running = reading{Reading: fencing.Reading{State: fencing.Running}}
	off     = reading{Reading: fencing.Reading{State: fencing.Off, Strength: fencing.Observed}, confirmed: true}
	assumed = reading{Reading: fencing.Reading{State: fencing.Rebooted, Strength: fencing.Assumed}, confirmed: true}
	unknown = reading{}

	readOn = powersource.Source{ReadOn: running.device()}
)

// beating is a Heartbeat that is configured. The snapshot has its pulse.
type beating struct{ pulse.Heartbeat }

// dueForPowerOff is a node that runs on, cut off, with every guard content.
func dueForPowerOff() (policy, snapshot) {
	return policyOf(Options{Fencers: stagesNamed("bmc", "pdu"), PowerOff: true, Self: "c"}), snapshot{
		name: "a", node: newNode("a", corev1.ConditionUnknown), outage: "o1", now: epoch,
		journal: journal{Node: "a", Outage: "o1", Token: "t1"}, stored: &corev1.ConfigMap{},
		silentFor: time.Minute, unreadyFor: time.Minute, calmFor: time.Minute,
		beliefs:  powersource.Record{Node: "a", Sources: map[string]powersource.Source{"bmc": readOn, "pdu": readOn}},
		readings: []reading{running, unknown}, token: &cancellation.Token{State: cancellation.Active},
		peers: []peer{{selected: true}, {selected: true, healthy: true}, {selected: true, healthy: true}},
	}
}

func TestGuards(t *testing.T) {
	held := func(reason belay.Reason, change func(*policy, *snapshot)) decisionCase {
		return decisionCase{change: change, blocked: reasons{reason}}
	}
	allowed := func(change func(*policy, *snapshot)) decisionCase {
		return decisionCase{change: change, writes: verbs{takeLocks, commitToken, saveJournal, powerOff}, blocked: reasons{ReasonPowerOffPending}}
	}
	// role gives the node a role, and the cluster that many others with it.
	role := func(label string, healthy, unhealthy int) func(*policy, *snapshot) {
		return func(_ *policy, s *snapshot) {
			s.node.Labels[label] = "true"
			member := peerOf(s.node)
			for i := range 1 + healthy + unhealthy {
				member.healthy = i < healthy
				s.peers = append(s.peers, member)
			}
		}
	}
	heartbeat := func(pulse pulse.State, err error) func(*policy, *snapshot) {
		return func(p *policy, s *snapshot) {
			p.LeaveIsolatedRunning, p.store.Heartbeat, s.pulse, s.pulseErr = true, beating{}, pulse, err
		}
	}
	testDecisions(t, dueForPowerOff, map[string]decisionCase{
		"all content":         allowed(nil),
		"not configured":      held(belay.ReasonFencingRequired, func(p *policy, _ *snapshot) { p.PowerOff = false }),
		"still Ready":         held(ReasonNodeSilent, func(_ *policy, s *snapshot) { s.node = newNode("a", corev1.ConditionTrue) }),
		"within the grace":    held(ReasonNodeSilent, func(_ *policy, s *snapshot) { s.unreadyFor = 29 * time.Second }),
		"just after a storm":  held(ReasonNodeSilent, func(_ *policy, s *snapshot) { s.calmFor = 29 * time.Second }),
		"own node":            held(ReasonOwnNode, func(p *policy, _ *snapshot) { p.Self = "a" }),
		"excluded":            held(ReasonExcluded, func(_ *policy, s *snapshot) { s.node.Labels[labelExcluded] = "true" }),
		"in maintenance":      held(ReasonExcluded, func(_ *policy, s *snapshot) { s.node.Annotations[annotationMaintenance] = "completed" }),
		"about to be drained": held(ReasonExcluded, func(_ *policy, s *snapshot) { s.node.Annotations[annotationDrainRequested] = "true" }),
		"drained by medik8s":  held(ReasonExcluded, func(_ *policy, s *snapshot) { s.node.Spec.Taints = []corev1.Taint{{Key: taintMaintenance}} }),
		"cordoned":            held(ReasonExcluded, func(_ *policy, s *snapshot) { s.node.Spec.Unschedulable = true }),
		"half are silent":     held(ReasonTooFewHealthy, func(_ *policy, s *snapshot) { s.peers = append(s.peers, peer{selected: true}) }),
		"others are silent":   allowed(func(_ *policy, s *snapshot) { s.peers = append(s.peers, peer{}, peer{}) }),

		"one of three in the control plane": allowed(role(labelControlPlane, 2, 0)),
		"the second of three":               held(ReasonQuorum, role(labelControlPlane, 1, 1)),
		"the second of four":                held(ReasonQuorum, role(labelMaster, 2, 1)),
		"the only one":                      held(ReasonQuorum, role(labelControlPlane, 0, 0)),
		"the second of three etcd members":  held(ReasonQuorum, role(labelEtcd, 1, 1)),
		"the last API server, apart from etcd": held(ReasonQuorum, func(p *policy, s *snapshot) {
			role(labelControlPlane, 0, 0)(p, s)
			s.peers = append(s.peers, peer{etcd: true, healthy: true})
		}),

		"heartbeat alive":      held(ReasonHeartbeatAlive, heartbeat(pulse.Alive, nil)),
		"heartbeat unwatched":  held(ReasonHeartbeatUnknown, heartbeat(pulse.Unknown, nil)),
		"heartbeat unreadable": held(ReasonHeartbeatUnknown, heartbeat(pulse.Silent, errors.New("stale handle"))),
		"heartbeat silent":     allowed(heartbeat(pulse.Silent, nil)),
		"no heartbeat here":    allowed(heartbeat(pulse.Unknown, fencing.ErrNotManaged)),

		"no token yet": {change: func(_ *policy, s *snapshot) { s.token = nil }, writes: verbs{saveJournal, openToken}},
		"annotated":    {change: func(_ *policy, s *snapshot) { s.node.Annotations[cancellation.AnnotationAbort] = "" }, writes: verbs{cancelToken}},
		"annotated, with the token committed": held(ReasonCalledOff, func(_ *policy, s *snapshot) {
			s.node.Annotations[cancellation.AnnotationAbort], s.token.State = "", cancellation.Committed
		}),
		"the fencer cannot be read": {
			change: func(_ *policy, s *snapshot) { s.readings[0] = reading{err: errors.New("no route")} },
			writes: verbs{takeLocks, saveJournal}, blocked: reasons{ReasonFencerFailed},
		},
		"cancelled": {
			change: func(_ *policy, s *snapshot) {
				s.token.State, s.token.Cause.Kind = cancellation.Cancelled, "Backdated"
			},
			writes: verbs{saveJournal, settleToken, saveJournal}, blocked: reasons{ReasonCalledOff},
		},
		"called off, and the token collected": held(ReasonCalledOff, func(_ *policy, s *snapshot) {
			s.token, s.journal.Token, s.journal.CalledOff = nil, "", "no"
		}),
		"failed over already": held(ReasonNodeNotReady, func(_ *policy, s *snapshot) { s.journal.Cleared = true }),
		"Harvester's timer runs": {
			change: func(p *policy, s *snapshot) {
				p.PowerOff, s.forceReset = false, &harvester.ForceResetPolicy{Enabled: true}
			},
			blocked: reasons{belay.ReasonFencingRequired, ReasonUnfencedRelease},
		},
	})
}

func TestReadings(t *testing.T) {
	readOnly := func() (policy, snapshot) {
		p, s := dueForPowerOff()
		p.PowerOff = false
		return p, s
	}
	read := func(readings ...reading) func(*policy, *snapshot) {
		return func(_ *policy, s *snapshot) { s.readings = readings }
	}
	failed := func(err error) reading { return reading{Reading: off.Reading, err: err} }
	unfenced := func(reason belay.Reason) reasons { return reasons{reason, belay.ReasonFencingRequired} }
	testDecisions(t, readOnly, map[string]decisionCase{
		"off":                  {change: read(off, unknown), writes: verbs{saveBeliefs, recordEvidence}},
		"off, by the second":   {change: read(failed(errors.New("no route")), off), writes: verbs{saveBeliefs, recordEvidence}},
		"stopping":             {change: read(reading{Reading: fencing.Reading{State: fencing.Stopping, Strength: fencing.Observed}}, unknown), blocked: reasons{belay.ReasonFencingRequired}},
		"an error":             {change: read(failed(errors.New("no route")), unknown), blocked: unfenced(ReasonFencerFailed)},
		"another machine":      {change: read(failed(evidence.ErrWrongMachine), unknown), blocked: unfenced(ReasonWrongMachine)},
		"not managed":          {change: read(failed(fencing.ErrNotManaged), unknown), blocked: reasons{belay.ReasonFencingRequired}},
		"contradicted":         {change: read(off, running), writes: verbs{saveBeliefs}, blocked: unfenced(ReasonReadingsConflict)},
		"without a strength":   {change: read(reading{Reading: fencing.Reading{State: fencing.Off}}, unknown), writes: verbs{saveBeliefs}, blocked: unfenced(ReasonFencerFailed)},
		"assumed":              {change: read(assumed, unknown), writes: verbs{saveBeliefs}, blocked: unfenced(ReasonAssumedNotAllowed)},
		"assumed, and allowed": {change: func(p *policy, s *snapshot) { p.store.AllowAssumed, s.readings[1] = true, assumed }, writes: verbs{saveBeliefs, recordEvidence}},
		"off, says our own":    {change: func(p *policy, s *snapshot) { p.Self, s.readings[0] = "a", off }, writes: verbs{saveBeliefs}, blocked: reasons{ReasonOwnNode}},
		"off, but beating": {
			change: func(p *policy, s *snapshot) {
				p.store.Heartbeat, s.pulse, s.readings[0] = beating{}, pulse.Alive, off
			},
			writes: verbs{saveBeliefs}, blocked: reasons{ReasonHeartbeatAlive},
		},
		"our taint, without evidence": {
			change: func(_ *policy, s *snapshot) {
				s.node.Spec.Taints, s.remains.pods = []corev1.Taint{ourTaint}, []*corev1.Pod{newPod("db", "StatefulSet")}
			},
			writes: verbs{removeTaint},
		},
	})
}

func TestFencersTakeTurns(t *testing.T) {
	p, s := dueForPowerOff()
	s.token.State = cancellation.Committed
	stopping := reading{Reading: fencing.Reading{State: fencing.Stopping}}
	for i, want := range []struct {
		after     time.Duration
		bmc       reading
		asked     string
		exhausted bool
	}{
		{0, stopping, "bmc", false}, // A shutdown that hangs is forced too.
		{time.Second, stopping, "", false},
		{58 * time.Second, running, "bmc", false},
		{time.Second, running, "pdu", false},
		{time.Minute, stopping, "bmc", true},
		{time.Second, reading{err: evidence.ErrWrongMachine}, "pdu", true},
		{time.Minute, reading{err: errors.New("no route")}, "", true},
		{time.Second, running, "bmc", true},
	} {
		s.now, s.readings[0] = s.now.Add(want.after), want.bmc
		got, asked := decide(p, s), ""
		for _, w := range got.writes {
			if w.verb == powerOff {
				asked += p.Fencers[w.fencer].Fencer.Name()
			}
		}
		if asked != want.asked || slices.Contains(got.reasons(), ReasonFencersExhausted) != want.exhausted {
			t.Errorf("step %d asked %q, blocked by %v; want %+v", i, asked, got.reasons(), want)
		}
		s.journal = got.saved
	}
}
