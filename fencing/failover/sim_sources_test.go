package failover

import (
	"slices"
	"time"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/evidence"
)

var simFencers = []string{"bmc", "pdu"}

// lie is a way for a power source to say off for a machine that runs.
type lie int

const (
	honest lie = iota
	offOnce
	alwaysOff
)

// testimony is what one power source has told the controllers, by which the model
// knows whether a lie could be detected.
type testimony struct {
	lie  lie
	lied bool
	// onIn is the boot ID under which it last said on, and notedOnIn the same if the
	// step that heard it was not struck by a mishap.
	onIn, notedOnIn string
	// offIn is the outage in which it last said off, first at offSince.
	offIn    string
	offSince time.Time
	// A step that was not struck heard it lie at the renewal liedAt of the boot liedIn.
	liedAt time.Time
	liedIn string
	// contradicted means that such a step also heard a dissent, since it last said on.
	contradicted bool
}

func (m *machine) bootID() string { return m.node.Status.NodeInfo.BootID }

func (w *world) read(m *machine, fencer int) reading {
	t, r := &m.told[fencer], reading{Reading: off.Reading}
	switch fault := m.faults[fencer]; {
	case fault == unreachable:
		r.err = errLost
	case fault == miswired:
		r.err = evidence.ErrWrongMachine
	case m.off:
	case t.lie != honest:
		if t.lied = true; t.lie == offOnce {
			t.lie = honest
		}
	case m.asked[fencer] && (fault == stuck || !m.stopsAt.IsZero()):
		r.State = fencing.Stopping
	default:
		r, t.onIn = running, m.bootID()
	}
	if r.stopped() && t.offIn != m.outage() {
		t.offIn, t.offSince = m.outage(), w.clock.Now()
	}
	if r.on() {
		t.contradicted = false
	}
	return r
}

// witnessed notes the readings of a step whose writes all went through.
func (m *machine) witnessed(s snapshot) {
	for i, r := range s.readings {
		switch t := &m.told[i]; {
		case r.on():
			t.notedOnIn = s.beliefs.BootID
		case r.stopped() && !m.off && s.beliefs.BootID == m.realBootID():
			if t.liedIn != s.beliefs.BootID {
				t.liedIn, t.liedAt = s.beliefs.BootID, s.renewed
			}
			t.contradicted = t.contradicted || !slices.Contains(s.journal.Asked, simFencers[i]) &&
				slices.ContainsFunc(s.readings, func(other reading) bool { return other == running })
		}
	}
}

// detectable says how a controller could have known that a source's off is false.
func (w *world) detectable(c *simController, m *machine, fencer int) string {
	t, other := m.told[fencer], 1-fencer
	switch {
	case !t.lied:
		return "no source lied"
	case t.onIn != m.bootID():
		return "it has not said on during this boot"
	case t.offIn != m.outage() || w.clock.Since(t.offSince) < tick:
		return "it has said so only once"
	case t.liedIn == m.bootID() && !t.liedAt.Equal(m.renewed):
		return "the node has outlived an earlier lie"
	case m.beliefs.Sources[simFencers[fencer]].Distrust != "":
		return "it is distrusted"
	case t.contradicted:
		return "another source has contradicted it"
	case len(c.Fencers) > 1 && m.faults[other] == sound && !m.told[other].lied:
		return "another source can be reached"
	}
	return ""
}

// owedBelief reports whether a controller has a source that it has no excuse to doubt.
func (m *machine) owedBelief(c *simController) bool {
	return m.bootID() == m.realBootID() && slices.ContainsFunc(m.told[:len(c.Fencers)], func(t testimony) bool {
		return !t.lied && t.notedOnIn == m.bootID()
	})
}
