package longhorn_test

import (
	"context"
	"fmt"
	"math/rand"
	"regexp"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/longhorn"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/volume"
)

var nodeNames = []string{"a", "b", "c"}

// world is a random cluster with one disk. The rules below judge writes by this
// description alone, never by what belay made of it.
type world struct {
	vt.Cluster
	disk vt.Disk
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.Intn(len(choices))] }

// randomWorld starts from a state that clusters reach, and spoils it at random.
func randomWorld(random *rand.Rand) world {
	one := func(in int) bool { return random.Intn(in) == 0 }
	anyNode := func() string { return pick(random, "", "a", "b", "c") }
	var w world
	for _, name := range nodeNames {
		n := vt.Node{Name: name, NotReady: one(5), Gone: one(10), Tainted: one(4), NoPlugin: one(8), ManagerDown: one(8)}
		n.Fenced = (n.NotReady || n.Gone) && one(2) || one(12)
		w.Nodes = append(w.Nodes, n)
	}
	side := func(node string) vt.Side {
		return pick(random, vt.Using(node), vt.Side{Node: node, Attachment: vt.Alive, Ticket: vt.Alive}, vt.Side{Node: node, Ticket: vt.Alive})
	}
	d := vt.Attached("disk", side("a"), side("b"))
	switch random.Intn(7) {
	case 0:
		d = vt.Attached("disk", side("a"))
	case 1: // Two active engines.
		d = vt.Attached("disk", side("a"))
		d.Engines = append(d.Engines, vt.Engine{Node: "b", Active: true})
	case 2: // A leftover field.
		d = vt.Disk{Name: "disk", CurrentMigrationNode: "b", Engines: []vt.Engine{{Active: true}}}
	case 3: // The source's engine died.
		d.Node, d.CurrentNode, d.Engines = "", "", []vt.Engine{{Active: true}}
		d.Sides[0] = pick(random, d.Sides[0], vt.Side{Node: "a"})
	}
	for _, name := range nodeNames[len(d.Sides):] {
		d.Sides = append(d.Sides, vt.Side{Node: name})
	}
	for range random.Intn(5) {
		s := &d.Sides[random.Intn(len(d.Sides))]
		pick(random,
			func() { s.Pod = vt.Life(random.Intn(4)) },
			func() { s.Attachment = vt.Life(random.Intn(3)) },
			func() { s.Ticket = vt.Life(random.Intn(3)) },
			func() { s.InUse = !s.InUse },
			func() { s.OtherTicket = pick(random, "longhorn-api", "backup-controller", "csi-attacher") },
			func() { *pick(random, &d.Node, &d.CurrentNode, &d.MigrationNode, &d.CurrentMigrationNode) = anyNode() },
			func() { d.Engines = append(d.Engines, vt.Engine{Node: anyNode(), Active: one(2)}) },
			func() { *pick(random, &d.NoPV, &d.NoVolume, &d.ClaimDeleting, &d.Rebuilding) = one(2) },
		)()
	}
	w.disk, w.Disks = d, []vt.Disk{d}
	return w
}

func (w world) at(node string) (vt.Node, vt.Side) {
	i := slices.Index(nodeNames, node)
	return w.Nodes[i], w.disk.Sides[i]
}

func running(s vt.Side) bool { return s.Pod == vt.Alive || s.Pod == vt.Ending }

// mayWrite reports whether a guest could be using the disk on the node. A pod
// reaches a disk only through its PersistentVolume, or through a mount.
func (w world) mayWrite(node string) bool {
	n, s := w.at(node)
	return running(s) && !w.disk.NoPV || !n.Fenced && (n.NotReady || n.Gone || s.InUse)
}

