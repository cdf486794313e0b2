package migration_test

import (
	"context"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// An abort with an orphaned ticket makes the writes that need no evidence. A dead
// target adds the forced ones.
func TestCrashPoints(t *testing.T) {
	t.Parallel()
	t.Run("an orphaned ticket", func(t *testing.T) {
		t.Parallel()
		crash.Test(t, abortAfter(func(r *rig) { r.orphanTickets(r.target) }))
	})
	t.Run("a fenced target", func(t *testing.T) {
		testbed.Long(t)
		t.Parallel()
		crash.Test(t, abortAfter(func(r *rig) {
			r.kill(r.target)
			r.attest(r.target)
		}))
	})
}

func abortAfter(mishap func(*rig)) func(*testing.T) crash.Scenario {
	return func(t *testing.T) crash.Scenario {
		r := emptyRig(t, testbed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{}).withLonghorn()
		r.withVM(kubevirt.VMOptions{Claims: r.claims("root")})
		m := r.migrate(kubevirt.Transfer)
		mishap(r)
		r.annotate(kubevirt.VMIMs, m.Namespace, m.Name, cancellation.AnnotationAbort, "crash test")
		return crash.Scenario{
			Cell: r.Cell, Roles: grantsOf(allRoles),
			Cached: []schema.GroupVersionResource{
				kubevirt.VMIMs, kubevirt.VMIs, standin.Pods, standin.Nodes, standin.VolumeAttachments, longhorn.Volumes, longhorn.Attachments,
			},
			BeforeWrite: r.checkOutcome,
			Controller: func(ctx context.Context, host belay.Host) error {
				tokens, controller, err := r.build(host, migration.Options{})
				if err != nil {
					return err
				}
				return crash.RunAll(ctx, tokens.Run, controller.Run)
			},
			Play: func() { r.awaitAborted(m, cancellation.CauseAnnotation) },
		}
	}
}
