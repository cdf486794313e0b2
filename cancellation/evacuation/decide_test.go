package evacuation

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

const drainUID = "n1-drain-1"

var (
	noon = time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC)
	vm1  = types.NamespacedName{Namespace: "demo", Name: "vm1"}
)

// edit changes a node that has one VM, and a drain that opened a minute ago.
type edit func(*snapshot, *guest)

func nodeWith(edits ...edit) *snapshot {
	g := &guest{key: vm1, uid: "vmi-1", strategy: kubevirt.EvictLiveMigrate}
	s := &snapshot{
		opts: Options{HeadStart: 30 * time.Second}, now: noon, node: "node-1", nodeUID: "n1", drainKey: kubevirt.DefaultDrainTaintKey, guests: []*guest{g},
		drain: cancellation.Token{Subject: cancellation.Subject{UID: drainUID}, State: cancellation.Active, Opened: noon.Add(-time.Minute), Facts: map[string]string{}},
	}
	for _, change := range edits {
		change(s, g)
	}
	return s
}

func noDrain(s *snapshot, _ *guest) { s.drain = cancellation.Token{} }
func marked(_ *snapshot, g *guest)  { g.marked = true }
func tainted(s *snapshot, _ *guest) { s.tainted = true }
func maintained(s *snapshot, _ *guest) {
	s.maintenance = []belay.Ref{{Kind: "NodeMaintenance", Name: "nm"}}
}
func byHarvester(s *snapshot, _ *guest) { s.maintenanceMode = true }
func requested(s *snapshot, _ *guest)   { s.drain.Facts[factRequested] = "me" }
func stuck(_ *snapshot, g *guest)       { g.immovable = "DisksNotLiveMigratable" }
func left(s *snapshot, _ *guest)        { s.guests = nil }
func justOpened(s *snapshot, _ *guest)  { s.drain.Opened = noon }
func cordonKey(s *snapshot, _ *guest)   { s.drainKey = corev1.TaintNodeUnschedulable }

func upgraded(s *snapshot, _ *guest) { s.tainted, s.upgrading = true, true }
func silent(s *snapshot, _ *guest)   { s.silent = true }

func cancelledBy(kind cancellation.CauseKind) edit {
	return func(s *snapshot, g *guest) {
		cancelledAtNoon(s, g)
		s.drain.Cause.Kind = kind
	}
}

func cancelledAtNoon(s *snapshot, _ *guest) {
	s.drain.State, s.drain.Cause.At = cancellation.Cancelled, noon
}

func strategy(name string) edit { return func(_ *snapshot, g *guest) { g.strategy = name } }
func options(opts Options) edit { return func(s *snapshot, _ *guest) { s.opts = opts } }
func inList(fact string) edit {
	return func(s *snapshot, g *guest) { s.drain.Facts[fact] = "0," + g.id() }
}

// evacuation is KubeVirt's, and has a token with no parent.
func evacuation(name string, changes ...func(*move)) move {
	m := move{key: types.NamespacedName{Namespace: "demo", Name: name}, from: "node-1", created: noon.Add(-10 * time.Second)}
	m.token.State = cancellation.Active
	for _, change := range changes {
		change(&m)
	}
	return m
}

func ours(m *move)      { m.by = "belay" }
func handedOff(m *move) { m.handedOff = true }
func adopted(m *move)   { m.token.Parent = drainUID }

func createdAt(offset time.Duration) func(*move) {
	return func(m *move) { m.created = noon.Add(offset) }
}

func moving(moves ...move) edit { return func(_ *snapshot, g *guest) { g.moves = moves } }

func repeating(m move, twin bool) edit {
	return func(s *snapshot, _ *guest) {
		s.guests, s.repeats = nil, []repeat{{move: m, vm: vm1, now: "node-2", twin: twin}}
	}
}

func unsettledToken(_ *snapshot, g *guest) {
	g.tokens = []cancellation.Token{{State: cancellation.Cancelled}}
}

func summary(p plan) string {
	var parts []string
	if p.open {
		parts = append(parts, "open")
	}
	for _, m := range p.adopt {
		parts = append(parts, "adopt "+m.key.Name)
	}
	for _, each := range p.aborts {
		parts = append(parts, "abort "+each.key.Name)
	}
	for range p.due {
		parts = append(parts, "create")
	}
	for _, blocker := range p.blockers {
		parts = append(parts, string(blocker.Reason))
	}
	if p.outcome != "" {
		parts = append(parts, string(p.outcome))
	}
	return strings.Join(parts, ", ")
}

