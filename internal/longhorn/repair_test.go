package longhorn_test

import (
	"context"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/longhorn"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/volume"
)

// Each repair is shown to write, and then to refuse with one precondition taken away.
func TestRepairsRefuse(t *testing.T) {
	type step func(*longhorn.Repairer, context.Context, types.NamespacedName) (belay.Progress, error)
	type spoiler struct {
		edit   func(*vt.Cluster, *vt.Disk)
		reason belay.Reason
	}
	const refused = longhorn.ReasonRepairRefused
	for action, test := range map[string]struct {
		step     step
		disk     vt.Disk
		spoilers map[string]spoiler
	}{
		"remove ticket": {
			step: func(r *longhorn.Repairer, ctx context.Context, claim types.NamespacedName) (belay.Progress, error) {
				return r.KeepOnly(ctx, claim, "a")
			},
			disk: vt.Disk{Name: "disk", MigrationNode: "b", Sides: []vt.Side{vt.Using("a"), {Node: "b", Ticket: vt.Alive}}},
			spoilers: map[string]spoiler{
				"the survivor has no pod":    {func(_ *vt.Cluster, d *vt.Disk) { d.Sides[0].Pod = vt.Absent }, refused},
				"its pod is leaving":         {func(_ *vt.Cluster, d *vt.Disk) { d.Sides[0].Pod = vt.Ending }, refused},
				"it has no ticket":           {func(_ *vt.Cluster, d *vt.Disk) { d.Sides[0].Ticket = vt.Absent }, refused},
				"it is not Ready":            {func(c *vt.Cluster, _ *vt.Disk) { c.Nodes[0].NotReady = true }, refused},
				"the other is not Ready":     {func(c *vt.Cluster, _ *vt.Disk) { c.Nodes[1].NotReady = true }, belay.ReasonFencingRequired},
				"the other has it mounted":   {func(_ *vt.Cluster, d *vt.Disk) { d.Sides[1].InUse = true }, volume.ReasonStillMounted},
				"the claim leads to nothing": {func(_ *vt.Cluster, d *vt.Disk) { d.NoPV = true }, refused},
			},
		},
		"clear": {
			step: (*longhorn.Repairer).ClearMigration,
			disk: vt.Disk{Name: "disk", CurrentMigrationNode: "b", Sides: []vt.Side{{Node: "a"}}},
			spoilers: map[string]spoiler{
				"a pod":              {func(_ *vt.Cluster, d *vt.Disk) { d.Sides[0].Pod = vt.Alive }, refused},
				"a mount":            {func(_ *vt.Cluster, d *vt.Disk) { d.Sides[0].InUse = true }, refused},
				"a VolumeAttachment": {func(_ *vt.Cluster, d *vt.Disk) { d.Sides[0].Attachment = vt.Ending }, refused},
				"a ticket":           {func(_ *vt.Cluster, d *vt.Disk) { d.Sides[0].OtherTicket = "backup-controller" }, refused},
			},
		},
		"delete Engine.longhorn.io longhorn-system/vol-disk-e-0": {
			step: (*longhorn.Repairer).RemoveExtraEngine,
			disk: vt.Disk{
				Name: "disk", Node: "a", CurrentNode: "a", Sides: []vt.Side{vt.Using("a"), {Node: "b"}},
				Engines: []vt.Engine{{Node: "b", Active: true}, {Node: "a", Active: true}},
			},
			spoilers: map[string]spoiler{
				"a pod on its node":     {func(_ *vt.Cluster, d *vt.Disk) { d.Sides[1].Pod = vt.Alive }, refused},
				"a mount on its node":   {func(_ *vt.Cluster, d *vt.Disk) { d.Sides[1].InUse = true }, refused},
				"a ticket for its node": {func(_ *vt.Cluster, d *vt.Disk) { d.Sides[1].Ticket = vt.Alive }, refused},
				"its node is not Ready": {func(c *vt.Cluster, _ *vt.Disk) { c.Nodes[1].NotReady = true }, refused},
				"no current node":       {func(_ *vt.Cluster, d *vt.Disk) { d.CurrentNode = "" }, refused},
				"a wrong current node":  {func(_ *vt.Cluster, d *vt.Disk) { d.Node, d.CurrentNode = "b", "b" }, refused},
			},
		},
	} {
		run := func(edit func(*vt.Cluster, *vt.Disk)) (belay.Progress, int) {
			cluster := vt.Cluster{Nodes: vt.Nodes("a", "b"), Disks: []vt.Disk{test.disk}}
			cluster.Disks[0].Sides = slices.Clone(test.disk.Sides)
			edit(&cluster, &cluster.Disks[0])
			client := cluster.Client()
			repairer := must(longhorn.NewRepairer(client.Host(), backendOf(client), longhorn.RepairOptions{Evidence: cluster}))
			progress := must(test.step(repairer, context.Background(), types.NamespacedName{Namespace: vt.Namespace, Name: "disk"}))
			return progress, len(client.Writes())
		}
		if progress, writes := run(func(*vt.Cluster, *vt.Disk) {}); writes == 0 || len(progress.Actions) != 1 || progress.Done || !strings.HasPrefix(progress.Actions[0].String(), action) {
			t.Errorf("%s: got %+v, with %d writes", action, progress, writes)
		}
		for name, spoiler := range test.spoilers {
			if progress, writes := run(spoiler.edit); writes > 0 || !slices.Contains(vt.Reasons(progress.Blockers), spoiler.reason) {
				t.Errorf("%s, with %s: got %+v, with %d writes", action, name, progress, writes)
			}
		}
	}
}
