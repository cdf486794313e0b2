package evacuation

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// The ways to ask for a VM to leave its node.
const (
	// byEviction is the mark that a refused eviction leaves on a VMI. It stays until
	// a migration succeeds or a hold clears it.
	byEviction = "Eviction"
	// byDrainTaint is the taint that the KubeVirt CR names as nodeDrainTaintKey.
	byDrainTaint = "DrainTaint"
	// byNodeMaintenance is medik8s'.
	byNodeMaintenance = "NodeMaintenance"
	// byMaintenanceMode is Harvester's, until its drain of the node has succeeded.
	byMaintenanceMode = "MaintenanceMode"
	// byRequest is a call to Controller.Start.
	byRequest = "Request"
)

type trigger = struct {
	Kind   string    `json:"kind"`
	Object belay.Ref `json:"object"`
}

// Evacuation describes one VM that is leaving a node, or is asked to.
type Evacuation struct {
	VMI belay.Ref `json:"vmi"`
	// Migration is zero while there is none.
	Migration belay.Ref `json:"migration"`
	// StartedBy is "KubeVirt", or the name of the host that made the migration.
	StartedBy string `json:"startedBy,omitempty"`
	// Triggers are what asked the VM to leave when the call began.
	Triggers []struct {
		// Kind is Eviction, DrainTaint, NodeMaintenance, MaintenanceMode or Request.
		Kind   string    `json:"kind"`
		Object belay.Ref `json:"object"`
	} `json:"triggers"`
	// Returns says that an abort does not last: KubeVirt will make another
	// migration. After an abort with Hold, it allows for what that cleared.
	Returns bool `json:"returns"`
}

func (e Evacuation) String() string {
	text := e.VMI.String() + ": no migration"
	if e.StartedBy != "" {
		text = fmt.Sprintf("%s: migration %s, started by %s", e.VMI, e.Migration.Name, e.StartedBy)
	}
	separator := " for "
	for _, trigger := range e.Triggers {
		text, separator = text+separator+trigger.Kind, " and "
	}
	if e.Returns {
		return text + "; it comes back after an abort"
	}
	return text + "; an abort holds"
}

// Report describes the evacuation of a node.
type Report struct {
	belay.Progress
	Node string
	// Token is the drain's, or else the last one's. It has no state if there is none.
	Token       cancellation.Token
	Evacuations []Evacuation
	// Warnings are settings that make drains go wrong, though they hold up nothing.
	Warnings []belay.Blocker
}

// finished goes with an error that another call would not cure, and unfinished
// with one that it might.
func finished() Report   { return Report{Progress: belay.Progress{Done: true}} }
func unfinished() Report { return Report{Progress: belay.Progress{RequeueAfter: pause}} }

// Explain says what asks for VMs to leave the node, who moves them, and what a
// step would do and wait for. It writes nothing.
func (c *Controller) Explain(ctx context.Context, node string) (Report, error) {
	s, err := c.observe(ctx, node, false)
	if err != nil {
		return unfinished(), err
	}
	if s.nodeUID == "" && s.drain.State == "" && s.last.State == "" {
		return finished(), fmt.Errorf("there is no %s", s.nodeRef())
	}
	report := s.report(s.guests)
	report.Progress, err = (&executor{Controller: c, snapshot: s, dry: true}).advance(ctx)
	return report, err
}

func (s *snapshot) report(guests []*guest) Report {
	report := Report{Node: s.node, Token: s.drain}
	if s.drain.State == "" {
		report.Token = s.last
	}
	if s.drainKeyIsCordon() {
		report.Warnings = append(report.Warnings, cordonDiagnosis(s))
	}
	for _, g := range guests {
		e := Evacuation{VMI: g.ref(), Triggers: s.triggers(g), Returns: s.returns(g)}
		if moves := s.evacuations(g); len(moves) > 0 {
			m := moves[max(0, slices.IndexFunc(moves, move.stoppable))]
			e.Migration, e.StartedBy = m.ref(), m.starter()
		}
		if e.StartedBy != "" || len(e.Triggers) > 0 {
			report.Evacuations = append(report.Evacuations, e)
		}
	}
	return report
}

func (m move) starter() string { return cmp.Or(m.by, "KubeVirt") }

func (r repeat) describe() Evacuation {
	return Evacuation{VMI: kubevirt.VMIs.Ref(r.vm.Namespace, r.vm.Name), Migration: r.ref(), StartedBy: r.starter()}
}

// returns allows for a maintenance, whose next eviction sets the mark.
func (s *snapshot) returns(g *guest) bool { return (g.marked || s.nodeWide()) && g.migrates() }
