package failover

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/powersource"
)

func (r reading) device() string {
	sum := sha256.Sum256([]byte(r.Device))
	return fmt.Sprintf("%x", sum[:8])
}

func (r reading) on() bool {
	return r.err == nil && (r.State == fencing.Running || r.State == fencing.Powered)
}

func (r reading) running() bool { return r.err == nil && r.State == fencing.Running }
func (r reading) stopped() bool { return r.err == nil && evidence.Stopped(r.State) }

// contradictedBy returns a fencer that contradicts a reading, or -1.
func (s snapshot) contradictedBy(r reading) int {
	if !r.stopped() || r.State == fencing.Rebooted {
		return -1
	}
	return slices.IndexFunc(s.readings, reading.running)
}

// learn returns the beliefs that follow from a step's readings, and from what the
// node has done since earlier ones.
func (p policy) learn(s snapshot) powersource.Record {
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
		case source.Outlived(s.renewed):
			// A kubelet that has just booted renews its Lease before it reports its boot ID.
			if s.outlivedFor >= 2*p.LookAfter {
				source = powersource.Source{}
				if s.beliefs.BootID != "" {
					source.Distrust = "it read off, and the node went on running without a reboot"
				}
			}
		case r.on() && !r.Partial:
			source.ReadOn = r.device()
		case r.stopped() || s.evidence != nil && s.evidence.Method == name:
			source.ReadOff = powersource.RenewalStamp(s.renewed)
			// The dissent must stand if the dissenter fails later. But a power-off of
			// ours may land between two fencers' answers.
			if s.contradictedBy(r) >= 0 && (r.confirmed || !slices.Contains(s.journal.Asked, name)) {
				source.ReadOn = ""
			}
		}
		learned = learned.With(name, source)
	}
	return learned
}

// saveBeliefs stores what a step has learned, and warns of each source that it caught wrong.
func (p *plan) saveBeliefs(pol policy, before, learned powersource.Record) {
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
	case source.Outlived(s.renewed):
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

func distrusted(node belay.Ref, fencer string, source powersource.Source) belay.Blocker {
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
	case errors.Is(r.err, evidence.ErrWrongMachine):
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

// revokeIfOn revokes evidence whose own source, read again during the release, says on.
func (p *plan) revokeIfOn(pol policy, s snapshot) bool {
	i := slices.IndexFunc(s.readings, reading.on)
	if i < 0 {
		return false
	}
	p.add(write{verb: revokeEvidence, detail: pol.says(i, s.readings[i])})
	p.wait = soon
	return true
}

// recordEvidence first reads the beliefs again. The fencers may have been slow, and
// another replica may have heard a dissent meanwhile.
func (a *executor) recordEvidence(ctx context.Context, fencer int) error {
	name := a.policy.Fencers[fencer].Fencer.Name()
	_, known, err := a.powerSources.Read(ctx, a.name)
	if err != nil {
		return err
	}
	if now := known.During(a.beliefs.BootID).Sources[name]; now.Distrust != "" || now.ReadOn != a.beliefs.Sources[name].ReadOn {
		return kube.ErrChanged
	}
	r := a.readings[fencer]
	if err := a.target.CheckUUID(r.SystemUUID); err != nil {
		return err
	}
	_, err = a.records.Record(ctx, evidence.Target(*a.target), evidence.Record{State: string(r.State), Strength: string(r.Strength), Method: name, Detail: r.Detail})
	return err
}
