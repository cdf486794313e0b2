package explain

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
)

// upgradeFactor allows for the longest steps of an upgrade, which download and unpack its image.
const upgradeFactor = 60

// upgrades returns those that are under way, and the latest one.
func (s *snapshot) upgrades() []*harvester.Upgrade {
	return slices.DeleteFunc(all(s, harvester.Upgrades, "", kube.All), func(u *harvester.Upgrade) bool {
		return !u.UnderWay() && u.Labels[harvester.LabelLatestUpgrade] != "true"
	})
}

// lastStep is when the upgrade last moved. A node's state has no time of its own.
func (s *snapshot) lastStep(u *harvester.Upgrade) time.Time {
	last := extraOf(s, harvester.Upgrades, u.Namespace, u.Name).written
	for _, c := range u.Status.Conditions {
		last = latest(last, c.Since())
	}
	return last
}

// upgradeCauses says why an upgrade stands still, unless a drain says so for it.
func (s *snapshot) upgradeCauses(u *harvester.Upgrade, draining bool) []cause {
	ref := harvester.Upgrades.RefTo(u)
	jobs := kubectl(u.Namespace, "logs -l %s=%s --tail 50", harvester.LabelUpgrade, u.Name)
	if c := u.Status.Conditions.Get("Completed"); c.Status == "False" {
		return complaint(ref, c, "Read "+jobs+", and make a support bundle. If it failed while upgrading nodes, do not delete or restart it: ask Harvester's support. "+
			"If it failed earlier, clear the cause, delete this Upgrade, and start another.")
	} else if !u.UnderWay() {
		return nil
	}
	var causes []cause
	var unfinished []string
	for _, c := range u.Status.Conditions {
		if c.Status == "Unknown" && c.Type != "Completed" {
			unfinished = append(unfinished, c.Type)
		}
	}
	for _, name := range sets.List(sets.KeySet(u.Status.Nodes)) {
		switch node := u.Status.Nodes[name]; node.State {
		case harvester.NodePaused:
			return nil
		case harvester.NodeFailed:
			causes = append(causes, because(fault, ReasonReportsError, ref,
				fmt.Sprintf("Node %s has failed: %q.", name, kube.Condition{Reason: node.Reason, Message: node.Message}.Text()), "Read "+jobs+".")...)
		case "Succeeded", "Images preloaded":
		default:
			unfinished = append(unfinished, fmt.Sprintf("node %s (%s)", name, node.State))
		}
	}
	for _, pod := range all(s, kube.Pods, u.Namespace, kube.Label(harvester.LabelUpgrade, u.Name)) {
		// Its node is expected to reboot.
		if len(s.nodeCauses(pod.Spec.NodeName)) == 0 {
			causes = append(causes, faults(s.podCauses(pod))...)
		}
	}
	if len(causes) > 0 || draining || !s.lasted(s.lastStep(u), upgradeFactor) {
		return causes
	}
	return dated(s.lastStep(u), stalled(ref, "It has not moved. Unfinished: "+strings.Join(unfinished, ", ")+".", "Read "+jobs+", and check that each node named has come back."))
}
