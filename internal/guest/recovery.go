package guest

import (
	"fmt"
	"slices"
	"strings"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// ReasonManualRecovery is the blocker of [ManualRecovery], and the VM's condition.
const ReasonManualRecovery belay.Reason = "ManualRecoveryRequired"

// ManualRecovery returns a blocker if the guest ended during a storage migration.
// KubeVirt then does not start the VM, whose spec names copies that may be unfinished.
func ManualRecovery(vm *kubevirt.VM) []belay.Blocker {
	if !slices.ContainsFunc(vm.Status.Conditions, func(c kubevirt.Condition) bool {
		return c.Type == string(ReasonManualRecovery) && c.Status == "True"
	}) {
		return nil
	}
	var originals []string
	for _, v := range vm.Status.VolumeUpdate.Migration.Volumes {
		originals = append(originals, fmt.Sprintf("claim %q in volume %q", v.Source.ClaimName, v.Name))
	}
	return []belay.Blocker{{
		Reason: ReasonManualRecovery, Object: kubevirt.VMs.RefTo(vm),
		Message: "Its guest ended during a storage migration, so KubeVirt does not start it: its spec names copies that may be unfinished.",
		Remedy: fmt.Sprintf("Check whether the guest had switched to the copies, which makes the originals stale. "+
			"If not, put the original claims back in the VM's template (%s); on Harvester, cancel the storage migration. "+
			"Only if it had, remove updateVolumesStrategy: the VM then boots from the copies.", strings.Join(originals, ", ")),
	}}
}
