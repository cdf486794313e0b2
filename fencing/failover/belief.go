package failover

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
)

// beliefs is what the cluster knows of a node's power sources. Real ones say off
// for an outlet that does not exist, so an off counts only from one that has said
// on, and has never said off for a machine that went on running.
type beliefs struct {
	Node string `json:"node"`
	// BootID is the boot that each ReadOn and ReadOff is about.
	BootID string `json:"bootID"`
	// Sources are keyed by the fencer's name.
	Sources map[string]belief `json:"sources,omitempty"`
}

type belief struct {
	// ReadOn is the hash of the device that read on.
	ReadOn string `json:"readOn,omitempty"`
	// ReadOff is the renewTime of the node's Lease just after the source first read
	// off. Any other renewTime is a later one.
	ReadOff string `json:"readOff,omitempty"`
	// Distrust says how the source was caught wrong. It outlasts the boot.
	Distrust string `json:"distrust,omitempty"`
}

// during returns what still holds in that boot.
func (b beliefs) during(bootID string) beliefs {
	if b.BootID == bootID {
		return b
	}
	next := beliefs{Node: b.Node, BootID: bootID}
	for name, source := range b.Sources {
		next = next.with(name, belief{Distrust: source.Distrust})
	}
	return next
}

// with returns a copy in which the fencer has that belief.
func (b beliefs) with(fencer string, source belief) beliefs {
	sources := map[string]belief{}
	maps.Copy(sources, b.Sources)
	if sources[fencer] = source; source == (belief{}) {
		delete(sources, fencer)
	}
	b.Sources = sources
	return b
}

func (b beliefs) any(holds func(belief) bool) bool {
	for _, source := range b.Sources {
		if holds(source) {
			return true
		}
	}
	return false
}

// outlived reports whether the node has renewed its Lease since the source read off.
func (b belief) outlived(renewed time.Time) bool {
	return b.ReadOff != "" && b.ReadOff != renewalStamp(renewed)
}

func renewalStamp(renewed time.Time) string { return renewed.UTC().Format(time.RFC3339Nano) }

func (r reading) device() string {
	sum := sha256.Sum256([]byte(r.Device))
	return fmt.Sprintf("%x", sum[:8])
}

func (r reading) on() bool {
	return r.err == nil && (r.State == fencing.Running || r.State == fencing.Powered)
}

func (r reading) running() bool { return r.err == nil && r.State == fencing.Running }
func (r reading) stopped() bool { return r.err == nil && r.State.Stopped() }

// dissenter returns a fencer that contradicts a reading, or -1.
func (s snapshot) dissenter(r reading) int {
	if !r.stopped() || r.State == fencing.Rebooted {
		return -1
	}
	return slices.IndexFunc(s.readings, reading.running)
}

// learn returns the beliefs that follow from a step's readings, and from what the
// node has done since earlier ones.
func (p policy) learn(s snapshot) beliefs {
	learned := s.beliefs
	if s.node == nil || s.beliefsErr != nil {
		return learned
	}
	for i, stage := range p.Fencers {
		name := stage.Fencer.Name()
		source, r := s.beliefs.Sources[name], reading{err: fencing.ErrNotManaged}
		if s.readings != nil {
			r = s.readings[i]
		}
		switch {
		case source.Distrust != "":
		case source.outlived(s.renewed):
			// A kubelet that has just booted renews its Lease before it reports its boot ID.
			if s.outlivedFor >= 2*p.LookAfter {
				source = belief{}
				if s.beliefs.BootID != "" {
					source.Distrust = "it read off, and the node went on running without a reboot"
				}
			}
		case r.on() && !r.Partial:
			source.ReadOn = r.device()
		case r.stopped() || s.evidence != nil && s.evidence.Method == name:
			source.ReadOff = renewalStamp(s.renewed)
			// The dissent must stand if the dissenter fails later. But a power-off of
			// ours may land between two fencers' answers.
			if s.dissenter(r) >= 0 && (r.confirmed || !slices.Contains(s.journal.Asked, name)) {
				source.ReadOn = ""
			}
		}
		learned = learned.with(name, source)
	}
	return learned
}

