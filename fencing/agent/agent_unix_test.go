//go:build unix

package agent_test

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/agent"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
)

var node = fixture.Target("node-1")

// scripted returns a fencer with one feed for each shell script, and the folder
// that they run in.
func scripted(t *testing.T, secret map[string]string, scripts ...string) (fencing.Fencer, string) {
	t.Helper()
	dir := t.TempDir()
	var feeds []agent.Device
	for i, script := range scripts {
		path := filepath.Join(dir, "fence_"+string(rune('a'+i)))
		if err := os.WriteFile(path, []byte("#!/bin/sh\ncd \"$(dirname \"$0\")\"\n"+script+"\n"), 0o700); err != nil {
			t.Fatal(err)
		}
		feeds = append(feeds, agent.Device{Agent: path, Parameters: map[string]string{"plug": "$(touch x) 7"}, Secret: fixture.Secret})
	}
	fencer, err := agent.New(fixture.Host(secret), map[string][]agent.Device{"node-1": feeds}, agent.Options{})
	if err != nil {
		t.Fatal(err)
	}
	return fencer, dir
}

func TestStatus(t *testing.T) {
	const on, off = "echo Status: ON", "echo Status: OFF; exit 2"
	for name, c := range map[string]struct {
		feeds   []string
		want    fencing.State
		wantErr string
	}{
		"on":                   {feeds: []string{on}, want: fencing.Running},
		"off":                  {feeds: []string{off}, want: fencing.Off},
		"both feeds off":       {feeds: []string{off, off}, want: fencing.Off},
		"one feed on":          {feeds: []string{off, on}, want: fencing.Running},
		"one feed fails":       {feeds: []string{off, "exit 1"}, wantErr: "feed 2 of 2"},
		"syntax error exits 2": {feeds: []string{"if then"}, wantErr: "did not print"},
		"off with exit 1":      {feeds: []string{"echo Status: OFF; exit 1"}, wantErr: "exited with 1"},
		"killed":               {feeds: []string{"echo Status: OFF; kill -INT $$; kill -KILL $$"}, wantErr: "signal"},
		"ignored parameter":    {feeds: []string{"echo Parse error: Ignoring unknown option >&2; " + off}, wantErr: "ignores a parameter"},
		"echoed input":         {feeds: []string{"cat >&2; exit 1"}, wantErr: "password=[redacted]"},
	} {
		fencer, _ := scripted(t, map[string]string{"password": "hunter2"}, c.feeds...)
		got, err := fencer.Status(context.Background(), node)
		if got.State != c.want || (err != nil) != (c.wantErr != "") || err != nil && !strings.Contains(err.Error(), c.wantErr) {
			t.Errorf("%s: got %+v, %v; want %s, %q", name, got, err, c.want, c.wantErr)
		}
	}
}

func TestParametersTravelOnlyOnStandardInput(t *testing.T) {
	fencer, dir := scripted(t, map[string]string{"password": "hunter2"}, `echo "$# arguments" >>log; env | grep hunter2 >>log; cat >>log`)
	if err := fencer.PowerOff(context.Background(), node); err != nil {
		t.Fatal(err)
	}
	const parameters = "password=hunter2\nplug=$(touch x) 7\n"
	got, _ := os.ReadFile(filepath.Join(dir, "log"))
	if want := "0 arguments\naction=status\n" + parameters + "0 arguments\naction=off\n" + parameters; string(got) != want {
		t.Errorf("the agent got:\n%swant:\n%s", got, want)
	}
}

func TestSecretWithALineBreakStartsNoAgent(t *testing.T) {
	fencer, dir := scripted(t, map[string]string{"password": "hunter2\naction=reboot"}, "touch ran")
	err := fencer.PowerOff(context.Background(), node)
	if err == nil || !strings.Contains(err.Error(), `"password" holds a line break`) || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("got %v", err)
	}
	if _, err := os.Stat(filepath.Join(dir, "ran")); err == nil {
		t.Error("the agent ran")
	}
}

func TestSecretSuppliesOnlyCredentials(t *testing.T) {
	for key, value := range map[string]string{
		"password_script": "true", "ipmitool_path": "/bin/true", "exec": "true", "ssh_options": "-v", "ip": "127.0.0.1", "port": "8",
		"username": "-v", "login": "fencer -v",
	} {
		fencer, dir := scripted(t, map[string]string{key: value}, "touch ran")
		_, err := fencer.Status(context.Background(), node)
		if _, absent := os.Stat(filepath.Join(dir, "ran")); err == nil || absent == nil || !strings.Contains(err.Error(), "with the Secret") {
			t.Errorf("%s: got %v; the agent ran: %t", key, err, absent == nil)
		}
	}
}

func TestAgentInheritsOnlyWhatItNeeds(t *testing.T) {
	t.Setenv("CONTROLLER_TOKEN", "hunter2")
	t.Setenv("no_proxy", "127.0.0.1")
	fencer, dir := scripted(t, nil, "env >env")
	if _, err := fencer.Status(context.Background(), node); err != nil {
		t.Fatal(err)
	}
	if env, _ := os.ReadFile(filepath.Join(dir, "env")); strings.Contains(string(env), "hunter2") || !strings.Contains(string(env), "no_proxy=127.0.0.1") {
		t.Error("the agent's environment has the controller's token, or lacks no_proxy")
	}
}

func TestFailedFeedDoesNotSpareTheOther(t *testing.T) {
	fencer, dir := scripted(t, nil, "exit 1", "grep -q action=off && touch off; exit 0")
	if err := fencer.PowerOff(context.Background(), node); err == nil {
		t.Error("PowerOff hides the failure")
	}
	if _, err := os.Stat(filepath.Join(dir, "off")); err != nil {
		t.Error("the second feed was not switched off")
	}
}

func TestCancellationKillsTheAgentsChildren(t *testing.T) {
	fencer, dir := scripted(t, nil, "sleep 3600 >pipe & wait")
	if err := syscall.Mkfifo(filepath.Join(dir, "pipe"), 0o600); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	result := make(chan error)
	go func() { result <- fencer.PowerOff(ctx, node) }()
	// The pipe opens when the child has started, and ends when it has died.
	pipe, err := os.Open(filepath.Join(dir, "pipe"))
	if err != nil {
		t.Fatal(err)
	}
	defer pipe.Close()
	cancel()
	if err := <-result; !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want a cancellation", err)
	}
	if _, err := io.ReadAll(pipe); err != nil {
		t.Error(err)
	}
}
