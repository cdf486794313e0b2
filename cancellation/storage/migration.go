package storage

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// The facts say how a migration that is over has ended. They name nothing to write, and lift no hold.
const (
	factMoves = "moves"
	factVMI   = "vmi-uid"
	// factSwitched has the claims that the guest was seen to switch to. A cancelled token cannot commit.
	factSwitched = "switched"
)

// move is the copy of one of a VM's volumes from one claim to another.
type move struct{ volume, source, destination string }

type moves []move

func parseMoves(text string) (ms moves) {
	for _, field := range strings.Fields(text) {
		if names := strings.Split(field, "/"); len(names) == 3 {
			ms = append(ms, move{names[0], names[1], names[2]})
		}
	}
	return ms
}

func (ms moves) join(separator string, text func(move) string) string {
	texts := make([]string, len(ms))
	for i, m := range ms {
		texts[i] = text(m)
	}
	return strings.Join(texts, separator)
}

func (ms moves) sources() string { return ms.join(", ", func(m move) string { return m.source }) }

func (ms moves) destinations() string {
	return ms.join(", ", func(m move) string { return m.destination })
}

// anyDestination reports whether the claims, by volume, include one.
func (ms moves) anyDestination(claims map[string]string) bool {
	return slices.ContainsFunc(ms, func(m move) bool { return claims[m.volume] == m.destination })
}

func (ms moves) allSources(claims map[string]string) bool {
	return !slices.ContainsFunc(ms, func(m move) bool { return claims[m.volume] != m.source })
}

// migration is a VM's storage migration, as one step sees it.
type migration struct {
	client *kube.Client
	token  cancellation.Token
	vm     *kubevirt.VM
	// vmi is nil unless a guest runs.
	vmi        *kubevirt.VMI
	migrations []*kubevirt.Migration
	// pods are the VMI's launchers and hotplug pods that have not stopped.
	pods []*corev1.Pod

	// named and open are the claims, by volume, of the VM's template and of its guest.
	named, open map[string]string
	hold        *kubevirt.Migration
	moves       moves
	// pending means that the cluster still asks for the moves. Otherwise they are the
	// token's, and followed says whether it asks for others.
	pending, followed bool
}

func observeMigration(ctx context.Context, c *kube.Client, seen operation.Seen[kubevirt.VM]) (_ operation.Status, err error) {
	s := &migration{client: c, token: seen.Token, vm: seen.Object}
	if s.vm == nil {
		// KubeVirt deletes the migrations of a VMI that has gone.
		return operation.Status{Undo: func(context.Context) (operation.Undo, error) { return operation.Undo{}, nil }}, nil
	}
	if s.migrations, err = kubevirt.MigrationsOf(ctx, c, s.vm.Namespace, s.vm.Name); err != nil {
		return operation.Status{}, err
	}
	if s.vmi, err = kubevirt.VMIs.Get(ctx, c, s.vm.Namespace, s.vm.Name); err != nil {
		return operation.Status{}, err
	}
	if s.vmi.Host() == "" || kubevirt.ControllerUID(s.vmi) != s.vm.UID {
		s.vmi = nil
	} else if s.token.State != "" || s.vm.Spec.UpdateVolumes != "" || s.vmi.MovesStorage() {
		launchers, err := kubevirt.Launchers(ctx, c, s.vm.Namespace, s.vmi.UID)
		if err != nil {
			return operation.Status{}, err
		}
		hotplug, err := kubevirt.HotplugPodsOf(ctx, c, s.vm.Namespace, launchers)
		if err != nil {
			return operation.Status{}, err
		}
		s.pods = slices.DeleteFunc(append(launchers, hotplug...), kube.PodStopped)
	}
	s.derive()
	status := s.status()
	status.Undo = s.checkedUndo
	return status, nil
}

func (s *migration) derive() {
	s.named, s.open = s.vm.Spec.Template.Spec.ClaimsByVolume(), s.claimsOn(s.vmi.Host())
	for _, m := range s.migrations {
		if s.vmi != nil && m.Name == kubevirt.HoldName(s.vmi.UID) {
			s.hold = m
		}
	}
	asked, recorded := s.asked(), parseMoves(s.token.Facts[factMoves])
	// An abort that has its hold sees the VMI's moves through, whichever the token names.
	holding := s.token.State == cancellation.Cancelled && s.hold != nil && len(s.vmi.Status.MigratedVolumes) > 0
	s.pending = slices.ContainsFunc(asked, func(m move) bool { return holding || len(recorded) == 0 || slices.Contains(recorded, m) })
	if s.moves = asked; !s.pending {
		s.moves, s.followed = recorded, len(asked) > 0
	}
}

