package longhorn_test

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/longhorn"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/volume"
)

// spoiled serves one cluster until its CSINodes are listed, which ends Kubernetes' part of
// a repair's first look, and another from then on.
type spoiled struct {
	before, after vt.Client
	looked        atomic.Bool
}

func (s *spoiled) Resource(resource schema.GroupVersionResource) dynamic.NamespaceableResourceInterface {
	if s.looked.Load() {
		return s.after.Resource(resource)
	}
	s.looked.Store(resource.Resource == "csinodes")
	return s.before.Resource(resource)
}

// Each repair is shown to write, and then to refuse with one precondition taken away,
// before the step, before its confirmation or behind a cache.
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
		// harmless are the spoilers that a confirmation need not notice: with no ticket,
		// nothing is attached, and no ticket is judged by its PersistentVolume.
		harmless []string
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
			harmless: []string{"the claim leads to nothing"},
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
			harmless: []string{"a pod", "a mount", "a VolumeAttachment"},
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
		clusterWith := func(edit func(*vt.Cluster, *vt.Disk)) vt.Cluster {
			cluster := vt.Cluster{Nodes: vt.Nodes("a", "b"), Disks: []vt.Disk{test.disk}}
			cluster.Disks[0].Sides = slices.Clone(test.disk.Sides)
			edit(&cluster, &cluster.Disks[0])
			return cluster
		}
		stepOn := func(host belay.Host, evidence vt.Cluster) belay.Progress {
			repairer := must(longhorn.NewRepairer(host, must(longhorn.New(host, longhorn.Options{})), longhorn.RepairOptions{Evidence: evidence}))
			return must(test.step(repairer, context.Background(), types.NamespacedName{Namespace: vt.Namespace, Name: "disk"}))
		}
		run := func(before, after vt.Cluster) (belay.Progress, int) {
			client := &spoiled{before: before.Client(), after: after.Client()}
			return stepOn(belay.Host{Client: client}, before), len(client.before.Writes()) + len(client.after.Writes())
		}
		sound := clusterWith(func(*vt.Cluster, *vt.Disk) {})
		if progress, writes := run(sound, sound); writes == 0 || len(progress.Actions) != 1 || progress.Done || !strings.HasPrefix(progress.Actions[0].String(), action) {
			t.Errorf("%s: got %+v, with %d writes", action, progress, writes)
		}
		slow := sound.Client()
		slow.PrependReactor("get", "nodes", func(clienttesting.Action) (bool, runtime.Object, error) { return true, nil, context.DeadlineExceeded })
		if progress := stepOn(slow.Host(), sound); len(slow.Writes()) > 0 || !slices.Equal(vt.Reasons(progress.Blockers), []belay.Reason{belay.ReasonStepTimedOut}) {
			t.Errorf("%s, out of time: got %+v, with %d writes", action, progress, len(slow.Writes()))
		}
		for name, spoiler := range test.spoilers {
			unsound := clusterWith(spoiler.edit)
			if progress, writes := run(unsound, unsound); writes > 0 || !slices.Contains(vt.Reasons(progress.Blockers), spoiler.reason) {
				t.Errorf("%s, with %s: got %+v, with %d writes", action, name, progress, writes)
			}
			if progress, writes := run(sound, unsound); (writes > 0 || progress.Done) && !slices.Contains(test.harmless, name) {
				t.Errorf("%s, with %s since its first look: got %+v, with %d writes", action, name, progress, writes)
			}
			live := unsound.Client()
			if progress := stepOn(belay.Host{Client: live, Caches: sound.Caches()}, unsound); len(live.Writes()) > 0 || progress.Done {
				t.Errorf("%s, with %s behind stale caches: got %+v, with %d writes", action, name, progress, len(live.Writes()))
			}
		}
	}
}
