package storage_test

import (
	"testing"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/disks"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func TestCrashPoints(t *testing.T) {
	t.Parallel()
	aborted := func(r *rig) func() { return func() { r.awaitOutcome(cancellation.Aborted, "") } }
	for name, setup := range map[string]func(*testing.T) crash.Scenario{
		"storage migration": func(t *testing.T) crash.Scenario {
			r := newVMRig(t, false)
			r.moving(kubevirt.Transfer)
			return r.crashing(aborted(r.rig), kubevirt.VMIs, kubevirt.VMIMs, standin.Pods)
		},
		"expansion": func(t *testing.T) crash.Scenario {
			r, _ := expanding(t, disks.AcceptSize)
			return r.crashing(aborted(r.rig), standin.PersistentVolumes, longhorn.Volumes)
		},
		"clone": func(t *testing.T) crash.Scenario {
			r, _ := cloning(t, disks.FinishCopy)
			return r.crashing(aborted(r.rig), standin.PersistentVolumes, longhorn.Volumes, longhorn.Attachments)
		},
		"import": func(t *testing.T) crash.Scenario {
			r, _ := importing(t, "backingimage", disks.FinishImport)
			return r.crashing(aborted(r.rig), disks.BackingImages, longhorn.Attachments)
		},
	} {
		t.Run(name, func(t *testing.T) {
			longUnless(t, name == "expansion")
			t.Parallel()
			crash.Test(t, setup)
		})
	}
}
