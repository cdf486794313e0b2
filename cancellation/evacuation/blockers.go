package evacuation

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

func routine(object belay.Ref, message string) belay.Blocker {
	return belay.Blocker{Reason: ReasonEvacuating, Object: object, Message: message, Remedy: "Wait. If it lasts, run `kubectl belay status`."}
}

func underWay(g *guest, m move) []belay.Blocker {
	return append([]belay.Blocker{routine(m.ref(), fmt.Sprintf("The migration of %s has not finished.", g.ref()))}, m.token.Blockers...)
}

func rollingBack(g *guest, what string) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonRollingBack, Object: g.ref(),
		Message: fmt.Sprintf("An earlier migration is still being cleaned up: %s.", what),
		Remedy:  "Wait, or clear what blocks that migration.",
	}
}

func notMigratable(g *guest) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonNotMigratable, Object: g.ref(),
		Message: fmt.Sprintf("It cannot migrate: %s.", g.immovable),
		Remedy:  "Remove what ties the VM to its node, or stop it.",
	}
}

func external(g *guest) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonExternal, Object: g.ref(),
		Message: "Its eviction strategy is External, so another controller must move or stop it.",
		Remedy:  "Check that controller. If there is none, set --move-external, or the option MoveExternal.",
	}
}

func attemptEnded(g *guest, remedy string) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonAttemptEnded, Object: g.ref(),
		Message: "Its migration failed or was aborted, and no second one is made unasked.", Remedy: remedy,
	}
}

func repeated(s *snapshot, r repeat) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonRepeat, Object: r.ref(),
		Message: fmt.Sprintf("It evacuates %s, but its VM has already left for %s.", s.node, r.now),
		Remedy:  "Abort the migration. --abort-repeats, or the option AbortRepeats, does so each time.",
	}
}

func (s *snapshot) drainKeyIsCordon() bool { return s.drainKey == corev1.TaintNodeUnschedulable }

func cordonDiagnosis(s *snapshot) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonDrainKeyIsCordon, Object: s.settings,
		Message: fmt.Sprintf("Its drain taint is %s, so a drain's cordon and its evictions each start evacuations.", s.drainKey),
		Remedy:  "Remove spec.configuration.migrations.nodeDrainTaintKey.",
	}
}

// upgrade stands for every trigger on a node that is being upgraded. Removing one
// would not stop the upgrade, and aborting again may cost the VM its uptime.
func upgrade(s *snapshot) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonWillReturn, Object: s.nodeRef(),
		Message: "Harvester is upgrading it, and waits without limit for its VMs to leave. From 1.7 it may shut down a VM whose evacuation is aborted.",
		Remedy:  "Let the VMs migrate, or stop them. Leave the taint to the upgrade, unless none is running and you set it yourself.",
	}
}

// undo returns, for each trigger that outlasts a cancel, how to remove it.
func undo(s *snapshot, g *guest, triggers []trigger) []belay.Blocker {
	if s.upgrading && len(triggers) > 0 {
		return []belay.Blocker{upgrade(s)}
	}
	hold := fmt.Sprintf("abort again with hold (kubectl belay abort drain/%s --hold)", s.node)
	var blockers []belay.Blocker
	for _, trigger := range triggers {
		blocker := belay.Blocker{Reason: ReasonWillReturn, Object: trigger.Object}
		switch trigger.Kind {
		case byEviction:
			blocker.Message = "An eviction has marked it for evacuation. Neither an abort nor an uncordon clears the mark."
			blocker.Remedy = "Stop whatever drains the node, and " + hold + ". Before KubeVirt 1.7 (Harvester 1.8), let the VM migrate or restart it."
			if s.withdrawn {
				blocker.Remedy = "Wait: the abort of the maintenance clears it. Before KubeVirt 1.7 (Harvester 1.8) nothing can, so let the VM migrate or restart it. " +
					"If it lasts over five minutes, stop whatever else drains the node, and " + hold + "."
			}
			if g.migrates() {
				blocker.Message += " KubeVirt will migrate it again."
			}
		case byDrainTaint:
			blocker.Message = fmt.Sprintf("KubeVirt migrates its VMs for as long as it has the taint %s.", s.drainKey)
			switch {
			case s.silent && s.drainKey == kubevirt.DefaultDrainTaintKey:
				blocker.Message += " The node is silent, and Harvester 1.7 and later keeps that taint on a silent node until it is Ready."
				blocker.Remedy = "Bring the node back, or fence it and fail its VMs over."
			case s.drainKeyIsCordon():
				blocker.Remedy = fmt.Sprintf("Run kubectl uncordon %s, and abort again.", s.node)
			default:
				blocker.Remedy = fmt.Sprintf("Run kubectl taint node %s %s:NoSchedule-, and abort again.", s.node, s.drainKey)
			}
		case byNodeMaintenance:
			blocker.Message = fmt.Sprintf("It keeps evicting the VMs of %s.", s.node)
			blocker.Remedy = "Delete it, and " + hold + "."
		case byMaintenanceMode:
			blocker.Message = "Harvester keeps evicting its VMs, since it is entering maintenance mode."
			blocker.Remedy = fmt.Sprintf("Run kubectl belay abort node/%s, which calls the whole maintenance off.", s.node)
		default:
			continue
		}
		blockers = append(blockers, blocker)
	}
	return blockers
}
