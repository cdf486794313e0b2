package agent

import (
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
)

func TestEncode(t *testing.T) {
	sets := []map[string]string{{"plug": "1", "ip": "a=b; $(c)"}, {"password": " x ", "username": `"q"`}}
	merged, err := merge(sets...)
	got := merged.encode(sets...)
	if want := "ip=a=b; $(c)\npassword=\" x \"\nplug=1\nusername=\"\"q\"\"\n"; got != want || err != nil {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
	for name, alias := range map[string]string{"power-wait": "power_wait", "port": "plug", "login": "username"} {
		if _, err := merge(map[string]string{name: "1"}, map[string]string{alias: "0"}); err == nil {
			t.Errorf("%s is accepted beside %s", name, alias)
		}
	}
}

func TestNewRefuses(t *testing.T) {
	with := func(name, value string) []Device {
		return []Device{{Agent: "fence_apc", Parameters: map[string]string{name: value}}}
	}
	for _, c := range []struct {
		devices []Device
		want    string
	}{
		{nil, "has no device"},
		{[]Device{{}}, "neither a program's name"},
		{[]Device{{Agent: "./fence_dummy"}}, "neither a program's name"},
		{[]Device{{Agent: "fence_dummy --plug 1"}}, "neither a program's name"},
		{[]Device{{Agent: "fence_apc", Secret: types.NamespacedName{Name: "bmc"}}}, "a namespace and a name"},
		{with("ip", "hunter2\naction=reboot"), "line break"},
		{with("ip", "hunter2\raction=reboot"), "line break"},
		{with("ip", "hunter2\x00"), "line break or NUL"},
		{with("--ip", "x"), "is not a name"},
		{with("action=reboot\nip", "x"), "is not a name"},
		{with("action", "reboot"), "set by belay"},
		{with("missing-as-off", "1"), "wrong plug"},
		{with("missing_as_off", "1"), "wrong plug"},
		{with("password", "hunter2"), "belongs in the device's Secret"},
		{with("snmp_priv_passwd", "hunter2"), "belongs in the device's Secret"},
		{with("community", "hunter2"), "belongs in the device's Secret"},
		{with("secret-key", "hunter2"), "belongs in the device's Secret"},
		{[]Device{{Agent: "fence_scsi"}}, "from one resource"},
		{[]Device{{Agent: "/usr/sbin/fence_sbd"}}, "an order to stop"},
		{[]Device{{Agent: "fence_aws_vpc_net"}}, "from one resource"},
		{[]Device{{Agent: "fence_crosslink"}}, "unanswered ping"},
		{[]Device{{Agent: "fence_evacuate"}}, "Nova service"},
		{[]Device{{Agent: "fence_kubevirt"}}, "host is out of reach"},
		{[]Device{{Agent: "fence_dummy"}}, "allowDummyForTests"},
		{[]Device{{Agent: "fence_vmware"}}, "password on a command line"},
		{with("network-fencing", "1"), "only lost its network"},
		{with("ssl_insecure", "false"), "turns verification off"},
		{with("ssl-insecure", "0"), "turns verification off"},
		{with("verbose", "1"), "log its credentials"},
		{with("debug", "/dev/stderr"), "log its credentials"},
		{with("passwd_script", "cat x"), "cannot hide"},
		{with("delay", "30"), "use up the time"},
		{with("port", "1"), "listed twice, for nodes a and b"},
		{with("plug", "1"), "listed twice, for nodes a and b"},
	} {
		_, err := New(fixture.Host(nil), map[string][]Device{"a": with("plug", "1"), "b": c.devices}, Options{})
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%+v: got %v, want %q", c.devices, err, c.want)
		}
	}
}

func TestIPMIKey(t *testing.T) {
	for digits, want := range map[string]string{"61ff0000": "IPMI_KGKEY=a\xff", "610062": "", "xy": ""} {
		env, err := divertIPMI(parameters{"hexadecimal_kg": digits})
		if strings.Join(env, " ") != want || (err != nil) != (want == "") {
			t.Errorf("%s: got %q, %v; want %q", digits, env, err, want)
		}
	}
}

func TestLiveOutletSaysNothingOfTheMachine(t *testing.T) {
	outlet, bmc := Device{Outlet: true}, Device{}
	for _, c := range []struct {
		devices []Device
		on      []bool
		want    fencing.State
	}{
		{[]Device{outlet, outlet}, []bool{false, true}, fencing.Powered},
		{[]Device{outlet, outlet}, []bool{false, false}, fencing.Off},
		{[]Device{outlet, bmc}, []bool{true, true}, fencing.Running},
		{[]Device{outlet, bmc}, []bool{true, false}, fencing.Powered},
	} {
		if got := judge(c.devices, c.on); got.State != c.want {
			t.Errorf("%+v, on %v: got %+v, want %s", c.devices, c.on, got, c.want)
		}
	}
}

func TestOutputThatIsCutHoldsNoHalfSecret(t *testing.T) {
	var output cappedBuffer
	_, _ = output.Write([]byte("kept\n" + strings.Repeat("x", maxOutput-9) + "hunter2\n"))
	if got := output.String(); got != "kept\n" {
		t.Errorf("got %d bytes that end in %q", len(got), got[max(0, len(got)-8):])
	}
}
