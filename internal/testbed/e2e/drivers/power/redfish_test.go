package power_test

import (
	"context"
	"encoding/base64"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/fencingtest"
	"github.com/belay-k8s/belay/fencing/redfish"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/testbed/e2e/drivers/rig"
	"github.com/belay-k8s/belay/internal/testbed/standin/bmc"
)

const otherUUID = "99999999-4455-6677-8899-aabbccddeeff"

var (
	target  = fencing.Target{Node: rig.Node(nodeName, ownUUID)}
	secrets = []string{bmc.Password, base64.StdEncoding.EncodeToString([]byte(bmc.Username + ":" + bmc.Password))}
)

// startBMC fails the test if a session is left open at its end.
func startBMC(t *testing.T, machine bmc.Machine, opts bmc.Options) *bmc.BMC {
	b := bmc.Start(machine, opts)
	t.Cleanup(func() {
		b.Close()
		if open, total := b.Sessions(); open != 0 {
			t.Errorf("%d of %d sessions are still open", open, total)
		}
	})
	return b
}

func newRedfish(b *bmc.BMC, secret map[string][]byte, opts redfish.Options) (fencing.Fencer, error) {
	return newRedfishFor(b, "", secret, opts)
}

func newRedfishFor(b *bmc.BMC, uuid string, secret map[string][]byte, opts redfish.Options) (fencing.Fencer, error) {
	return redfish.New(hostWith(secret), map[string]redfish.BMC{nodeName: {Endpoint: b.URL(), Secret: secretName, UUID: uuid}}, opts)
}

func TestRedfishContract(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		opts  bmc.Options
		fault bmc.Fault
	}{
		"sessions":       {bmc.Options{UUID: ownUUID, NoBasic: true}, bmc.Busy},
		"basic":          {bmc.Options{NoSessions: true}, bmc.Busy},
		"tasks and ETag": {bmc.Options{UUID: "33221100-5544-7766-8899-AABBCCDDEEFF", Lag: 4, RequireIfMatch: true}, bmc.StuckPoweringOff},
		"chassis":        {bmc.Options{UUID: ownUUID, Neighbours: []string{otherUUID, ""}}, bmc.Unreachable},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			fencingtest.Run(t, func(t *testing.T) fencingtest.Rig {
				machine := &rig.Machine{}
				b := startBMC(t, machine, c.opts)
				r := rig.For(rig.Node(nodeName, ownUUID))
				uuid := ""
				if len(c.opts.Neighbours) > 0 {
					uuid = ownUUID
				}
				r.NewFencer = func() (fencing.Fencer, error) { return newRedfishFor(b, uuid, b.SecretData(), redfish.Options{}) }
				r.Stops, r.Break, r.Secrets = machine.Stops, func() { b.SetFault(c.fault) }, secrets
				r.Running = machine.Powered
				return r
			})
		})
	}
}

func TestRedfishRefuses(t *testing.T) {
	t.Parallel()
	without := func(key string) func(map[string][]byte) { return func(data map[string][]byte) { delete(data, key) } }
	set := func(key, value string) func(map[string][]byte) {
		return func(data map[string][]byte) { data[key] = []byte(value) }
	}
	for name, c := range map[string]struct {
		opts bmc.Options
		uuid string
		edit func(map[string][]byte)
		want string
	}{
		"another machine":        {opts: bmc.Options{UUID: otherUUID}, want: evidence.ErrWrongMachine.Error()},
		"chassis without it":     {opts: bmc.Options{Neighbours: []string{otherUUID}}, uuid: ownUUID, want: "0 of its 2 systems"},
		"chassis with it twice":  {opts: bmc.Options{UUID: ownUUID, Neighbours: []string{ownUUID}}, uuid: ownUUID, want: "2 of its 2 systems"},
		"a kubelet's choice":     {opts: bmc.Options{UUID: ownUUID, Neighbours: []string{otherUUID}}, want: "it has 2 systems"},
		"not the one configured": {opts: bmc.Options{UUID: ownUUID}, uuid: otherUUID, want: evidence.ErrWrongMachine.Error()},
		"untrusted certificate":  {edit: without("ca.crt"), want: "certificate"},
		"garbled certificate":    {edit: set("ca.crt", "x"), want: "no PEM certificate"},
		"no password":            {edit: without("password"), want: "needs the keys"},
		"wrong password":         {edit: set("password", "guess"), want: "401 Unauthorized (Base.1.8.NoValidSession)"},
	} {
		machine := &rig.Machine{}
		b := startBMC(t, machine, c.opts)
		secret := b.SecretData()
		if c.edit != nil {
			c.edit(secret)
		}
		fencer, err := newRedfishFor(b, c.uuid, secret, redfish.Options{})
		must(t, err)
		if err := fencer.PowerOff(t.Context(), target); err == nil || !strings.Contains(err.Error(), c.want) || !machine.Powered() {
			t.Errorf("%s: PowerOff gave %v, want %q; powered: %t", name, err, c.want, machine.Powered())
		}
		machine.PowerOff()
		if reading, err := fencer.Status(t.Context(), target); err == nil || reading.State != fencing.Unknown {
			t.Errorf("%s: Status gave %+v, %v", name, reading, err)
		}
	}
}

func TestRedfishGivesUpOnAHangingBMC(t *testing.T) {
	t.Parallel()
	b := startBMC(t, &rig.Machine{}, bmc.Options{})
	b.SetFault(bmc.Hanging)
	fencer, err := newRedfish(b, b.SecretData(), redfish.Options{Timeout: 50 * time.Millisecond})
	must(t, err)
	if reading, err := fencer.Status(t.Context(), target); !errors.Is(err, context.DeadlineExceeded) || reading.State != fencing.Unknown {
		t.Errorf("got %+v, %v", reading, err)
	}
}

// cancelling ends a context when its power is read.
type cancelling struct {
	rig.Machine
	cancel func()
}

func (m *cancelling) Powered() bool {
	m.cancel()
	return m.Machine.Powered()
}

func TestRedfishCancelledInASessionSendsNothingAndLogsOut(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	b := startBMC(t, &cancelling{cancel: cancel}, bmc.Options{NoBasic: true})
	fencer, err := newRedfish(b, b.SecretData(), redfish.Options{})
	must(t, err)
	if err := fencer.PowerOff(ctx, target); !errors.Is(err, context.Canceled) || len(b.Resets()) != 0 {
		t.Errorf("got %v, and the resets %v", err, b.Resets())
	}
	if _, total := b.Sessions(); total != 1 {
		t.Errorf("%d sessions were opened, want one", total)
	}
}
