package main

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func abortOne(t *testing.T, s *rig.Site) {
	t.Helper()
	m := s.Migrate("", s.Nodes[1], kubevirt.Transfer)
	s.Abort(m, "a test")
	expectAborted(t, s.AwaitOutcome(m.UID), cancellation.CauseAnnotation)
	s.CheckSettledOn(s.Nodes[0])
}

func TestByDefaultItAbortsMigrationsAndListensNowhere(t *testing.T) {
	s := newSite(t)
	c := controller(nil).Start(s.Cell)
	abortOne(t, s)
	s.Until("an Event", func() bool {
		events, err := s.Kube.CoreV1().Events(s.Namespace).List(s.Context(), metav1.ListOptions{})
		return err == nil && slices.ContainsFunc(events.Items, func(e corev1.Event) bool { return e.Source.Component == programName })
	})
	expectPorts(t, c, 0)
	terminate(t, c)
	if log := c.Log(); !strings.Contains(log, "roles=owner,compute,storage ") || strings.Contains(log, "forbidden") {
		t.Errorf("its log: %s", log)
	}
}

func TestAStandbyTakesOverAndServesItsEndpoints(t *testing.T) {
	testbed.Long(t)
	s := newSite(t)
	first := controller(nil, "--leader-elect").Start(s.Cell)
	first.AwaitLog("msg=Leading")
	second := controller(nil, "--leader-elect", "--health-address=127.0.0.1:0", "--metrics-address=127.0.0.1:0", "--verbose").Start(s.Cell)
	second.AwaitLog("msg=Connecting")
	second.AwaitLog("Waiting to lead")
	address := second.AwaitLog(`msg=Serving address=(\S+)`)[1]
	get := func(path string) string {
		response, err := http.Get("http://" + address + path)
		s.Must(err)
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		s.Must(err)
		return fmt.Sprint(response.StatusCode, " ", string(body))
	}
	if health, ready := get("/healthz"), get("/readyz"); health != "200 ok\n" || ready != health {
		t.Errorf("a standby answers %q and %q", health, ready)
	}
	expectPorts(t, second, 1)
	if strings.Contains(second.Log(), "msg=Leading") && !strings.Contains(first.Log(), "No longer leading") {
		t.Error("both lead")
	}

	terminate(t, first)
	second.AwaitLog("msg=Leading")
	abortOne(t, s)
	s.Until("the outcome's metric", func() bool {
		return strings.Contains(get("/metrics"), `belay_token_outcomes_total{belay_outcome="Aborted"} 1`)
	})

	// Losing the lead ends no process.
	s.Must(s.Kube.CoordinationV1().Leases(s.TokenNamespace).Delete(s.Context(), second.AwaitLog(`lease=(\S+)`)[1], metav1.DeleteOptions{}))
	second.AwaitLog(`(?s)No longer leading.*msg=Leading`)
	terminate(t, second)
}

// expectPorts counts the TCP ports that a process listens on, where /proc shows them.
func expectPorts(t *testing.T, c *rig.Controller, want int) {
	t.Helper()
	if runtime.GOOS != "linux" {
		return
	}
	v4, _ := os.ReadFile("/proc/net/tcp")
	v6, _ := os.ReadFile("/proc/net/tcp6")
	listening := map[string]bool{}
	for _, match := range regexp.MustCompile(`:0000 0A(?: +\S+){5} +(\d+)`).FindAllSubmatch(append(v4, v6...), -1) {
		listening["socket:["+string(match[1])+"]"] = true
	}
	files, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", c.PID()))
	ports := slices.DeleteFunc(files, func(file string) bool {
		target, _ := os.Readlink(file)
		return !listening[target]
	})
	if len(ports) != want {
		t.Errorf("it listens on %d ports, want %d", len(ports), want)
	}
}

func TestTimeoutFlagsShapeTheToken(t *testing.T) {
	testbed.Long(t)
	s := newSite(t)
	for args, want := range map[string]struct{ window, deadline time.Duration }{
		"--migration-timeout=200s --abort-timeout=1h": {200 * time.Second, time.Hour},
		"--node-down-timeout=100s --strict":           {100 * time.Second, 100 * time.Second},
	} {
		c := controller(nil, strings.Fields(args)...).Start(s.Cell)
		m := s.Migrate("", s.Nodes[1], kubevirt.Queued)
		token := s.AwaitToken(m.UID, "exists", exists)
		if deadline := token.Deadline.Sub(token.Opened); token.Window != want.window || deadline != want.deadline {
			t.Errorf("%s: the window is %s and the deadline %s, want %v", args, token.Window, deadline, want)
		}
		s.Must(m.Delete(s.Context()))
		s.AwaitOutcome(m.UID)
		s.Must(m.AwaitGone(s.Context()))
		terminate(t, c)
	}
}
