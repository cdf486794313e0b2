package failover_test

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// A node that is cut off, powered off, released and started again, on KubeVirt
// 1.1, takes every write but those for a Node that is deleted.
func TestCrashPoints(t *testing.T) {
	t.Parallel()
	crash.Test(t, func(t *testing.T) crash.Scenario {
		r := rigOn(t, testbed.CellOptions{}).withVM(kubevirt.V1_1)
		first := r.Truth.Guests()[0]
		var processes atomic.Int64
		return crash.Scenario{
			Cell: r.Cell, Roles: roles,
			Cached: []schema.GroupVersionResource{
				standin.Nodes, standin.Leases, standin.Pods, standin.VolumeAttachments, configMaps, longhorn.Volumes, longhorn.Attachments,
			},
			BeforeWrite: func(w testbed.Write) error {
				if _, runs := r.Truth.Guest(first.ID); runs && (isForce(w) || r.isEvidence(w)) {
					t.Errorf("the guest still runs at: %v", w)
				}
				return nil
			},
			Controller: func(ctx context.Context, host belay.Host) error {
				c := recycle
				// A node that boots is unready until its first status. Were it late by then
				// too, that would be a second outage, with a token of its own.
				c.LookAfter = 2 * lookAfter
				c.LockHolder = fmt.Sprint("process-", processes.Add(1))
				controller, err := r.build(host, c)
				if err != nil {
					return err
				}
				defer r.expireLock(c.LockHolder)
				return controller.Run(ctx)
			},
			Play: func() {
				r.cutOff(r.victim)
				r.Until("the node to be powered off", func() bool { return len(r.bmcs[r.victim].Resets()) > 0 })
				r.Until("the node to be started again", func() bool { return slices.Contains(r.bmcs[r.victim].Resets(), "On") })
				r.awaitBackInService()
				for _, token := range must(r.tokens.List(r.ctx))(r) {
					if token.State != cancellation.Committed || token.Outcome != cancellation.Completed {
						t.Errorf("a token is %s and %s", token.State, token.Outcome)
					}
				}
				if resets := r.bmcs[r.victim].Resets(); !slices.Equal(resets, []string{"ForceOff", "On"}) {
					t.Errorf("the BMC was sent %v", resets)
				}
			},
		}
	})
}

// expireLock skips the minute for which a dead process's lock outlasts it.
func (r *rig) expireLock(holder string) {
	patch := fmt.Appendf(nil, `[{"op":"test","path":"/spec/holderIdentity","value":%q},`+
		`{"op":"replace","path":"/spec/renewTime","value":"2000-01-01T00:00:00.000000Z"}]`, holder)
	// It fails if the process held no lock.
	_, _ = r.Kube.CoordinationV1().Leases(lockNamespace).Patch(r.ctx, "node-"+r.victim, types.JSONPatchType, patch, metav1.PatchOptions{})
}
