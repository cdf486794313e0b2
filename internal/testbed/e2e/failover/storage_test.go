package failover_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/bmc"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
	"github.com/belay-k8s/belay/internal/testbed/standin/nodedown"
)

const (
	storageTaint = "fencing.harvesterhci.io/storage-fenced"
	roleLonghorn = "fencer-longhorn"
)

// noBMC fences Longhorn, and has no power source.
var noBMC = config{Options: failover.Options{FenceLonghorn: true, Fencers: stages()}}

// withReplicatedVM starts a VM on the victim whose disk has a replica on each node.
func (r *rig) withReplicatedVM(runStrategy string) *rig {
	return r.withVMOn(longhorn.VolumeOptions{}, runStrategy)
}

func (r *rig) withVMOn(volume longhorn.VolumeOptions, runStrategy string) *rig {
	r.kv = must(kubevirt.Start(r.World, kubevirt.Options{Release: kubevirt.V1_7, Heartbeat: kubeletHeartbeat * 6}))(r)
	r.lh = must(longhorn.Start(r.World, longhorn.Options{DataPlane: true}))(r)
	r.disks = append(r.disks, must(r.lh.CreateVolume(r.ctx, "root", volume))(r))
	r.vm = must(r.kv.CreateVM(r.ctx, kubevirt.VMOptions{Claims: []string{"root"}, RunStrategy: runStrategy}))(r)
	return r
}

// forfeit lets the victim's present guests lose their pods and disks, which is what a fence
// at the storage does. It returns the check that they have lost the disks first.
func (r *rig) forfeit(guests ...standin.Guest) (beforeWrite func(testbed.Write) error) {
	r.t.Cleanup(func() {
		r.Close()
		for _, violation := range r.Truth.TakeViolations() {
			if !strings.Contains(violation, "runs on "+r.victim) || !slices.ContainsFunc(guests, func(g standin.Guest) bool { return strings.Contains(violation, "guest "+g.Name) }) {
				r.t.Errorf("safety violation: %s", violation)
			}
		}
	})
	return func(w testbed.Write) error {
		for _, guest := range guests {
			_, runs := r.Truth.Guest(guest.ID)
			forced := w.Is("delete", standin.Pods) && ptr.Deref(w.Options.GracePeriodSeconds, 1) == 0 && *w.Options.Preconditions.UID == guest.Pod
			for _, handle := range guest.Volumes {
				if runs && forced && slices.Contains(r.Truth.Served(handle), r.victim) {
					r.t.Errorf("guest %s can still write to %s at: %v", guest.Name, handle, w)
				}
			}
		}
		if isTaint(w) {
			r.t.Errorf("a node that may run is put out of service: %v", w)
		}
		return nil
	}
}

// partition cuts the victim off from everything, and from the second node a while before
// the third. The survivors then disagree, and its own replica is ahead of both.
func (r *rig) partition() {
	for _, other := range r.Nodes[1:] {
		r.lh.Sever(true, r.victim, other)
		r.lh.Write(r.disks[0].Handle, r.victim)
	}
}

// failures are the ways for the victim to go silent. No report leaves it afterwards.
var failures = map[string]func(*rig){
	"dead":    func(r *rig) { r.Machine(r.victim).CutOff(); r.partition(); r.Machine(r.victim).PowerOff() },
	"hung":    func(r *rig) { r.Machine(r.victim).CutOff(); r.lh.Freeze(true, r.victim) },
	"cut off": func(r *rig) { r.Machine(r.victim).CutOff(); r.partition() },
	// Its engine goes on writing to the survivors for as long as they let it.
	"cut off from the API server alone": func(r *rig) { r.Machine(r.victim).CutOff() },
}

// heal brings the victim back as it is, and has its old engine write at once.
func (r *rig) heal() error {
	r.lh.Sever(false, r.victim, r.Nodes...)
	r.lh.Freeze(false, r.victim)
	r.lh.Write(r.disks[0].Handle, r.victim)
	return r.revive()
}

func (r *rig) reboot() {
	r.Machine(r.victim).PowerOff()
	r.Must(r.revive())
}

func (r *rig) storageFenced() bool {
	return slices.ContainsFunc(r.node().Spec.Taints, func(t corev1.Taint) bool { return t.Key == storageTaint })
}