// claimsOn goes by the pods: a VMI's spec names the copies from the start.
func (s *migration) claimsOn(node string) map[string]string {
	claims := map[string]string{}
	for _, pod := range s.pods {
		for _, v := range pod.Spec.Volumes {
			if v.PersistentVolumeClaim != nil && pod.Spec.NodeName == node && !s.premature(pod, v.Name, v.PersistentVolumeClaim.ClaimName) {
				claims[v.Name] = v.PersistentVolumeClaim.ClaimName
			}
		}
	}
	return claims
}

// premature reports whether the pod may name a copy that the guest does not have. KubeVirt
// makes a hotplug pod from the VMI's spec, on the source's node too. Only one that a migration
// made shows a switch, until the move is over and the spec has kept the copy.
func (s *migration) premature(pod *corev1.Pod, volume, claim string) bool {
	if !kubevirt.IsHotplug(pod) || kubevirt.MigrationOf(pod) != "" {
		return false
	}
	return slices.ContainsFunc(s.vmi.Status.MigratedVolumes, func(v kubevirt.MigratedVolume) bool { return v.Name == volume && v.Destination.ClaimName == claim }) ||
		s.vmi.Spec.ClaimsByVolume()[volume] != claim && parseMoves(s.token.Facts[factMoves]).anyDestination(map[string]string{volume: claim})
}

// asked returns the moves that the VMI has, or else the VM's template, or else Harvester.
func (s *migration) asked() (ms moves) {
	running, targets := map[string]string{}, harvester.TargetVolumes(s.vm)
	if s.vmi != nil {
		running = s.vmi.Spec.ClaimsByVolume()
		for _, v := range s.vmi.Status.MigratedVolumes {
			// A migration across clusters fills the list too, for good.
			if m := (move{v.Name, v.Source.ClaimName, v.Destination.ClaimName}); s.vmi.MovesStorage() || m.source != m.destination && s.open[v.Name] == m.source {
				ms = append(ms, m)
			}
		}
	}
	if len(ms) > 0 {
		return ms
	}
	for _, v := range s.vm.Spec.Template.Spec.Volumes {
		switch was, named := running[v.Name], s.named[v.Name]; {
		case s.vm.Spec.UpdateVolumes == "Migration" && was != "" && named != "" && was != named:
			ms = append(ms, move{v.Name, was, named})
		case targets[named] != "" && targets[named] != named:
			ms = append(ms, move{v.Name, named, targets[named]})
		}
	}
	return ms
}

func (s *migration) status() (status operation.Status) {
	status.Facts = map[string]string{}
	if s.switched() {
		status.Facts[factSwitched] = s.moves.destinations()
	}
	if s.pending {
		status.Facts[factMoves] = s.moves.join(" ", func(m move) string { return m.volume + "/" + m.source + "/" + m.destination })
		if s.vmi != nil {
			status.Facts[factVMI] = string(s.vmi.UID)
		}
	}
	switch status.Blockers = s.dangers(); {
	// After a commit they are a slow process's leftovers, which the next attempt removes.
	case (s.hold != nil || s.paused()) && s.token.State != cancellation.Committed:
		status.Withdrawn = "an abort of it was begun"
	case len(s.moves) == 0:
		status.Finished = "has no storage migration"
	case s.switched() && (s.pending || len(status.Blockers) > 0):
		status.Committed = "the guest has switched to " + s.moves.destinations()
		status.TooLate.Remedy = "Let it finish, and migrate the disks back if need be."
	case s.pending:
		// Without a token, the VM may only have been read just before it asked.
		if !s.wanted() && s.token.State != "" {
			status.Withdrawn = "the source claims were put back"
		}
	case len(status.Blockers) > 0:
	case s.copied():
		status.Finished, status.Note = "has moved to "+s.moves.destinations(), "The source claims remain, and are stale: "+s.moves.sources()+"."
	case !s.seenToSwitch() && (s.moves.allSources(s.named) || s.moves.allSources(s.open)):
		status.Withdrawn = "the source claims were put back"
	default:
		status.Finished, status.Lost = "ended, and was not seen to finish", true
		status.Note = fmt.Sprintf("Check the VM's disks before you delete %s: %s may be incomplete.", s.moves.sources(), s.moves.destinations())
	}
	return status
}

