// Package redfish fences nodes through their BMCs' Redfish service.
//
// A BMC's word is taken on trust, and one that shares its machine's power supply
// is silent when that fails. Silence is unknown, so such a node needs a second
// fencer, such as its PDUs.
//
// Only the PowerState "Off" counts, and only from a system whose UUID is the
// Node's, where both have one. Each call reads the Secret, and uses Basic
// authentication, or a session of its own if the BMC takes nothing else. An
// account that the BMC refuses is left alone for five minutes, or until its Secret
// changes. No proxy is used.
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
	"github.com/belay-k8s/belay/fencing/internal/smbios"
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
	// The default is the only one. A BMC with several needs System or UUID.
	System string
	// UUID is the system's, as the BMC reports it. It is then checked in place of
	// the Node's, which on some boards is another.
	UUID string
	// Fingerprint pins the BMC's certificate, whatever its issuer, names and dates.
	// It is its SHA-256 in hexadecimal, with or without colons.
	Fingerprint string
	// ServerName is the name that the certificate must have, if that is not the
	// endpoint's host.
	ServerName string
	// RSAKeyExchange also offers the cipher suites without forward secrecy, for an
	// old BMC that has no others.
	RSAKeyExchange bool
	// InsecureSkipVerify accepts any certificate. Whoever can answer in the BMC's
	// place can then take its password, and report a running node as off.
	InsecureSkipVerify bool
}

// Options configure the fencer.
type Options struct {
	// Timeout bounds each call. The default is 30 s.
	Timeout time.Duration
}

// fencer is a [fencing.Fencer] for machines with a Redfish BMC.
type fencer struct {
	client *kube.Client
	bmcs   map[string]BMC
	// logins is by node. Nodes that share a BMC and a Secret share one.
	logins  map[string]*loginGuard
	timeout time.Duration
}

// New returns a fencer for the BMCs, which are keyed by node name.
func New(host belay.Host, bmcs map[string]BMC, opts Options) (fencing.Fencer, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	if opts.Timeout < 0 {
		return nil, fmt.Errorf("redfish: the timeout %s is negative", opts.Timeout)
	}
	f := &fencer{client: client, bmcs: map[string]BMC{}, logins: map[string]*loginGuard{}, timeout: cmp.Or(opts.Timeout, 30*time.Second)}
	owners, guards := map[string]string{}, map[string]*loginGuard{}
	for node, bmc := range bmcs {
		bmc.Endpoint = strings.TrimSuffix(bmc.Endpoint, "/")
		if err := bmc.check(); err != nil {
			return nil, fmt.Errorf("redfish: node %s: %w", node, err)
		}
		system := strings.TrimSpace(bmc.Endpoint + cmp.Or(bmc.System, " "+strings.ToLower(bmc.UUID)))
		if other, taken := owners[system]; taken {
			return nil, fmt.Errorf("redfish: nodes %s and %s both name %s: give each its own endpoint, system or uuid", min(node, other), max(node, other), system)
		}
		login := bmc.Endpoint + " " + bmc.Secret.String()
		guards[login] = cmp.Or(guards[login], newLoginGuard(client.Clock))
		owners[system], f.bmcs[node], f.logins[node] = node, bmc, guards[login]
	}
	return f, nil
}

func (b BMC) check() error {
	// The endpoint is not quoted: a wrong one may hold a password.
	if u, err := url.Parse(b.Endpoint); err != nil || u.Hostname() == "" || b.Endpoint != "https://"+u.Host {
		return errors.New("the endpoint must be https://host or https://host:port, with no path or credentials")
	}
	switch {
	case b.System != "" && !strings.HasPrefix(b.System, "/"):
		return fmt.Errorf("the system %q is not a path such as /redfish/v1/Systems/1", b.System)
	case b.UUID != "" && !smbios.Valid(b.UUID):
		return fmt.Errorf("the uuid %q is not one that identifies a machine", b.UUID)
	case b.Fingerprint != "" && b.pin() == nil:
		return errors.New("the fingerprint must be a SHA-256: 64 hexadecimal digits, with or without colons")
	case b.InsecureSkipVerify && b.Fingerprint+b.ServerName != "", b.Fingerprint != "" && b.ServerName != "":
		return errors.New("set only one of fingerprint, serverName and insecureSkipVerify")
	}
	return secret.CheckName(b.Secret)
}

// Name returns "redfish".
func (*fencer) Name() string { return "redfish" }

// Strength returns [fencing.Observed].
func (*fencer) Strength() fencing.Strength { return fencing.Observed }

// Status reads the system's PowerState.
func (f *fencer) Status(ctx context.Context, target fencing.Target) (fencing.Reading, error) {
	var reading fencing.Reading
	err := f.withSystem(ctx, target, func(_ context.Context, s *system) error {
		bmc := f.bmcs[target.Node.Name]
		reading = s.reading()
		reading.Device = bmc.Endpoint + s.path
		if bmc.UUID != "" {
			reading.SystemUUID = "" // it has been checked, and need not be the Node's
		}
		return nil
	})
	return reading, err
}

// PowerOff sends ForceOff, unless the system is off. A BMC may act on it later,
// or never: poll Status until it says Off.
func (f *fencer) PowerOff(ctx context.Context, target fencing.Target) error {
	return f.withSystem(ctx, target, func(ctx context.Context, s *system) error { return s.forceOff(ctx) })
}

// PowerOn starts a system that is off.
func (f *fencer) PowerOn(ctx context.Context, target fencing.Target) error {
	return f.withSystem(ctx, target, func(ctx context.Context, s *system) error { return s.start(ctx) })
}

// withSystem calls use on the system that is the target's.
func (f *fencer) withSystem(ctx context.Context, target fencing.Target, use func(context.Context, *system) error) error {
	bmc, ok := f.bmcs[target.Node.Name]
	if !ok {
		return fmt.Errorf("%w: node %s has no BMC", fencing.ErrNotManaged, target.Node.Name)
	}
	ctx, cancel := context.WithTimeout(ctx, f.timeout)
	defer cancel()
	c, err := f.newClient(ctx, bmc)
	if err == nil {
		defer c.logOut(ctx)
		err = f.logins[target.Node.Name].run(ctx, c, func() error {
			found, err := c.findSystem(ctx, bmc, target)
			if err == nil {
				err = use(ctx, found)
			}
			return c.secrets().RedactError(err)
		})
	}
	if err != nil {
		return fmt.Errorf("BMC %s: %w", bmc.Endpoint, err)
	}
	return nil
}

func (f *fencer) newClient(ctx context.Context, bmc BMC) (*client, error) {
	account, err := secret.Read(ctx, f.client, bmc.Secret)
	if err != nil {
		return nil, err
	}
	c := &client{endpoint: bmc.Endpoint, username: account["username"], password: account["password"]}
	if c.username == "" || c.password == "" {
		return nil, fmt.Errorf(`the Secret %s needs the keys "username" and "password"`, bmc.Secret)
	}
	c.http, err = bmc.httpClient(account)
	return c, err
}
