// Package redfish fences nodes through their BMCs' Redfish service.
//
// A BMC's word is taken on trust, and one that shares its machine's power supply
// is silent when that fails. Silence is unknown, so such a node needs a second
// fencer, such as its PDUs.
//
// Only the PowerState "Off" counts, and only from a system whose UUID is the
// Node's, where both have one. Each call reads the Secret, opens a session and
// closes it again. No proxy is used.
package redfish

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/internal/secret"
	"github.com/belay-k8s/belay/internal/kube"
)

// BMC says how to reach one node's management controller.
type BMC struct {
	// Endpoint is "https://host" or "https://host:port".
	Endpoint string
	// Secret holds "username" and "password", and may hold "ca.crt", which then
	// replaces the system's trusted certificates.
	Secret types.NamespacedName
	// System is the path of the ComputerSystem, such as "/redfish/v1/Systems/1".
	// The default is the only one, or else the one with the Node's UUID.
	System string
	// InsecureSkipVerify accepts any certificate. Whoever can answer in the BMC's
	// place can then take its password, and report a running node as off.
	InsecureSkipVerify bool
}

// Options configure a [Fencer].
type Options struct {
	// Timeout bounds each call. The default is 30 s.
	Timeout time.Duration
}

// Fencer is a [fencing.Fencer] for machines with a Redfish BMC.
type Fencer struct {
	client  *kube.Client
	bmcs    map[string]BMC
	timeout time.Duration
}

var _ fencing.Fencer = (*Fencer)(nil)

// New returns a fencer for the BMCs, which are keyed by node name.
func New(host belay.Host, bmcs map[string]BMC, opts Options) (*Fencer, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	if opts.Timeout < 0 {
		return nil, fmt.Errorf("redfish: the timeout %s is negative", opts.Timeout)
	}
	f := &Fencer{client: client, bmcs: map[string]BMC{}, timeout: cmp.Or(opts.Timeout, 30*time.Second)}
	owners := map[string]string{}
	for node, bmc := range bmcs {
		bmc.Endpoint = strings.TrimSuffix(bmc.Endpoint, "/")
		if err := bmc.check(); err != nil {
			return nil, fmt.Errorf("redfish: node %s: %w", node, err)
		}
		system := bmc.Endpoint + bmc.System
		if other, taken := owners[system]; taken {
			return nil, fmt.Errorf("redfish: nodes %s and %s both name %s: give each its own Endpoint or System", min(node, other), max(node, other), system)
		}
		owners[system], f.bmcs[node] = node, bmc
	}
	return f, nil
}

func (b BMC) check() error {
	// The endpoint is not quoted: a wrong one may hold a password.
	if u, err := url.Parse(b.Endpoint); err != nil || u.Hostname() == "" || b.Endpoint != "https://"+u.Host {
		return errors.New("the endpoint must be https://host or https://host:port, with no path or credentials")
	}
	if b.System != "" && !strings.HasPrefix(b.System, "/") {
		return fmt.Errorf("the system %q is not a path such as /redfish/v1/Systems/1", b.System)
	}
	return secret.CheckName(b.Secret)
}

// Name returns "redfish".
func (*Fencer) Name() string { return "redfish" }

// Strength returns [fencing.Observed].
func (*Fencer) Strength() fencing.Strength { return fencing.Observed }

// Status reads the system's PowerState.
func (f *Fencer) Status(ctx context.Context, target fencing.Target) (fencing.Reading, error) {
	var reading fencing.Reading
	err := f.withSystem(ctx, target, func(s *system) error {
		reading = s.reading()
		reading.Device = f.bmcs[target.Node.Name].Endpoint + s.path
		return nil
	})
	return reading, err
}

// PowerOff sends ForceOff, unless the system is off. A BMC may act on it later,
// or never: poll [Fencer.Status] until it says Off.
func (f *Fencer) PowerOff(ctx context.Context, target fencing.Target) error {
	return f.withSystem(ctx, target, (*system).forceOff)
}

// PowerOn starts a system that is off.
func (f *Fencer) PowerOn(ctx context.Context, target fencing.Target) error {
	return f.withSystem(ctx, target, (*system).start)
}

// withSystem calls use, inside a session, on the system that is the target's.
func (f *Fencer) withSystem(ctx context.Context, target fencing.Target, use func(*system) error) error {
	bmc, ok := f.bmcs[target.Node.Name]
	if !ok {
		return fmt.Errorf("%w: node %s has no BMC", fencing.ErrNotManaged, target.Node.Name)
	}
	ctx, cancel := context.WithTimeout(ctx, f.timeout)
	defer cancel()
	account, err := secret.Read(ctx, f.client, bmc.Secret)
	if err == nil {
		err = inSession(ctx, bmc, account, func(s *session) error {
			found, err := s.findSystem(bmc.System, target)
			if err != nil {
				return err
			}
			return use(found)
		})
	}
	if err != nil {
		return fmt.Errorf("BMC %s: %w", bmc.Endpoint, err)
	}
	return nil
}
