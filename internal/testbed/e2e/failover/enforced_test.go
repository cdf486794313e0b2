package failover_test

import (
	"context"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
	"github.com/belay-k8s/belay/internal/testbed/standin/nodedown"
)

// unfencing is storage with no fence of its own: a detach takes nothing from a node that runs on.
type unfencing struct {
	standin.Driver
	rig *rig
}

func (d unfencing) Unpublish(ctx context.Context, volume *corev1.PersistentVolume, node string) error {
	if node == d.rig.victim && d.rig.Machine(node).Powered() {
		return nil
	}
	return d.Driver.Unpublish(ctx, volume, node)
}

// Harvester's timers are cut to nothing. The cell fails the test if a disk gets two writers,
// as it does without the guards.
func TestTheGuardsKeepHarvestersTimerFromMakingTwoWriters(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	for name, tc := range map[string]struct {
		generation nodedown.Generation
		release    kubevirt.Release
		guard      policy.Policy
	}{
		"1.7": {nodedown.Tainting, kubevirt.V1_7, policy.TaintGuard},
		"1.3": {nodedown.Deleting, kubevirt.V1_1, policy.LauncherGuard},
	} {
		cutOffUnder := func(t *testing.T, policies ...policy.Policy) *rig {
			r := newRig(t)
			if !r.ServesPolicies() {
				t.Skip("admission policies need Kubernetes 1.30")
			}
			r.Enforce(policies...)
			// Longhorn's replicas would drop the old writer. A shared block device takes both.
			r.SetDriver(testbed.PlainDriver, unfencing{r.Driver(testbed.PlainDriver), r})
			r.withStack(tc.release).CreateClaim(testbed.Claim{Name: "shared", Shared: true})
			r.disks = append(r.disks, must(r.lh.CreateVolume(r.ctx, "root", longhorn.VolumeOptions{ReplicaNodes: r.Nodes[len(r.Nodes)-1:]}))(r))
			r.vm = must(r.kv.CreateVM(r.ctx, kubevirt.VMOptions{Claims: []string{"root", "shared"}, RunStrategy: "RerunOnFailure"}))(r)
			r.Must(nodedown.Start(r.World, nodedown.Options{Generation: tc.generation, Period: 1, MigrationTimeout: 1}))
			r.cutOff(r.victim)
			return r
		}
		t.Run(name, func(t *testing.T) {
			r := cutOffUnder(t, policy.All...)
			launcher := r.vm.Launcher().Name
			// Kubernetes does this after five minutes.
			r.Must(r.Kube.CoreV1().Pods(r.Namespace).Delete(r.ctx, launcher, metav1.DeleteOptions{}))
			r.Until("Harvester to be refused again and again", func() bool { return strings.Count(r.Journal.String(), "'"+tc.guard.Name+"'") >= 3 })
			must(r.Kube.CoreV1().Pods(r.Namespace).Get(r.ctx, launcher, metav1.GetOptions{}))(r)
			if guests := r.Truth.Guests(); r.outOfService() || len(guests) != 1 || guests[0].Node != r.victim {
				t.Errorf("out of service: %t; the guests are %v", r.outOfService(), guests)
			}

			r.run(powerOff)
			r.awaitMoved()
			r.awaitVerified()
			r.Must(r.revive())
			r.awaitBackInService()
		})
		t.Run(name+" without them", func(t *testing.T) {
			r := cutOffUnder(t)
			r.Until("a second writer", func() bool {
				return slices.ContainsFunc(r.Truth.TakeViolations(), func(v string) bool { return strings.Contains(v, "two nodes write") })
			})
			r.Close()
			r.Truth.TakeViolations()
		})
	}
}