func TestDecide(t *testing.T) {
	external := strategy(kubevirt.EvictExternal)
	for _, c := range []struct {
		name, want string
		node       *snapshot
	}{
		{"a node at rest", "", nodeWith(noDrain)},
		{"a mark opens a drain", "open", nodeWith(noDrain, marked)},
		{"so does KubeVirt's evacuation", "open", nodeWith(noDrain, moving(evacuation("k")))},
		{"but not a lone Move", "", nodeWith(noDrain, moving(evacuation("b", ours)))},
		{"nor a taint that moves no VM", "", nodeWith(noDrain, tainted, strategy("None"))},
		{"nor one on a VM that may stay", "", nodeWith(noDrain, tainted, stuck, strategy(kubevirt.EvictLiveMigrateIfPossible))},

		{"a marked VM is KubeVirt's to move", "Evacuating", nodeWith(marked, requested)},
		{"so is a tainted node's", "Evacuating", nodeWith(tainted, maintained)},
		{"its migration is adopted", "adopt k, Evacuating", nodeWith(marked, moving(evacuation("k")))},
		{"once", "Evacuating", nodeWith(marked, moving(evacuation("k", adopted)))},
		{"an ordinary migration is only awaited", "Evacuating", nodeWith(requested, moving(evacuation("m", func(m *move) { m.from = "" })))},
		{"a request moves any VM", "create, Evacuating", nodeWith(requested, strategy("None"))},
		{"at once", "create, Evacuating", nodeWith(requested, maintained, justOpened)},
		{"a maintenance has a head start", "Evacuating", nodeWith(maintained, justOpened)},
		{"which ends", "create, Evacuating", nodeWith(maintained)},
		{"Harvester's does not", "Evacuating", nodeWith(byHarvester)},
		{"External is another's", "ExternalEviction", nodeWith(marked, external)},
		{"unless asked", "create, Evacuating", nodeWith(marked, external, options(Options{MoveExternal: true}))},
		{"a VM that cannot migrate", "NotMigratable", nodeWith(marked, stuck)},
		{"an earlier abort comes first", "EarlierMigrationUnsettled", nodeWith(requested, unsettledToken)},
		{"one attempt, by the list", "EvacuationAttemptEnded", nodeWith(requested, inList(factTried))},
		{"by its trace", "EvacuationAttemptEnded", nodeWith(requested, func(_ *snapshot, g *guest) { g.drains = []types.UID{drainUID} })},
		{"or by AbortVM", "EvacuationAttemptEnded", nodeWith(requested, func(s *snapshot, g *guest) { s.drain.Facts[factSpared(g)] = "true" })},
		{"another drain's attempt does not count", "create, Evacuating", nodeWith(requested, func(_ *snapshot, g *guest) { g.drains = []types.UID{"", "n1-drain-0"} })},

		{"a cancel makes nothing", "Aborted", nodeWith(requested, cancelledAtNoon)},
		{"and names each trigger", "EvacuationWillReturn, EvacuationWillReturn, EvacuationWillReturn", nodeWith(marked, tainted, byHarvester, cancelledAtNoon)},
		{"it reaches what is older", "adopt k, Evacuating", nodeWith(cancelledAtNoon, moving(evacuation("k")))},
		{"and what the drain made", "adopt b, Evacuating", nodeWith(cancelledAtNoon, moving(evacuation("b", ours, createdAt(time.Second), func(m *move) { m.drain = drainUID })))},
		{"never a replacement", "Evacuating", nodeWith(cancelledAtNoon, moving(evacuation("k", createdAt(0))))},
		{"even if the clocks put it earlier", "Evacuating", nodeWith(cancelledAtNoon, moving(evacuation("k", createdAt(-1500*time.Millisecond))))},

		{"an upgrade's migration gets no parent", "Evacuating", nodeWith(upgraded, moving(evacuation("k")))},
		{"whose deadline would abort it", "EvacuationWillReturn, Evacuating", nodeWith(upgraded, cancelledBy(cancellation.CauseDeadline), moving(evacuation("k")))},
		{"or whose lapse", "EvacuationWillReturn, Evacuating", nodeWith(upgraded, cancelledBy(cancellation.CauseLapsed), moving(evacuation("k")))},
		{"or whose own parent's", "EvacuationWillReturn, Evacuating", nodeWith(upgraded, cancelledBy(cancellation.CauseParent), moving(evacuation("k")))},
		{"but a request reaches it", "adopt k, EvacuationWillReturn, Evacuating", nodeWith(upgraded, cancelledBy("LeaseDeleted"), moving(evacuation("k")))},

		{"an empty node", "Completed", nodeWith(tainted, left)},
		{"a VM that was never asked to leave", "Completed", nodeWith()},
		{"one that was", "Aborted", nodeWith(inList(factWanted))},
		{"a child without its outcome", "Evacuating", nodeWith(left, func(s *snapshot, _ *guest) { s.children = []cancellation.Token{{State: cancellation.Committed}} })},

		{"our twin yields", "abort b, Evacuating", nodeWith(moving(evacuation("b", ours, adopted), evacuation("k", adopted)))},
		{"unless it is ahead", "Evacuating", nodeWith(moving(evacuation("b", ours, adopted, handedOff), evacuation("k", adopted)))},
		{"a repeat is reported", "RepeatEvacuation", nodeWith(noDrain, repeating(evacuation("k"), false))},
		{"with its known cause", "RepeatEvacuation, DrainKeyIsCordon", nodeWith(noDrain, cordonKey, repeating(evacuation("k"), false))},
		{"and aborted on request", "abort k, RepeatEvacuation", nodeWith(noDrain, options(Options{AbortRepeats: true}), repeating(evacuation("k"), false))},
		{"or if we caused it", "abort k, RepeatEvacuation", nodeWith(noDrain, repeating(evacuation("k"), true))},
		{"but not twice", "RepeatEvacuation", nodeWith(noDrain, repeating(evacuation("b", ours, func(m *move) { m.deleted = true }), false))},
	} {
		p := decide(c.node)
		if got := summary(p); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
		if slices.ContainsFunc(p.blockers, func(b belay.Blocker) bool { return b.Message == "" || b.Remedy == "" }) {
			t.Errorf("%s: a blocker lacks its message or remedy: %+v", c.name, p.blockers)
		}
	}
}

