// Package agent fences nodes through ClusterLabs fence agents: IPMI, PDUs,
// hypervisors and clouds.
//
// An agent does not say which machine it switched, so the match to the node
// rests on the configuration alone. Use power agents only: to a fabric agent,
// such as fence_scsi, "off" means cut off from one disk. [New] refuses those that
// ship with fence-agents, and cannot know yours. Some hypervisors' agents report
// a suspended VM as off, although it can resume: never suspend such a node.
//
// An agent is started with no shell, no arguments and a minimal environment, gets
// its parameters on standard input, and is killed with its children when the
// context ends. The stock IPMI and SNMP agents would pass their credentials on as
// arguments, so ipmitool gets them in its environment, and the SNMP tools in a
// private file under TMPDIR that lasts for one call.
package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
)

// Device is one power feed of a node: a BMC, or an outlet of a PDU.
type Device struct {
	// Agent is a program on the PATH, such as "fence_ipmilan", or an absolute path.
	Agent string
	// Parameters are the agent's own, as its manual lists them under "STDIN
	// parameters". Credentials are refused, as are those that would give a false
	// "off" or log a credential.
	Parameters map[string]string
	// Secret, if set, holds the credentials and nothing else, each under its
	// parameter's name, such as "username", "password" or "community".
	Secret types.NamespacedName
	// Outlet marks a device that switches a supply, as a PDU does. A machine can be
	// off behind a live outlet, so "on" then reads as [fencing.Powered], and does
	// not contradict a BMC.
	Outlet bool
}

// Options configure the fencer.
type Options struct {
	// Name tells apart two of these fencers in one escalation, such as "ipmi" and
	// "pdu". The default is "agent".
	Name string
	// Timeout bounds each run of an agent. The default is 60 s.
	Timeout time.Duration
	// AllowDummyForTests admits fence_dummy, which reads a file and calls a machine
	// off if that is missing.
	AllowDummyForTests bool
}

// fencer is a [fencing.Fencer] that runs fence agents.
type fencer struct {
	client  *kube.Client
	name    string
	devices map[string][]Device
	timeout time.Duration
}

// New returns a fencer for the devices, which are keyed by node name. List every
// feed of a node with redundant power: it is off only when all of them are.
func New(host belay.Host, devices map[string][]Device, opts Options) (fencing.Fencer, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	if opts.Timeout < 0 {
		return nil, fmt.Errorf("agent: the timeout %s is negative", opts.Timeout)
	}
	f := &fencer{client: client, name: cmp.Or(opts.Name, "agent"), devices: map[string][]Device{}, timeout: cmp.Or(opts.Timeout, time.Minute)}
	owners := map[string]string{}
	for node, feeds := range devices {
		if len(feeds) == 0 {
			return nil, fmt.Errorf("agent: node %s has no device", node)
		}
		for _, device := range feeds {
			if err := device.check(opts); err != nil {
				return nil, fmt.Errorf("agent: node %s: %w", node, err)
			}
			named, _ := merge(device.Parameters) // check has seen it succeed
			identity := fmt.Sprintf("%q %q %q", device.Agent, named, device.Secret)
			if other, taken := owners[identity]; taken {
				return nil, fmt.Errorf("agent: one %s device is listed twice, for nodes %s and %s", device.Agent, min(node, other), max(node, other))
			}
			owners[identity] = node
			device.Parameters = maps.Clone(device.Parameters)
			f.devices[node] = append(f.devices[node], device)
		}
	}
	return f, nil
}

// Name returns [Options.Name].
func (f *fencer) Name() string { return f.name }

// Strength returns [fencing.Observed].
func (*fencer) Strength() fencing.Strength { return fencing.Observed }

// Status runs the action "status" on each of the node's devices.
func (f *fencer) Status(ctx context.Context, target fencing.Target) (fencing.Reading, error) {
	on, err := f.eachDevice(ctx, target, (*command).status)
	if err != nil {
		return fencing.Reading{}, err
	}
	devices := f.devices[target.Node.Name]
	reading := judge(devices, on)
	for _, device := range devices {
		reading.Device += fmt.Sprintf("%q %q\n", device.Agent, device.Parameters)
	}
	return reading, nil
}

// PowerOff runs the action "off" on each device that is on.
func (f *fencer) PowerOff(ctx context.Context, target fencing.Target) error {
	return f.switchTo(ctx, target, false)
}

// PowerOn runs the action "on" on each device that is off.
func (f *fencer) PowerOn(ctx context.Context, target fencing.Target) error {
	return f.switchTo(ctx, target, true)
}

func (f *fencer) switchTo(ctx context.Context, target fencing.Target, want bool) error {
	_, err := f.eachDevice(ctx, target, func(c *command, ctx context.Context) (bool, error) {
		// Reading first also keeps a parameter that the agent would ignore from
		// aiming the action at a default outlet.
		if on, err := c.status(ctx); err != nil || on == want {
			return on, err
		}
		return want, c.power(ctx, want)
	})
	return err
}

// eachDevice calls use on all of a node's devices at once, so that a slow one
// holds up no other, and returns which are on.
func (f *fencer) eachDevice(ctx context.Context, target fencing.Target, use func(*command, context.Context) (bool, error)) ([]bool, error) {
	devices := f.devices[target.Node.Name]
	if len(devices) == 0 {
		return nil, fmt.Errorf("%w: node %s has no fence device", fencing.ErrNotManaged, target.Node.Name)
	}
	on, errs := make([]bool, len(devices)), make([]error, len(devices))
	var running wait.Group
	for i, device := range devices {
		running.Start(func() {
			c := &command{agent: device.Agent, timeout: f.timeout}
			defer c.cleanUp()
			err := c.prepare(ctx, f.client, device)
			if err == nil {
				on[i], err = use(c, ctx)
			}
			if err != nil {
				errs[i] = fmt.Errorf("%s: %w", label(devices, i), err)
			}
		})
	}
	running.Wait()
	return on, errors.Join(errs...)
}

// judge turns the states of a node's devices into that of its machine.
func judge(devices []Device, on []bool) fencing.Reading {
	if lit := slices.Index(on, true); lit >= 0 {
		reading := fencing.Reading{State: fencing.Powered, Detail: label(devices, lit) + " reports its outlet on"}
		for i, device := range devices {
			if on[i] && !device.Outlet {
				reading = fencing.Reading{State: fencing.Running, Detail: label(devices, i) + " reports on"}
				break
			}
		}
		if dark := slices.Index(on, false); dark >= 0 {
			reading.Partial, reading.Detail = true, reading.Detail+", and "+label(devices, dark)+" off"
		}
		return reading
	}
	off := fencing.Reading{State: fencing.Off, Strength: fencing.Observed, Detail: label(devices, 0) + " reports off"}
	if len(devices) > 1 {
		off.Detail = fmt.Sprintf("all %d feeds report off", len(devices))
	}
	return off
}

func label(devices []Device, i int) string {
	if len(devices) == 1 {
		return devices[i].Agent
	}
	return fmt.Sprintf("%s (feed %d of %d)", devices[i].Agent, i+1, len(devices))
}
