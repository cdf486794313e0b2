package redfish_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
	"github.com/belay-k8s/belay/fencing/redfish"
	"github.com/belay-k8s/belay/internal/kube"
)

// service is a BMC that takes the account's password, and notes each request.
type service struct {
	// sessionsOnly turns Basic authentication down. Its logins have no Location.
	sessionsOnly bool
	failedLogins atomic.Int32
	// full means that it has no session to give.
	full atomic.Bool

	mu       sync.Mutex
	requests []string
}

func (s *service) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	s.mu.Lock()
	s.requests = append(s.requests, r.Method+" "+r.URL.Path)
	s.mu.Unlock()
	_, password, _ := r.BasicAuth()
	switch {
	case r.Header.Get("OData-Version") != "4.0":
		w.WriteHeader(http.StatusPreconditionFailed)
	case r.URL.Path == "/redfish/v1/":
		fmt.Fprint(w, `{"Links": {"Sessions": {"@odata.id": "/sessions"}}}`)
	case r.URL.Path == "/sessions" && s.full.Load():
		w.WriteHeader(http.StatusServiceUnavailable)
	case r.URL.Path == "/sessions" && strings.Contains(string(body), account["password"]):
		w.Header().Set("X-Auth-Token", "t0ken")
		fmt.Fprint(w, `{"@odata.id": "/sessions/1"}`)
	case r.Header.Get("X-Auth-Token") == "t0ken", !s.sessionsOnly && password == account["password"]:
		fmt.Fprint(w, `{"PowerState": "On"}`)
	default:
		s.failedLogins.Add(1)
		if !s.sessionsOnly {
			w.Header().Set("WWW-Authenticate", `Basic realm="Redfish"`)
		}
		w.WriteHeader(http.StatusUnauthorized)
	}
}

func TestRequestsOfTwoReadings(t *testing.T) {
	read := "GET /system"
	session := []string{"GET /redfish/v1/", "POST /sessions", read, "DELETE /sessions/1"}
	for sessionsOnly, want := range map[bool][]string{false: {read, read}, true: slices.Concat([]string{read}, session, session)} {
		bmc := &service{sessionsOnly: sessionsOnly}
		server := httptest.NewTLSServer(bmc)
		fencer := newFencer(t, account, redfish.BMC{Endpoint: server.URL, System: "/system", InsecureSkipVerify: true})
		for range 2 {
			if got, err := fencer.Status(context.Background(), fixture.Target("node-1")); got.State != fencing.Running {
				t.Errorf("got %+v, %v", got, err)
			}
		}
		server.Close()
		if !slices.Equal(bmc.requests, want) {
			t.Errorf("the BMC got %q, want %q", bmc.requests, want)
		}
	}
}

func TestABusyBMCIsTriedAgainWithNoFailedLogin(t *testing.T) {
	bmc := &service{sessionsOnly: true}
	server := httptest.NewTLSServer(bmc)
	defer server.Close()
	fencer := newFencer(t, account, redfish.BMC{Endpoint: server.URL, System: "/system", InsecureSkipVerify: true})
	for _, full := range []bool{true, true, false} {
		bmc.full.Store(full)
		if got, err := fencer.Status(context.Background(), fixture.Target("node-1")); (err != nil) != full || bmc.failedLogins.Load() != 1 {
			t.Errorf("full %t: got %+v, %v, after %d failed logins", full, got, err, bmc.failedLogins.Load())
		}
	}
}

func TestRefusedAccountRestsUntilItChanges(t *testing.T) {
	// Nothing tells a BMC without Basic authentication from a wrong password.
	for sessionsOnly, perTry := range map[bool]int32{false: 1, true: 2} {
		bmc := &service{sessionsOnly: sessionsOnly}
		server := httptest.NewTLSServer(bmc)
		t.Cleanup(server.Close)
		host, clock := fixture.Host(map[string]string{"username": "admin", "password": "guess"}), clocktesting.NewFakeClock(time.Now())
		host.Clock = clock
		blades := map[string]redfish.BMC{}
		for _, name := range []string{"a", "b", "c", "d"} {
			blades[name] = redfish.BMC{Endpoint: server.URL, Secret: fixture.Secret, System: "/" + name, InsecureSkipVerify: true}
		}
		fencer, err := redfish.New(host, blades, redfish.Options{})
		if err != nil {
			t.Fatal(err)
		}
		readAllAfter := func(pause time.Duration, tries int32) {
			t.Helper()
			clock.Step(pause)
			var reading sync.WaitGroup
			for name := range blades {
				reading.Add(1)
				go func() {
					defer reading.Done()
					if _, err := fencer.Status(context.Background(), fixture.Target(name)); err == nil || !strings.Contains(err.Error(), "401") {
						t.Errorf("got %v, want the refusal", err)
					}
				}()
			}
			reading.Wait()
			if got := bmc.failedLogins.Load(); got != tries*perTry {
				t.Fatalf("%d logins have failed, want %d", got, tries*perTry)
			}
		}
		readAllAfter(0, 1)
		readAllAfter(5*time.Minute-time.Second, 1)
		readAllAfter(time.Second, 2)

		corrected := []byte(`{"data": {"password": "aHVudGVyMg=="}}`)
		secrets := host.Client.Resource(kube.Secrets.GVR).Namespace(fixture.Secret.Namespace)
		if _, err := secrets.Patch(context.Background(), fixture.Secret.Name, types.MergePatchType, corrected, metav1.PatchOptions{}); err != nil {
			t.Fatal(err)
		}
		if got, err := fencer.Status(context.Background(), fixture.Target("a")); got.State != fencing.Running {
			t.Errorf("with the Secret corrected: got %+v, %v", got, err)
		}
	}
}

func newFencer(t *testing.T, secret map[string]string, bmc redfish.BMC) fencing.Fencer {
	t.Helper()
	bmc.Secret = fixture.Secret
	fencer, err := redfish.New(fixture.Host(secret), map[string]redfish.BMC{"node-1": bmc}, redfish.Options{})
	if err != nil {
		t.Fatal(err)
	}
	return fencer
}

func TestPowerOnTakesTheResetTypeThatIsAllowed(t *testing.T) {
	for allowed, want := range map[string]string{`[]`: "On", `["ForceOn", "On"]`: "On", `["ForceOn", "ForceOff"]`: "ForceOn"} {
		var got []byte
		fencer, stop := serve(func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPost {
				got, _ = io.ReadAll(r.Body)
			}
			fmt.Fprintf(w, `{"PowerState": "Off", "Actions": {"#ComputerSystem.Reset": {"target": "/reset", "ResetType@Redfish.AllowableValues": %s}}}`, allowed)
		})
		err := fencer.PowerOn(context.Background(), fixture.Target("node-1"))
		stop()
		if err != nil || string(got) != fmt.Sprintf(`{"ResetType":%q}`, want) {
			t.Errorf("%s: sent %s, %v; want %s", allowed, got, err, want)
		}
	}
}