// wanted reports whether the VM itself still asks for a move.
func (s *migration) wanted() bool {
	targets := harvester.TargetVolumes(s.vm)
	return s.moves.anyDestination(s.named) || slices.ContainsFunc(s.moves, func(m move) bool { return targets[m.source] != "" })
}

// locate says where the VMI's last live migration, of whatever kind, has left the guest.
func (s *migration) locate() guest.Place {
	if state := s.vmi.Status.MigrationState; state != nil {
		return guest.Migration{UID: state.MigrationUID, VMI: s.vmi}.Locate()
	}
	return guest.OnSource
}

func (s *migration) switched() bool {
	return s.vmi != nil && (s.moves.anyDestination(s.open) ||
		s.locate() == guest.Switching && s.moves.anyDestination(s.claimsOn(s.vmi.Status.MigrationState.TargetNode)))
}

func (s *migration) seenToSwitch() bool {
	return s.token.State == cancellation.Committed || len(s.moves) > 0 && s.token.Facts[factSwitched] == s.moves.destinations()
}

// copied reports whether the guest came to the destination claims by migrating. For one
// that has stopped since, only KubeVirt's record tells that from a start on unfinished copies.
func (s *migration) copied() bool {
	if s.vmi != nil && string(s.vmi.UID) == s.token.Facts[factVMI] {
		return s.moves.anyDestination(s.open)
	}
	return s.moves.anyDestination(s.named) && slices.ContainsFunc(s.vm.Status.VolumeUpdate.Migration.Volumes, func(v kubevirt.MigratedVolume) bool {
		return slices.Contains(s.moves, move{v.Name, v.Source.ClaimName, v.Destination.ClaimName})
	})
}

// seenByKubeVirt reports whether virt-controller has acted on the VM's present spec.
func (s *migration) seenByKubeVirt() bool { return s.vm.Status.DesiredGeneration >= s.vm.Generation }

// dangers are the ways in which the VM's next start could use the wrong disks.
func (s *migration) dangers() (blockers []belay.Blocker) {
	block := func(reason belay.Reason, remedy, format string, args ...any) {
		blockers = append(blockers, belay.Blocker{Reason: reason, Object: kubevirt.VMs.RefTo(s.vm), Message: fmt.Sprintf(format, args...), Remedy: remedy})
	}
	switch {
	case s.followed:
	case s.vmi == nil:
		// Nothing shows any more whether the guest had switched, so belay puts nothing back.
		if blockers = guest.ManualRecovery(s.vm); len(blockers) == 0 && s.moves.anyDestination(s.named) && kubevirt.Has(s.vm.Status.Conditions, "VolumesChange", "True") {
			block(ReasonAwaited, "Check virt-controller.", "Its guest has ended, and KubeVirt has yet to say what became of the storage migration.")
		} else if len(blockers) > 0 && s.seenToSwitch() {
			blockers[0].Message = "Its guest ended after it was seen to switch, so KubeVirt does not start it."
			blockers[0].Remedy = "Do not put the source claims back: they are stale. Check the copies, and remove updateVolumesStrategy to start from them."
		}
	case s.pending && !s.switched():
		if len(s.vmi.Status.MigratedVolumes) == 0 && s.moves.anyDestination(s.named) && s.seenByKubeVirt() {
			block(ReasonFailing, "Read the VM's conditions and clear the cause, or abort the storage migration. Do not restart the VM.",
				"KubeVirt has not begun to copy to %s, which its next start would use as they are.", s.moves.destinations())
		}
		// Two of its controllers race when a VM has other claims too.
		if s.vmi.MovesStorage() && s.moves.anyDestination(s.named) && !s.moves.anyDestination(s.vmi.Spec.ClaimsByVolume()) {
			block(ReasonFailing, "Abort the storage migration, and restart the VM when the abort says so.",
				"KubeVirt has begun without giving the VMI its destination claims, so it would copy %s onto itself.", s.moves.sources())
		}
	default:
		for _, m := range s.moves {
			open, named := s.open[m.volume], s.named[m.volume]
			if s.pending {
				open = m.destination
			}
			if open != "" && named != "" && open != named {
				block(ReasonStaleClaims, fmt.Sprintf("In one edit, name claim %s in that volume and remove updateVolumesStrategy. Do not restart the VM before.", open),
					"Volume %s names claim %s, but the guest writes to %s.", m.volume, named, open)
			}
		}
	}
	return blockers
}