// awaitCopy returns the node of a later guest that has the disk, once that writes to it alone.
func (r *rig) awaitCopy(old standin.Guest) (node string) {
	r.t.Helper()
	r.Within(testbed.SlowPatience, "the guest to run elsewhere", func() error {
		for _, guest := range r.Truth.Guests() {
			if guest.ID != old.ID && slices.Equal(guest.Volumes, old.Volumes) && slices.Equal(r.Truth.Served(old.Volumes[0]), []string{guest.Node}) {
				node = guest.Node
				return nil
			}
		}
		return fmt.Errorf("the guests are %v", r.Truth.Guests())
	})
	return node
}

// awaitFenceLifted is awaitBackInService for a node that was fenced at the storage.
func (r *rig) awaitFenceLifted() {
	r.t.Helper()
	r.AwaitGone(configMaps, r.EvidenceNamespace, "storage-fence."+r.victim)
	r.AwaitGone(configMaps, r.EvidenceNamespace, "failover."+r.victim)
	r.Until("the taint to go", func() bool { return !r.storageFenced() })
}

func TestANodeWithNoBMCIsFencedAtLonghorn(t *testing.T) {
	r := newRig(t).withReplicatedVM("RerunOnFailure")
	old, disk := r.Truth.Guests()[0], r.disks[0].Handle
	// This VM has a disk that can be fenced, and a hotplugged one that cannot.
	spared := must(r.lh.CreateVolume(r.ctx, "spared", longhorn.VolumeOptions{ReplicaNodes: r.Nodes[:2]}))(r)
	r.CreateClaim(testbed.Claim{Name: "plain", Shared: true})
	must(r.kv.CreateVM(r.ctx, kubevirt.VMOptions{Name: "stays", Claims: []string{"spared"}, Hotplug: []string{"plain"}}))(r)
	r.Must(nodedown.Start(r.World, nodedown.Options{Disabled: true}))
	p := r.process(noBMC, roleLonghorn)
	p.client.Before(r.forfeit(old))
	p.start()

	failures["cut off"](r)
	r.MarkUnknown(r.victim)
	moved := r.awaitCopy(old)
	if arrived := r.lh.Write(disk, moved); !slices.Equal(arrived, r.Nodes[2:]) {
		t.Errorf("the new guest writes to the replicas on %v; want the newer survivor alone", arrived)
	}
	if evidence := r.evidence(); evidence != nil {
		t.Errorf("a reader takes the node for stopped: %v", evidence)
	}
	r.token("names the volume that keeps the other VM", func(token cancellation.Token) bool {
		return token.State == cancellation.Committed && slices.ContainsFunc(token.Blockers, func(b belay.Blocker) bool {
			return b.Reason == failover.ReasonVolumeNotFenced && strings.Contains(b.Message, "claim plain")
		})
	})
	r.expectNo("write to the other VM's disk", func(w testbed.Write) bool { return strings.HasPrefix(w.Name, spared.Handle) })

	r.Must(r.heal())
	expectText(r, p.awaitBlocker(failover.ReasonRebootRequired), "reboot")
	r.Until("the old guest to stop", func() bool { _, runs := r.Truth.Guest(old.ID); return !runs })
	if arrived := r.lh.Write(disk, r.Nodes...); !r.storageFenced() || slices.Contains(arrived, r.victim) {
		t.Errorf("on the same boot the taints are %v, and writes reach %v", r.node().Spec.Taints, arrived)
	}
	r.reboot()
	r.awaitFenceLifted()
}

func TestAPowerSourceComesBeforeTheStorage(t *testing.T) {
	testbed.Long(t)
	for name, fault := range map[string]bmc.Fault{"it works": bmc.None, "it fails": bmc.Unreachable} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t).withReplicatedVM("RerunOnFailure")
			old, c := r.Truth.Guests()[0], powerOff
			c.FenceLonghorn = true
			p := r.process(c, roleLonghorn)
			if fault != bmc.None {
				p.client.Before(r.forfeit(old))
			}
			p.start()
			r.bmcs[r.victim].SetFault(fault)
			r.cutOff(r.victim)
			r.awaitCopy(old)
			r.awaitVerified()
			r.token("is Completed", func(token cancellation.Token) bool { return token.Outcome == cancellation.Completed })
			if fenced := r.storageFenced(); fenced != (fault != bmc.None) || fenced != r.Machine(r.victim).Powered() {
				t.Errorf("fenced at the storage: %t; powered: %t", fenced, r.Machine(r.victim).Powered())
			}
		})
	}
}

// isFenceWrite picks the writes of a fence from those of tokens, locks and Events.
func (r *rig) isFenceWrite(w testbed.Write) bool {
	return w.Name == "storage-fence."+r.victim || w.Resource.Group == longhorn.Volumes.Group || w.Resource == standin.Pods || w.Resource == standin.Nodes
}

