package longhorn

import (
	"fmt"
	"slices"

	"github.com/belay-k8s/belay"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// engineNodeFor returns where the engine runs that serves the node.
func (s State) engineNodeFor(node string) string {
	if node == s.CurrentNode && node != "" && s.EngineNode != "" {
		return s.EngineNode
	}
	return node
}

// frontendOn returns the active frontend on the node, or anywhere if that is empty.
func (s State) frontendOn(node string) (Frontend, bool) {
	for _, f := range s.Frontends {
		if f.Active && !f.Deleting && (node == "" || f.Node == node || f.Node == "") {
			return f, true
		}
	}
	return Frontend{}, false
}

// frontendServes returns what is missing for the node to have the engine's device.
func (s State) frontendServes(node string, e Engine) []belay.Blocker {
	f, _ := s.frontendOn(node)
	if !s.HasFrontends || f.Node == node && f.Phase == "running" && f.Endpoint != "" && f.Engine == e.Name {
		return nil
	}
	return []belay.Blocker{{
		Reason: ReasonNotServing, Object: s.Ref(),
		Message: fmt.Sprintf("No running engine frontend on node %s has a device for engine %s.", node, e.Name), Remedy: remedyHealth,
	}}
}

// frontendsRemain returns a blocker for each frontend that should go.
func (s State) frontendsRemain(unwanted func(Frontend) bool) []belay.Blocker {
	var blockers []belay.Blocker
	for _, f := range s.Frontends {
		if unwanted(f) {
			blockers = append(blockers, belay.Blocker{
				Reason: ReasonFrontendRemains, Object: lh.Frontends.Ref(s.Namespace, f.Name),
				Message: fmt.Sprintf("Node %q may still have the volume's block device.", f.Node),
				Remedy:  "Wait for Longhorn. If it lasts, read the log of the manager on that node. Do not strip the finalizer: the device would stay.",
			})
		}
	}
	return blockers
}

// backsAFrontend reports whether any block device leads to the engine.
func (s State) backsAFrontend(e Engine) bool {
	return slices.ContainsFunc(s.Frontends, func(f Frontend) bool { return f.Engine == e.Name })
}
