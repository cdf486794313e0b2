package backup_test

import (
	"context"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/backup"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/backups"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func TestCrashPoints(t *testing.T) {
	t.Parallel()
	t.Run("a backup", func(t *testing.T) {
		t.Parallel()
		crash.Test(t, func(t *testing.T) crash.Scenario {
			r := emptyRig(t, -1).withVM(kubevirt.Halted, "root")
			b, _ := r.uploading("nightly")
			// An upload that outlives its snapshot is known only through the token.
			release := r.harvester.Hold(backups.ReleaseUpload)
			return b.crashingAbort(backup.Options{}, func() {
				r.AwaitGone(backups.Snapshots, r.Namespace, "nightly-volume-root")
				b.awaitBlocker(backup.ReasonUploadRemains)
				release()
			})
		})
	})
	t.Run("a restore", func(t *testing.T) {
		testbed.Long(t)
		t.Parallel()
		crash.Test(t, func(t *testing.T) crash.Scenario {
			r := restoreRig(t, kubevirt.Always)
			r.harvester.Hold(backups.Provision)
			o := r.restore("copy", "saved", "vm2")
			r.awaitObject(kubevirt.VMIs, "vm2")
			return o.crashingAbort(mayDelete, func() {}, "backup-delete-vm")
		})
	})
}

func (o operation) crashingAbort(opts backup.Options, meanwhile func(), moreRoles ...string) crash.Scenario {
	var err error
	o.tokens, _, err = o.build(belay.Host{Client: o.Dynamic, LonghornNamespace: o.LonghornNamespace}, opts)
	o.Must(err)
	o.annotate(cancellation.AnnotationAbort, "crash test")
	return crash.Scenario{
		Cell: o.Cell, Roles: append(moreRoles, roles...), BeforeWrite: o.checkOutcome,
		Cached: []schema.GroupVersionResource{
			backups.Backups, backups.Restores, backups.Snapshots, backups.Contents, backups.Uploads,
			longhorn.Attachments, kubevirt.VMs, kubevirt.VMIs, standin.Claims, standin.Leases,
		},
		Controller: func(ctx context.Context, host belay.Host) error {
			tokens, controller, err := o.build(host, opts)
			if err != nil {
				return err
			}
			return crash.RunAll(ctx, tokens.Run, controller.Run)
		},
		Play: func() {
			meanwhile()
			o.awaitOutcome(cancellation.Aborted, cancellation.CauseAnnotation)
		},
	}
}
