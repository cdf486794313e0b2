package failover_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// disk is one volume on the victim with a replica on each node, and no belay.
type disk struct {
	*rig
	handle string
}

func (d disk) await(done func(longhorn.State) bool) {
	d.t.Helper()
	d.Eventually("Longhorn", func() error {
		if s := d.lh.Cached(d.handle); !done(s) {
			return fmt.Errorf("it is at:\n%s", s)
		}
		return nil
	})
}

func (d disk) detach(node string) {
	d.Must(d.lh.Unpublish(d.ctx, d.handle, node))
	d.await(func(s longhorn.State) bool { return s.Volume.Status.State == "detached" })
}

func (d disk) attach(node string) {
	d.Eventually("the volume to be attached", func() error { return d.lh.Publish(d.ctx, d.handle, node) })
}

func (d disk) lose(nodes ...string) {
	d.cutOff(nodes...)
	d.Until("Longhorn to notice", func() bool {
		return !slices.ContainsFunc(nodes, func(node string) bool { ready, _ := d.lh.NodeReady(node); return ready })
	})
}

func (d disk) regain(node string) {
	d.Machine(node).Reconnect()
	d.Until("Longhorn to notice", func() bool { ready, _ := d.lh.NodeReady(node); return ready })
}

func (d disk) expectWrite(from string, want ...string) {
	d.t.Helper()
	if arrived := d.lh.Write(d.handle, from); !slices.Equal(arrived, want) {
		d.t.Errorf("a write on %s reached %v; want %v", from, arrived, want)
	}
}

// These are the observed hazards. Each shows that the ground truth can fail a fence.
func TestTheHazardsOfLonghornsDataPlane(t *testing.T) {
	testbed.Long(t)
	for name, tc := range map[string]struct {
		counter   bool
		play      func(d disk, own, second, third string)
		violation string
	}{
		"survivors that were restarted take no old write": {play: func(d disk, own, second, third string) {
			d.lose(own)
			d.expectWrite(own, own, second, third)
			d.detach(own)
			d.attach(second)
			d.expectWrite(second, second, third)
			d.expectWrite(own, own)
		}},
		"a survivor that only looks stopped goes on taking them, and is refused": {play: func(d disk, own, second, third string) {
			d.lose(own, third)
			d.detach(own)
			d.expectWrite(own, own, third)
			d.attach(second)
			d.expectWrite(second, second)
		}},
		"survivors that are merely reopened take two writers": {violation: "two writers", play: func(d disk, own, second, _ string) {
			d.lh.Reopen(d.handle)
			d.attach(second) // A migration's second processes, on the same directories.
			d.lh.Write(d.handle, second)
			d.lh.Write(d.handle, own)
		}},
		"survivors that disagree are mixed": {violation: "mixes", play: func(d disk, own, second, _ string) {
			d.lose(own)
			d.partition()
			d.detach(own)
			d.attach(second)
		}},
		"the revision counter drops the one that lags": {counter: true, play: func(d disk, own, second, third string) {
			d.lose(own)
			d.partition()
			d.detach(own)
			d.attach(second)
			d.expectWrite(second, third)
		}},
		"so does a salvage": {play: func(d disk, own, second, third string) {
			d.lose(own)
			d.partition()
			must(d.Dynamic.Resource(longhorn.Engines).Namespace(d.LonghornNamespace).Patch(d.ctx, d.handle+"-e-0",
				types.MergePatchType, []byte(`{"spec":{"salvageRequested":true}}`), metav1.PatchOptions{}))(d.rig)
			d.detach(own)
			d.attach(second)
			d.expectWrite(second, third)
			d.await(func(s longhorn.State) bool { return !s.Engines[0].Spec.SalvageRequested })
		}},
		"a node that returns between detach and attach has its replica started": {violation: "mixes", play: func(d disk, own, second, third string) {
			d.lose(own)
			d.lh.Sever(true, own, second, third)
			d.lh.Write(d.handle, own)
			d.detach(own)
			d.lh.Sever(false, own, second, third)
			d.regain(own)
			d.attach(second)
		}},
		"auto-salvage revives the cut-off replica": {violation: "stale replica", play: func(d disk, own, second, third string) {
			d.lose(own)
			d.detach(own)
			d.attach(second)
			d.expectWrite(second, second, third)
			d.expectWrite(own, own)
			d.regain(own)
			d.Must(d.lh.FailInstanceManager(d.ctx, third))
			d.Must(d.lh.FailInstanceManager(d.ctx, second))
			d.Until("the stale replica to be used", func() bool { return slices.Equal(d.lh.Write(d.handle, second), []string{own}) })
		}},
		"an old engine that is stopped closes replicas on its old ports": {play: func(d disk, own, second, _ string) {
			d.lh.ReusePorts()
			d.lose(own)
			d.detach(own)
			d.attach(second)
			d.regain(own)
			d.Await("the volume to be faulted", func(e testbed.Entry) bool {
				return e.Is(longhorn.Volumes, d.handle) && strings.Contains(strings.Join(e.Changes(), " "), "faulted")
			})
			d.Close()
			d.Truth.TakeViolations() // Its replica is then salvaged too, as above.
		}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.lh = must(longhorn.Start(r.World, longhorn.Options{DataPlane: true}))(r)
			r.disks = append(r.disks, must(r.lh.CreateVolume(r.ctx, "root", longhorn.VolumeOptions{RevisionCounter: tc.counter}))(r))
			d := disk{r, r.disks[0].Handle}
			d.attach(r.victim)
			d.expectWrite(r.victim, r.Nodes...)
			tc.play(d, r.Nodes[0], r.Nodes[1], r.Nodes[2])
			r.Close()
			if seen := strings.Join(r.Truth.TakeViolations(), "; "); !strings.Contains(seen, tc.violation) || tc.violation == "" && seen != "" {
				t.Errorf("the violations are %q; want %q", seen, tc.violation)
			}
		})
	}
}

func TestARebootWithNoBelayMixesReplicasThatHaveNoCounter(t *testing.T) {
	testbed.Long(t)
	for _, counter := range []bool{false, true} {
		t.Run(fmt.Sprint("counter ", counter), func(t *testing.T) {
			r := newRig(t).withVMOn(longhorn.VolumeOptions{RevisionCounter: counter}, "Always")
			old := r.Truth.Guests()[0]
			failures["dead"](r)
			r.MarkUnknown(r.victim)
			r.Must(r.heal())
			r.awaitCopy(old)
			r.Close()
			if seen := strings.Join(r.Truth.TakeViolations(), "; "); strings.Contains(seen, "mixes") == counter || counter && seen != "" {
				t.Errorf("the violations are %q", seen)
			}
		})
	}
}