func TestTheAdviceAfterACancelWorksOnHarvester(t *testing.T) {
	for name, c := range map[string]struct {
		node        *snapshot
		says, never []string
	}{
		"anyone's taint":  {nodeWith(tainted), []string{"kubectl taint node node-1 kubevirt.io/drain:NoSchedule-"}, nil},
		"an upgrade's":    {nodeWith(upgraded, marked, maintained, byHarvester), []string{"Let the VMs migrate"}, []string{"kubectl", "abort"}},
		"a silent node's": {nodeWith(tainted, silent), []string{"Bring the node back"}, []string{"kubectl taint"}},
		"maintenance mode": {nodeWith(byHarvester), []string{
			"kubectl annotate node node-1 harvesterhci.io/drain-requested- harvesterhci.io/drain-forced-", "kubectl uncordon node-1", "start any VM",
		}, []string{"taint"}},
	} {
		cancelledAtNoon(c.node, nil)
		blockers := decide(c.node).blockers
		if len(blockers) != 1 || len(blockers[0].Remedy) > 1024 {
			t.Fatalf("%s: got %v, want one blocker that fits a token", name, blockers)
		}
		has := func(text string) bool { return strings.Contains(blockers[0].Remedy, text) }
		if slices.ContainsFunc(c.never, has) || slices.ContainsFunc(c.says, func(text string) bool { return !has(text) }) {
			t.Errorf("%s: the remedy is %q; want %q without %q", name, blockers[0].Remedy, c.says, c.never)
		}
	}
}

func TestDecideMove(t *testing.T) {
	ended := func(_ *snapshot, g *guest) { g.ended = "evacuate-1" }
	for _, c := range []struct {
		name, want, onRetry string
		node                *snapshot
	}{
		{"a VM at rest", "create, Evacuating", "create, Evacuating", nodeWith(noDrain)},
		{"one that has left", "", "", nodeWith(noDrain, left)},
		{"one that KubeVirt will move", "Evacuating", "Evacuating", nodeWith(noDrain, marked)},
		{"one that is moving", "Evacuating", "Evacuating", nodeWith(noDrain, moving(evacuation("k")))},
		{"during a rollback", "EarlierMigrationUnsettled", "EarlierMigrationUnsettled", nodeWith(noDrain, unsettledToken)},
		{"after an abort", "EvacuationAttemptEnded", "create, Evacuating", nodeWith(noDrain, ended)},
		{"during a cancelled drain", "EvacuationAttemptEnded", "create, Evacuating", nodeWith(cancelledAtNoon)},
		{"ours came after it had left", "abort b", "abort b", nodeWith(noDrain, repeating(evacuation("b", ours), false))},
		{"KubeVirt's did", "", "", nodeWith(noDrain, repeating(evacuation("k"), false))},
	} {
		for retry, want := range map[bool]string{false: c.want, true: c.onRetry} {
			if got := summary(decideMove(c.node, vm1, MoveOptions{Retry: retry})); got != want {
				t.Errorf("%s, Retry=%t: got %q, want %q", c.name, retry, got, want)
			}
		}
	}
}

func TestATokenHoldsTheFactsOfAFullNode(t *testing.T) {
	s := nodeWith(requested, left)
	for i := range 1000 {
		s.guests = append(s.guests, &guest{uid: types.UID(fmt.Sprint("vmi-", i))})
	}
	fake := cancellationtest.New(t)
	fake.Open(drainUID)
	var err error
	if s.drain, err = fake.Manager.Update(context.Background(), drainUID, cancellation.Change{Facts: s.facts(s.guests[1:])}); err != nil {
		t.Fatal(err)
	}
	for i, g := range s.guests {
		if !s.wanted(g) || s.tried(g) != (i > 0) {
			t.Fatalf("VM %d: wanted=%t, tried=%t", i, s.wanted(g), s.tried(g))
		}
	}
}