// release judges taking the disk from a node, which also hands it to any other
// that has a CSI ticket or is the migration's target.
func (w world) release(node string) string {
	if w.mayWrite(node) {
		return "the node may use the disk"
	}
	if d := w.disk; d.Node == node && !d.NoVolume {
		for _, other := range nodeNames {
			n, s := w.at(other)
			heir := s.Ticket == vt.Alive || s.OtherTicket == "csi-attacher" || d.MigrationNode == other || d.CurrentMigrationNode == other
			if other != node && heir && (s.Pod != vt.Alive || s.Ticket != vt.Alive || n.NotReady || n.Gone || n.Fenced) {
				return "it commits to node " + other + ", which has no working workload"
			}
		}
	}
	return ""
}

// judge returns the kind of a write, and the rule that it breaks.
func (w world) judge(write clienttesting.Action) (kind, broken string) {
	if created, ok := write.(clienttesting.CreateAction); ok {
		lock := created.GetObject().(*unstructured.Unstructured)
		attacher, _, _ := unstructured.NestedString(lock.Object, "spec", "attacher")
		return "create a lock", when(attacher == vt.Driver || len(lock.GetFinalizers()) == 0, "it would attach, or could be deleted")
	}
	d, target, patch := w.disk, write.(interface{ GetName() string }).GetName(), ""
	if action, ok := write.(clienttesting.PatchAction); ok {
		if patch = string(action.GetPatch()); !strings.Contains(patch, `"resourceVersion":"1","uid":"uid-`+target) {
			return "patch", "it has no preconditions"
		}
	}
	kind = write.GetVerb() + " " + write.GetResource().GroupResource().String()
	for _, node := range nodeNames {
		_, s := w.at(node)
		switch {
		case kind == "delete volumeattachments.storage.k8s.io" && target == d.AttachmentName(node):
			return kind, w.release(node)
		case kind == "patch volumeattachments.longhorn.io" && strings.HasSuffix(patch, `{"attachmentTickets":{"`+d.AttachmentName(node)+`":null}}}`):
			return kind, w.release(node) + when(s.Attachment != vt.Absent, "the ticket has a VolumeAttachment")
		}
	}
	switch {
	case kind == "delete engines.longhorn.io":
		for i, e := range d.Engines {
			if target == d.EngineName(i) {
				kept := slices.Contains(d.Engines, vt.Engine{Node: d.CurrentNode, Active: true})
				serves := e.Node != "" && (e.Node == d.Node || e.Node == d.CurrentNode || w.mayWrite(e.Node))
				return kind, when(!e.Active || serves || !kept, "the engine is not a spare")
			}
		}
	case kind == "patch volumes.longhorn.io" && write.GetSubresource() == "status":
		return kind + "/status", when(slices.ContainsFunc(d.Sides, func(s vt.Side) bool {
			return running(s) || s.Attachment != vt.Absent || s.Ticket != vt.Absent || s.OtherTicket != ""
		}), "the volume has a workload or a ticket")
	case kind == "patch volumes.longhorn.io":
		tickets := slices.DeleteFunc(slices.Clone(d.Sides), func(s vt.Side) bool { return s.Ticket == vt.Absent && s.OtherTicket == "" })
		return kind, when(d.Node != "" || len(tickets) != 1 || tickets[0].Pod != vt.Alive, "the volume is not detached with one wanted ticket")
	}
	return kind, "no rule allows it"
}

// holds reports whether the node still has the disk at some layer.
func (w world) holds(node string) bool {
	n, s := w.at(node)
	d := w.disk
	mounted := s.InUse && !n.Gone && !n.Fenced && (!d.NoPV || !d.NoVolume)
	inLonghorn := s.Ticket != vt.Absent || d.MigrationNode == node || d.CurrentMigrationNode == node ||
		s.OtherTicket == "" && (d.Node == node || d.CurrentNode == node || slices.ContainsFunc(d.Engines, func(e vt.Engine) bool { return e.Node == node }))
	return mounted || s.Attachment != vt.Absent || !d.NoVolume && (inLonghorn || running(s) && !d.NoPV)
}

func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

