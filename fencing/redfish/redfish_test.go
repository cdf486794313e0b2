package redfish_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
	"github.com/belay-k8s/belay/fencing/redfish"
)

var account = map[string]string{"username": "admin", "password": "hunter2"}

// serve returns a fencer for node-1, whose BMC has no sessions and answers for
// its system with the handler.
func serve(system http.HandlerFunc) (fencing.Fencer, func()) {
	mux := http.NewServeMux()
	mux.HandleFunc("/redfish/v1/{$}", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{}`) })
	mux.Handle("/", system)
	server := httptest.NewTLSServer(mux)
	fencer, err := redfish.New(fixture.Host(account), map[string]redfish.BMC{
		"node-1": {Endpoint: server.URL, Secret: fixture.Secret, System: "/system", InsecureSkipVerify: true},
	}, redfish.Options{})
	if err != nil {
		panic(err)
	}
	return fencer, server.Close
}

func TestOnlyOffCounts(t *testing.T) {
	for body, want := range map[string]fencing.State{
		`{"PowerState": "Off"}`:                              fencing.Off,
		`{"PowerState": "Off", "MemorySummary": ""}`:         fencing.Off,
		`{"PowerState": "On"}`:                               fencing.Running,
		`{"PowerState": "PoweringOn"}`:                       fencing.Running,
		`{"PowerState": "Paused"}`:                           fencing.Running,
		`{"PowerState": "PoweringOff"}`:                      fencing.Stopping,
		`{"PowerState": "off"}`:                              fencing.Unknown,
		`{"PowerState": "hunter2"}`:                          fencing.Unknown,
		`{"PowerState": null}`:                               fencing.Unknown,
		`{"PowerState": 0}`:                                  fencing.Unknown,
		`{"PowerState": "Off"`:                               fencing.Unknown,
		`null`:                                               fencing.Unknown,
		`<html>Off</html>`:                                   fencing.Unknown,
		strings.Repeat(" ", 5<<20) + `{"PowerState": "Off"}`: fencing.Unknown,
	} {
		fencer, stop := serve(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, body) })
		got, err := fencer.Status(context.Background(), fixture.Target("node-1"))
		stop()
		if got.State != want || (got.Strength == fencing.Observed) != (want == fencing.Off) || strings.Contains(fmt.Sprint(got, err), "hunter2") {
			t.Errorf("%.50q reads as %+v, %v; want %s", body, got, err, want)
		}
	}
}

func TestCredentialsStayOnTheBMC(t *testing.T) {
	var strayed atomic.Bool
	other := httptest.NewTLSServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { strayed.Store(true) }))
	defer other.Close()
	for name, system := range map[string]http.HandlerFunc{
		"redirect": func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, other.URL, http.StatusTemporaryRedirect)
		},
		"link": func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprintf(w, `{"PowerState": "On", "Actions": {"#ComputerSystem.Reset": {"target": "@%s/"}}}`, other.Listener.Addr())
		},
	} {
		fencer, stop := serve(system)
		err := fencer.PowerOff(context.Background(), fixture.Target("node-1"))
		stop()
		if err == nil || !strings.Contains(err.Error(), "another address") || strayed.Load() {
			t.Errorf("%s: got %v; the other server was asked: %t", name, err, strayed.Load())
		}
	}
}

func TestResetIsRepeatedWithoutARefusedETag(t *testing.T) {
	var resets atomic.Int32
	fencer, stop := serve(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Method == http.MethodGet:
			w.Header().Set("ETag", `W/"1"`)
			fmt.Fprint(w, `{"PowerState": "On", "Actions": {"#ComputerSystem.Reset": {"target": "/reset"}}}`)
		case r.Header.Get("If-Match") != "":
			w.WriteHeader(http.StatusPreconditionFailed)
		default:
			resets.Add(1)
		}
	})
	defer stop()
	if err := fencer.PowerOff(context.Background(), fixture.Target("node-1")); err != nil || resets.Load() != 1 {
		t.Errorf("got %v after %d resets, want one", err, resets.Load())
	}
}

func TestNewRefuses(t *testing.T) {
	good := redfish.BMC{Endpoint: "https://127.0.0.1", Secret: fixture.Secret}
	for _, c := range []struct {
		bmc  redfish.BMC
		want string
	}{
		{redfish.BMC{Secret: fixture.Secret}, "must be https://host"},
		{redfish.BMC{Endpoint: "http://127.0.0.2", Secret: fixture.Secret}, "must be https://host"},
		{redfish.BMC{Endpoint: "https://127.0.0.2/redfish/v1", Secret: fixture.Secret}, "must be https://host"},
		{redfish.BMC{Endpoint: "https://admin:hunter2@127.0.0.2", Secret: fixture.Secret}, "must be https://host"},
		{redfish.BMC{Endpoint: "https://127.0.0.2", Secret: fixture.Secret, System: "1"}, "is not a path"},
		{redfish.BMC{Endpoint: "https://127.0.0.2", Secret: fixture.Secret, UUID: "03000200-0400-0500-0006-000700080009"}, "identifies a machine"},
		{redfish.BMC{Endpoint: "https://127.0.0.2", Secret: fixture.Secret, Fingerprint: "ab:cd"}, "must be a SHA-256"},
		{redfish.BMC{Endpoint: "https://127.0.0.2", Secret: fixture.Secret, Fingerprint: strings.Repeat("a", 64), InsecureSkipVerify: true}, "only one of"},
		{redfish.BMC{Endpoint: "https://127.0.0.2"}, "a namespace and a name"},
		{redfish.BMC{Endpoint: "https://127.0.0.1/", Secret: fixture.Secret}, "nodes a and b both name"},
	} {
		_, err := redfish.New(fixture.Host(nil), map[string]redfish.BMC{"a": good, "b": c.bmc}, redfish.Options{})
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%+v: got %v, want %q", c.bmc, err, c.want)
		}
	}
}