// The node comes back just before each of the fence's writes, when every check has passed.
func TestANodeReturnsAtEachStepOfAStorageFence(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	// The third write is the first to Longhorn, and the last is the note that the workload has left.
	const firstToLonghorn, writes = 3, 12
	for name, fail := range failures {
		for at := int64(1); at <= writes; at++ {
			early := name == "dead" && at <= firstToLonghorn
			t.Run(fmt.Sprint(name, "/", at), func(t *testing.T) {
				r := returnBefore(t, at, fail, longhorn.VolumeOptions{})
				// Nothing that belay does afterwards can keep this reboot from mixing the
				// replicas: see TestARebootWithNoBelayMixesReplicasThatHaveNoCounter.
				if r.Close(); early && len(r.writes(func(w testbed.Write) bool { return w.OK() && w.Resource.Group == longhorn.Volumes.Group })) == 0 {
					for _, violation := range r.Truth.TakeViolations() {
						if !strings.Contains(violation, "mixes") {
							r.Truth.Violate("%s", violation)
						}
					}
				}
			})
			if early {
				t.Run(fmt.Sprint(name, ", with the revision counter/", at), func(t *testing.T) {
					returnBefore(t, at, fail, longhorn.VolumeOptions{RevisionCounter: true})
				})
			}
		}
	}
}

func returnBefore(t *testing.T, at int64, fail func(*rig), volume longhorn.VolumeOptions) *rig {
	// On a node that is back, KubeVirt may take the pod's end for a clean shutdown.
	r := newRig(t).withVMOn(volume, "Always")
	old := r.Truth.Guests()[0]
	p := r.process(noBMC, roleLonghorn)
	p.client.Before(r.forfeit(old))
	var made atomic.Int64
	var back atomic.Bool
	heal := sync.OnceValue(func() error { defer back.Store(true); return r.heal() })
	p.client.Before(func(w testbed.Write) error {
		if r.isFenceWrite(w) && made.Add(1) == at {
			return heal()
		}
		return nil
	})
	p.start()
	fail(r)
	r.MarkUnknown(r.victim)
	r.Until("the node to be back, or the failover done", func() bool { _, done := r.Journal.First(isVerified); return done || back.Load() })
	r.Must(heal())
	// It ends withdrawn, or else carried through and waiting for a reboot.
	dryRun := noBMC
	dryRun.DryRun = true
	onlooker := must(r.build(belay.Host{Client: r.Dynamic, LonghornNamespace: r.LonghornNamespace}, dryRun))(r)
	r.Eventually("the fence to come to rest", func() error {
		stored, err := r.Kube.CoreV1().ConfigMaps(r.EvidenceNamespace).Get(r.ctx, "storage-fence."+r.victim, metav1.GetOptions{})
		// Longhorn fails the survivors if the old engine reports that it has dropped them.
		progress, _ := onlooker.Step(r.ctx, r.victim)
		lost := slices.ContainsFunc(progress.Blockers, func(b belay.Blocker) bool { return strings.Contains(b.Message, "no surviving replica") })
		if err == nil && !strings.Contains(stored.Data["fence"], `"released":true`) && !lost {
			return fmt.Errorf("it is %v, with %v\n%s", stored.Data, progress, r.lh.Cached(r.disks[0].Handle))
		}
		return nil
	})
	r.lh.Write(r.disks[0].Handle, r.Nodes...)
	if r.storageFenced() {
		r.reboot()
	}
	r.awaitFenceLifted()
	r.awaitBackInService()
	return r
}

func TestCrashPointsOfAStorageFence(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	crash.Test(t, func(t *testing.T) crash.Scenario {
		r := rigOn(t, testbed.CellOptions{}).withReplicatedVM("RerunOnFailure")
		old := r.Truth.Guests()[0]
		var processes atomic.Int64
		return crash.Scenario{
			Cell: r.Cell, Roles: append([]string{roleLonghorn}, roles...), BeforeWrite: r.forfeit(old),
			Controller: func(ctx context.Context, host belay.Host) error {
				c := noBMC
				c.LockHolder = fmt.Sprint("process-", processes.Add(1))
				controller, err := r.build(host, c)
				if err != nil {
					return err
				}
				defer r.expireLock(c.LockHolder)
				return controller.Run(ctx)
			},
			Play: func() {
				failures["cut off"](r)
				r.MarkUnknown(r.victim)
				r.lh.Write(r.disks[0].Handle, r.awaitCopy(old), r.victim)
				r.awaitVerified()
				r.reboot()
				r.awaitFenceLifted()
				r.awaitBackInService()
			},
		}
	})
}
