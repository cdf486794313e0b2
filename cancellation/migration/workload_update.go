package migration

import (
	"fmt"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// factWorkloadUpdate outlives the migration's annotation.
const factWorkloadUpdate = "workload-update"

// workloadUpdate reports whether KubeVirt's workload updater made the migration. It
// replaces one that is deleted within seconds, with no back-off.
func (s *snapshot) workloadUpdate() bool {
	if s.migration == nil {
		return s.token.Facts[factWorkloadUpdate] != ""
	}
	_, annotated := s.migration.Annotations[kubevirt.AnnotationWorkloadUpdate]
	return annotated
}

// returning warns that an abort will not hold. It holds nothing up.
func (s *snapshot) returning() []belay.Blocker {
	if at := s.locate(); s.token.State != cancellation.Cancelled || !s.workloadUpdate() || at != guest.OnSource && at != guest.InFlight {
		return nil
	}
	why := s.vmi.PendingUpdate()
	if why == "" {
		return nil
	}
	return []belay.Blocker{{
		Reason: ReasonWorkloadUpdate, Object: s.vmiRef(),
		Message: fmt.Sprintf("KubeVirt's workload updater will migrate the VM again, since %s.", why),
		Remedy: "Let the next migration finish, or restart the VM. To stop these for every VM, empty workloadUpdateMethods in the KubeVirt CR: " +
			"with only Evict left, KubeVirt evicts the VM instead.",
	}}
}
