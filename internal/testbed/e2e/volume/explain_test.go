package volume_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/belay-k8s/belay"
	belaylonghorn "github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/volume"
	"github.com/belay-k8s/belay/volume/explain"
)

type question func() (*explain.Tree, error)

// explained is a VM on Longhorn with no belay controller, and four questions.
type explained struct {
	*migrating
	aboutVM, aboutClaim, aboutMigration, aboutTarget question
}

func newExplained(t *testing.T) *explained {
	t.Parallel()
	f := &explained{migrating: vmOnLonghorn(fixtureFor(t, twoNodes, "explain"), "root")}
	e, err := explain.New(f.client.Host(), explain.Options{})
	f.Must(err)
	named := func(name string) types.NamespacedName {
		return types.NamespacedName{Namespace: f.Namespace, Name: name}
	}
	f.aboutVM = func() (*explain.Tree, error) { return e.VM(f.ctx, named("vm1")) }
	f.aboutClaim = func() (*explain.Tree, error) { return e.Claim(f.ctx, named("root")) }
	f.aboutMigration = func() (*explain.Tree, error) { return e.Migration(f.ctx, named("mig")) }
	f.aboutTarget = func() (*explain.Tree, error) { return e.Node(f.ctx, f.Nodes[1]) }
	t.Cleanup(func() {
		if writes := f.client.Writes(); len(writes) > 0 {
			t.Errorf("explaining wrote: %v", writes)
		}
	})
	return f
}

// answers returns the drawn tree, once it has exactly these reasons.
func (f *explained) answers(ask question, want ...belay.Reason) (drawn string) {
	f.t.Helper()
	slices.Sort(want)
	f.Eventually(fmt.Sprint("the reasons ", want), func() error {
		tree, err := ask()
		if err != nil {
			return err
		}
		if drawn = tree.String(); !slices.Equal(slices.Sorted(slices.Values(volumetest.Reasons(tree.AllBlockers()))), want) {
			return errors.New(drawn)
		}
		return nil
	})
	return drawn
}

func (f *explained) shows(drawn, part string, times int) {
	f.t.Helper()
	if got := strings.Count(drawn, part); got != times {
		f.t.Errorf("%q shows %d times, not %d, in\n%s", part, got, times, drawn)
	}
}

func TestAMigrationIsExplainedAtEveryLayer(t *testing.T) {
	f := newExplained(t)
	f.answers(f.aboutVM)
	f.shows(f.answers(f.aboutTarget), "PersistentVolume", 0)
	if _, err := f.aboutMigration(); !apierrors.IsNotFound(err) {
		t.Errorf("before the migration: %v", err)
	}

	m, err := f.vm.Migrate(f.ctx, kubevirt.MigrateOptions{Name: "mig", HoldAt: kubevirt.BeforePorts})
	f.Must(err)
	for _, drawn := range []string{f.answers(f.aboutVM), f.answers(f.aboutMigration), f.answers(f.aboutClaim), f.answers(f.aboutTarget, belay.ReasonPodRunning)} {
		for _, layer := range []string{"VolumeAttachment csi-", "Ticket csi-", "Engine.longhorn.io", "Replica.longhorn.io"} {
			f.shows(drawn, layer, 2)
		}
	}

	f.Must(m.Delete(f.ctx))
	f.shows(f.answers(f.aboutMigration, explain.ReasonAbortPending), "prepares the target", 1)

	f.Must(f.lh.StopManagers(f.ctx))
	f.Must(f.Kube.CoreV1().Pods(f.Namespace).Delete(f.ctx, m.TargetPod().Name, metav1.DeleteOptions{}))
	stuck := []belay.Reason{
		volume.ReasonAttachedTwice, volume.ReasonDetachFailing, belaylonghorn.ReasonManagerDown,
		belaylonghorn.ReasonTicketRemains, belaylonghorn.ReasonMigrating, belaylonghorn.ReasonEngineRemains,
	}
	f.shows(f.answers(f.aboutTarget, stuck...), "cannot reach longhorn-backend", 1)
	f.answers(f.aboutClaim, stuck...)

	f.Must(f.lh.StartManagers(f.ctx))
	// An answer read across the rollback can have no blocker, and still the withdrawn ticket.
	f.Eventually("the rollback", func() error { return f.lh.RolledBack(f.ctx, f.disks[0].Handle, f.Nodes[0]) })
	f.shows(f.answers(f.aboutClaim), "Ticket csi-", 1)
}

func TestF18AStuckClaimAndADeadNodeAreExplained(t *testing.T) {
	f := newExplained(t)
	f.remove(f.claimNamed("root"))
	for _, ask := range []question{f.aboutClaim, f.aboutVM} {
		tree, err := ask()
		f.Must(err)
		if blockers := tree.AllBlockers(); len(blockers) != 1 || blockers[0].Reason != volume.ReasonClaimInUse || blockers[0].Object.Name != f.vm.Launcher().Name {
			t.Errorf("the consumer is not named in\n%s", tree)
		}
	}

	f.Machine(f.Nodes[0]).CutOff()
	f.MarkUnknown(f.Nodes[0])
	f.untilBlocked(belay.ReasonFencingRequired, func() (belay.Progress, error) {
		tree, err := f.aboutVM()
		f.Must(err)
		return belay.Progress{Blockers: tree.AllBlockers()}, nil
	})
}