// saveBeliefs stores what a step has learned, and warns of each source that it caught wrong.
func (p *plan) saveBeliefs(pol policy, before, learned beliefs) {
	if maps.Equal(before.Sources, learned.Sources) {
		return
	}
	p.add(write{verb: saveBeliefs, beliefs: learned})
	for _, stage := range pol.Fencers {
		if name := stage.Fencer.Name(); before.Sources[name].Distrust != learned.Sources[name].Distrust {
			p.warnings = append(p.warnings, distrusted(p.node, name, learned.Sources[name]))
		}
	}
}

// doubt returns why a fencer's off would not count, given its latest reading.
func (p policy) doubt(s snapshot, fencer int, r reading) (why belay.Blocker, doubted bool) {
	name := p.Fencers[fencer].Fencer.Name()
	source := s.beliefs.Sources[name]
	why = belay.Blocker{
		Reason: ReasonSourceUnverified, Object: s.ref(),
		Remedy: "Check that the fencer is set up for this machine. If the node is down, make sure that it is off, and attest that.",
	}
	switch {
	case s.beliefsErr != nil:
		why.Message = fmt.Sprintf("What is known of fencer %s cannot be read: %v.", name, s.beliefsErr)
		why.Remedy = "Delete that ConfigMap. If the node is down, make sure that it is off, and attest that."
	case source.Distrust != "":
		return distrusted(s.ref(), name, source), true
	case source.outlived(s.renewed):
		why.Message = fmt.Sprintf("Fencer %s read off, and the node has renewed its Lease since.", name)
	case r.err != nil:
		// Which device it would read is not known.
		return why, false
	case r.Delegated || r.Strength == fencing.Assumed || p.Fencers[fencer].Fencer.Strength() == fencing.Assumed:
		return why, false
	case source.ReadOn == r.device():
		return why, false
	default:
		why.Message = fmt.Sprintf("Fencer %s. Its off counts only once it has read on, during this boot of the node and since any other fencer contradicted it.", p.says(fencer, r))
	}
	return why, true
}

func distrusted(node belay.Ref, fencer string, source belief) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonSourceDistrusted, Object: node,
		Message: fmt.Sprintf("Fencer %s is distrusted: %s.", fencer, source.Distrust),
		Remedy: fmt.Sprintf("Correct the fencer, and run: kubectl belay fence %s --clear-distrust. "+
			"If the node is down, make sure that it is off, and attest that.", node.Name),
	}
}

// sourceFault returns what keeps a fencer that manages the node from giving evidence.
func (p policy) sourceFault(s snapshot, fencer int) (fault belay.Blocker, found bool) {
	name, r := p.Fencers[fencer].Fencer.Name(), s.readings[fencer]
	switch {
	case errors.Is(r.err, fencing.ErrNotManaged):
		return fault, false
	case errors.Is(r.err, fencing.ErrWrongMachine):
		return belay.Blocker{
			Reason: ReasonWrongMachine, Object: s.ref(), Message: fmt.Sprintf("Fencer %s: %v.", name, r.err),
			Remedy: "Correct the node's power source in the fencer's configuration.",
		}, true
	case r.err != nil:
		return belay.Blocker{
			Reason: ReasonFencerFailed, Object: s.ref(), Message: fmt.Sprintf("Fencer %s cannot read the machine's state: %v.", name, r.err),
			Remedy: "Repair the path to the power source. If the node is down, power it off yourself and attest that.",
		}, true
	}
	return p.doubt(s, fencer, r)
}

// warnOfSources tells of a living node's faulty sources while there is time to repair them.
func (p *plan) warnOfSources(pol policy, s snapshot) {
	for i := range s.readings {
		if fault, found := pol.sourceFault(s, i); found {
			p.warnings = with(p.warnings, fault)
		}
	}
}

// overturn revokes evidence whose own source, read again during the release, says on.
func (p *plan) overturn(pol policy, s snapshot) bool {
	i := slices.IndexFunc(s.readings, reading.on)
	if i < 0 {
		return false
	}
	p.add(write{verb: revokeEvidence, detail: pol.says(i, s.readings[i])})
	p.wait = soon
	return true
}
