package migration

import (
	"cmp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// facts outlive the objects that showed them: the migration vanishes before its
// pods, and they before their attachments. Anyone who can edit the Lease can
// forge them, so they only say where to look. What may be removed there is
// judged from live objects alone.
type facts struct {
	vmi                  string
	vmiUID               types.UID
	source, target       string
	sourcePod, targetPod string
	claims               []string
	// switched means that the guest was seen on the target.
	switched     bool
	crossCluster bool
	// outlasted are the source's heartbeats that watchSource has seen.
	outlasted []string
}

// The names of a token's facts. They are part of its stored format.
const (
	factVMI          = kubevirt.FactVM
	factVMIUID       = "vmi-uid"
	factSource       = "source-node"
	factTarget       = "target-node"
	factSourcePod    = "source-pod"
	factTargetPod    = "target-pod"
	factClaims       = "claims"
	factSwitched     = "switched"
	factCrossCluster = "cross-cluster"
	factOutlasted    = "source-outlasted"
	// factWindow says where the window came from. It is absent while a setting
	// cannot be read, and the window is then worked out again.
	factWindow = "window"
	// factHeartbeat is the source handler's heartbeat at the last renewal.
	factHeartbeat = "heartbeat"
)

func decodeFacts(stored map[string]string) facts {
	f := facts{
		vmi: name(stored[factVMI]), vmiUID: types.UID(name(stored[factVMIUID])),
		source: name(stored[factSource]), target: name(stored[factTarget]),
		sourcePod: name(stored[factSourcePod]), targetPod: name(stored[factTargetPod]),
		switched: stored[factSwitched] == "true", crossCluster: stored[factCrossCluster] == "true",
	}
	f.outlasted = strings.Fields(stored[factOutlasted])
	for _, claim := range strings.Split(stored[factClaims], ",") {
		f.claims = append(f.claims, name(claim))
	}
	f.claims = kubevirt.SortedNames(f.claims)
	return f
}

// name drops text that can name no object, and so must reach no request.
func name(text string) string {
	if len(validation.IsDNS1123Subdomain(text)) > 0 {
		return ""
	}
	return text
}

// encode leaves out what is not known, so that a process which knows less
// erases nothing.
func (f facts) encode() map[string]string {
	stored := map[string]string{}
	for key, value := range map[string]string{
		factVMI: f.vmi, factVMIUID: string(f.vmiUID), factSource: f.source, factTarget: f.target,
		factSourcePod: f.sourcePod, factTargetPod: f.targetPod,
		factClaims: strings.Join(f.claims, ","), factOutlasted: strings.Join(f.outlasted, " "),
	} {
		if value != "" {
			stored[key] = value
		}
	}
	for key, set := range map[string]bool{factSwitched: f.switched, factCrossCluster: f.crossCluster} {
		if set {
			stored[key] = "true"
		}
	}
	return stored
}

// learn corrects and completes the facts from the live objects.
func (s *snapshot) learn() {
	f := &s.facts
	if m := s.migration; m != nil {
		f.crossCluster = m.Spec.SendTo != nil || m.Spec.Receive != nil
	}
	if pod := s.targetLauncher(); pod != nil && pod.Spec.NodeName != "" {
		f.target, f.targetPod = pod.Spec.NodeName, pod.Name
	}
	if state := s.lastState(); state != nil {
		f.source, f.target = cmp.Or(state.SourceNode, f.source), cmp.Or(state.TargetNode, f.target)
	} else if !s.over() || f.source == "" && s.host() != f.target {
		// A queued migration starts from wherever an earlier one leaves the guest.
		f.source = cmp.Or(s.host(), f.source)
	}
	if s.vmi != nil && s.vmi.Status.NodeName != f.target && (f.source == "" || s.vmi.Final() && s.lastState() == nil && !f.switched) {
		// A VMI that has ended still names the node that has its disks.
		f.source = cmp.Or(s.vmi.Status.NodeName, f.source)
	}
	f.switched = s.guest().HasSwitched()
	if hosts := s.running(s.onHost); len(hosts) == 1 && !f.switched && (!s.over() || s.state() != nil || s.predates(hosts[0])) && !s.ours(hosts[0]) {
		f.sourcePod = hosts[0].Name
	}
	f.claims = kubevirt.SortedNames(slices.Concat(f.claims, s.liveClaims()))
}