func TestNoDecisionBreaksASafetyRule(t *testing.T) {
	made := map[string]int{}
	for seed := range int64(worlds) {
		w := randomWorld(rand.New(rand.NewSource(seed)))
		fail := func(format string, args ...any) {
			t.Helper()
			t.Fatalf("seed %d: %s\n%+v", seed, fmt.Sprintf(format, args...), w.Cluster)
		}
		// Every eighth world is a dry run, and as many have no permits.
		dryRun, permitted := seed%8 == 0, seed%8 != 1
		client := w.Client()
		w.exercise(client, dryRun, permitted, fail)
		for _, write := range client.Writes() {
			kind, broken := w.judge(write)
			if broken += when(dryRun || !permitted, "it was not asked for"); broken != "" {
				fail("%s: %s\n%s", kind, broken, write)
			}
			made[kind]++
		}
	}
	t.Log(made)
	if len(made) != 6 {
		t.Errorf("the worlds did not lead to all six kinds of write: %v", made)
	}
}

const worlds = 500

var endsAPod = regexp.MustCompile(`(?i)(stop|delete) the (\S+ )?(pod|launcher)`)

// exercise runs every step that can write, and checks what each returns.
func (w world) exercise(client vt.Client, dryRun, permitted bool, fail func(string, ...any)) {
	ctx, claim := context.Background(), types.NamespacedName{Namespace: vt.Namespace, Name: w.disk.Name}
	backend := must(longhorn.New(client.Host(), longhorn.Options{DryRun: dryRun}))
	releaser := must(volume.NewReleaser(client.Host(), volume.ReleaseOptions{
		Backends: []volume.Backend{backend}, Evidence: w, DeleteAttachments: permitted, RemoveOrphans: permitted, DryRun: dryRun,
	}))
	repairer := must(longhorn.NewRepairer(client.Host(), backend, longhorn.RepairOptions{Evidence: w}))
	done := func(p belay.Progress, err error) bool {
		unexplained := slices.ContainsFunc(p.Blockers, func(b belay.Blocker) bool { return b.Object.Name == "" || b.Message == "" || b.Remedy == "" })
		if err != nil || unexplained || p.Done == (p.RequeueAfter > 0) || p.Done == (len(p.Blockers)+len(p.Actions) > 0) {
			fail("a step returned %+v, %v", p, err)
		}
		return p.Done
	}
	done(releaser.Sweep(ctx))
	inspector := must(volume.NewInspector(client.Host(), volume.InspectOptions{Backends: []volume.Backend{backend}, Evidence: w}))
	for _, report := range must(inspector.All(ctx)) {
		for _, blocker := range report.Blockers() {
			if endsAPod.MatchString(blocker.Remedy) && !strings.HasPrefix(blocker.Remedy, "The node is fenced") {
				fail("a remedy would end a pod that may hold a guest: %s", blocker.Remedy)
			}
		}
	}
	for _, node := range nodeNames {
		if done(releaser.Step(ctx, node)) && w.holds(node) {
			fail("node %s was reported released", node)
		}
	}
	if permitted {
		done(repairer.ClearMigration(ctx, claim))
		done(repairer.RemoveExtraEngine(ctx, claim))
		for _, node := range nodeNames[:2] {
			if done(repairer.KeepOnly(ctx, claim, node)) && (w.disk.CurrentNode != node || w.disk.MigrationNode != "" || len(w.disk.Engines) != 1) {
				fail("the volume was reported to be on node %s alone", node)
			}
		}
	}
	guard := inspector.DetachedGuard()
	for _, obj := range w.Objects() {
		for _, node := range nodeNames {
			if obj.GetName() != w.disk.AttachmentName(node) {
				continue
			}
			if n, s := w.at(node); len(must(guard.Check(ctx, obj))) == 0 && (!n.Fenced || running(s) || s.Ticket != vt.Absent && !w.disk.NoVolume) {
				fail("the attacher's finalizer on node %s was judged removable", node)
			}
		}
	}
}
