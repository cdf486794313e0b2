package failover

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay/fencing"
)

// OutsideCluster is the [Options.Self] of a process that runs on no node.
const OutsideCluster = "(none)"

// Stage is one rung of an escalation.
type Stage struct {
	Fencer fencing.Fencer
	// Timeout is how long the fencer has to confirm a power-off before the next
	// is asked. After the last, the first has another turn. It also limits each
	// call to the fencer, though to no less than 5 s. The default is a minute.
	Timeout time.Duration
}

// Options configure a [Controller]. The zero value takes no power action.
type Options struct {
	// Fencers are all read every five minutes while a node is healthy, and often
	// once it is late. They are asked to power it off in this order. Their names
	// must differ.
	Fencers []Stage
	// NodeSelector is a label selector for the nodes to look after, and among
	// which MinHealthyPercent is counted. The default is all.
	NodeSelector string
	// LookAfter is how long a node's Lease may go unchanged before the fencers
	// are read. The default is 12 s. It is at least the Lease's own
	// [fencing.Target.LateAfter].
	LookAfter time.Duration

	// PowerOff allows powering off a node that is silent and unready. It needs
	// a fencer, and Self.
	PowerOff bool
	// Self is the node that this process runs on, or [OutsideCluster]. It is
	// neither powered off nor released.
	Self string
	// UnreadyGrace is how long a node must be unready, with enough others
	// healthy, before it is powered off. The default is 30 s. It is at least
	// LookAfter, which is what it takes to see that others are silent too.
	UnreadyGrace time.Duration
	// MinHealthyPercent of the nodes must be Ready and renewing their Leases for
	// any to be powered off. The default is 51.
	MinHealthyPercent int
	// LeaveIsolatedRunning spares a node that is cut off but still writes its
	// second heartbeat. It needs [fencing.StoreOptions.Heartbeat].
	LeaveIsolatedRunning bool
	// LeaveOff leaves a node that this package powered off for a person to start.
	// Otherwise it is started once it is clean.
	LeaveOff bool
	// PowerOn starts it even if an operator had to attest that the power-off worked.
	// By default it then stays off, since they may be working on the machine.
	PowerOn bool

	// FenceLonghorn fences Longhorn v1 volumes at the storage when no power source can
	// show that a silent node has stopped, behind the guards of a power-off. Only pods
	// whose every writable volume is fenced are released. The machine may run on: its
	// guests' last writes are lost, and they stay on the network. It needs Self.
	FenceLonghorn bool
	// NetworkFenceClasses does the same through csi-addons, for the volumes of these
	// classes. That cuts every pod on the node off from them, released or not.
	NetworkFenceClasses []string

	// LockNamespace holds the per-node Leases that medik8s also takes. It must
	// exist; the default is "medik8s-leases".
	LockNamespace string
	// LockHolder must differ between processes that run at once. One that
	// outlasts a restart spares the minute's wait for its own old locks. The
	// default is unique.
	LockHolder string

	// DeleteGoneNodes deletes the Node of an instance that is [fencing.Gone], once
	// it is clean, so that its Machine is replaced.
	DeleteGoneNodes bool
	// DeleteAttachments deletes a fenced node's unused VolumeAttachments instead
	// of waiting for Kubernetes, which takes six minutes if the Node is deleted.
	DeleteAttachments bool

	// DryRun makes a step return its actions unmade. Fencers are still read.
	DryRun bool
}

func (o Options) fencesStorage() bool { return o.FenceLonghorn || len(o.NetworkFenceClasses) > 0 }

func (o Options) withDefaults(hostName string) Options {
	o.Fencers, o.NetworkFenceClasses = slices.Clone(o.Fencers), slices.Clone(o.NetworkFenceClasses)
	for i := range o.Fencers {
		o.Fencers[i].Timeout = cmp.Or(o.Fencers[i].Timeout, time.Minute)
	}
	o.LookAfter = cmp.Or(o.LookAfter, 12*time.Second)
	o.UnreadyGrace = cmp.Or(o.UnreadyGrace, 30*time.Second)
	if o.UnreadyGrace > 0 {
		o.UnreadyGrace = max(o.UnreadyGrace, o.LookAfter)
	}
	o.MinHealthyPercent = cmp.Or(o.MinHealthyPercent, 51)
	o.LockNamespace = cmp.Or(o.LockNamespace, "medik8s-leases")
	o.LockHolder = cmp.Or(o.LockHolder, hostName+"-"+rand.String(10))
	return o
}

func (o Options) check(store fencing.StoreOptions) error {
	var names []string
	for i, stage := range o.Fencers {
		if stage.Fencer == nil || stage.Fencer.Name() == "" {
			return fmt.Errorf("the option Fencers[%d] is nil or has no name", i)
		}
		name := stage.Fencer.Name()
		if slices.Contains(names, name) {
			return fmt.Errorf("two Fencers are named %q", name)
		}
		if stage.Timeout < 0 {
			return fmt.Errorf("the Timeout of fencer %q is negative", name)
		}
		names = append(names, name)
	}
	for _, class := range o.NetworkFenceClasses {
		if len(validation.IsDNS1123Subdomain(class)) > 0 {
			return fmt.Errorf("NetworkFenceClasses has %q, which is not a Kubernetes name", class)
		}
	}
	switch {
	case o.LookAfter < 0 || o.UnreadyGrace < 0:
		return errors.New("LookAfter and UnreadyGrace must not be negative")
	case o.MinHealthyPercent < 0 || o.MinHealthyPercent > 99:
		return fmt.Errorf("MinHealthyPercent is %d, and must be from 1 to 99", o.MinHealthyPercent)
	case o.PowerOff && len(o.Fencers) == 0:
		return errors.New("PowerOff needs a fencer")
	case o.PowerOff && o.Self == "":
		return errors.New("PowerOff needs Self: this process's node, or OutsideCluster")
	case o.fencesStorage() && o.Self == "":
		return errors.New("fencing at the storage needs Self: this process's node, or OutsideCluster")
	case o.PowerOn && (!o.PowerOff || o.LeaveOff):
		return errors.New("PowerOn needs PowerOff, and contradicts LeaveOff")
	case o.LeaveIsolatedRunning && store.Heartbeat == nil:
		return errors.New("LeaveIsolatedRunning needs a Heartbeat in the evidence store")
	case len(validation.IsDNS1123Label(o.LockNamespace)) > 0:
		return fmt.Errorf("LockNamespace %q is not a namespace's name", o.LockNamespace)
	}
	return nil
}
