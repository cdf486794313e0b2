package redfish_test

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
	"github.com/belay-k8s/belay/fencing/redfish"
)

func TestTrust(t *testing.T) {
	start := func(config *tls.Config) *httptest.Server {
		server := httptest.NewUnstartedServer(&service{})
		server.TLS, server.Config.ErrorLog = config, log.New(io.Discard, "", 0)
		server.StartTLS()
		t.Cleanup(server.Close)
		return server
	}
	modern, old := start(nil), start(&tls.Config{MaxVersion: tls.VersionTLS12, CipherSuites: []uint16{tls.TLS_RSA_WITH_AES_128_GCM_SHA256}})
	sum := sha256.Sum256(modern.Certificate().Raw)
	pin, asOpenSSLPrintsIt := fmt.Sprintf("%x", sum), strings.ReplaceAll(fmt.Sprintf("% X", sum), " ", ":")
	withCA := maps.Clone(account)
	withCA["ca.crt"] = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: modern.Certificate().Raw}))
	for name, c := range map[string]struct {
		bmc     redfish.BMC
		secret  map[string]string
		refusal string
	}{
		"unknown issuer":     {redfish.BMC{Endpoint: modern.URL}, account, "fingerprint " + pin + ", pin that"},
		"pinned":             {redfish.BMC{Endpoint: modern.URL, Fingerprint: asOpenSSLPrintsIt}, account, ""},
		"another is pinned":  {redfish.BMC{Endpoint: modern.URL, Fingerprint: strings.Repeat("0", 64)}, withCA, "not the pinned one"},
		"its name":           {redfish.BMC{Endpoint: modern.URL, ServerName: "example.com"}, withCA, ""},
		"another name":       {redfish.BMC{Endpoint: modern.URL, ServerName: "bmc.example"}, withCA, "not bmc.example"},
		"old ciphers":        {redfish.BMC{Endpoint: old.URL}, withCA, "handshake failure"},
		"old ciphers, asked": {redfish.BMC{Endpoint: old.URL, RSAKeyExchange: true}, withCA, ""},
	} {
		c.bmc.System = "/system"
		_, err := newFencer(t, c.secret, c.bmc).Status(context.Background(), fixture.Target("node-1"))
		if (err != nil) != (c.refusal != "") || !strings.Contains(fmt.Sprint(err), c.refusal) {
			t.Errorf("%s: got %v, want %q", name, err, c.refusal)
		}
	}
}

// The node's kubelet reports the UUID of its neighbour, which is off.
func TestOnlyTheConfigurationPicksAmongSystems(t *testing.T) {
	const own, neighbour = "00112233-4455-6677-8899-aabbccddeeff", "99999999-4455-6677-8899-aabbccddeeff"
	chassis := map[string]string{
		"/redfish/v1/":    `{"Systems": {"@odata.id": "/systems"}}`,
		"/systems":        `{"Members": [{"@odata.id": "/1"}], "Members@odata.nextLink": "/systems?page=2"}`,
		"/systems?page=2": `{"Members": [{"@odata.id": "/empty-slot"}, {"@odata.id": "/3"}]}`,
		"/1":              `{"PowerState": "Off", "UUID": "` + neighbour + `"}`,
		"/3":              `{"PowerState": "On", "UUID": "` + own + `"}`,
	}
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if chassis[r.RequestURI] == "" {
			w.WriteHeader(http.StatusInternalServerError)
		}
		fmt.Fprint(w, chassis[r.RequestURI])
	}))
	defer server.Close()
	target := fixture.Target("node-1")
	target.Node.Status.NodeInfo.SystemUUID = neighbour
	for uuid, want := range map[string]fencing.State{"": fencing.Unknown, own: fencing.Running} {
		got, err := newFencer(t, account, redfish.BMC{Endpoint: server.URL, UUID: uuid, InsecureSkipVerify: true}).Status(context.Background(), target)
		if got.State != want || (err == nil) != (uuid != "") || target.CheckUUID(got.SystemUUID) != nil {
			t.Errorf("with the UUID %q: got %+v, %v; want %s", uuid, got, err, want)
		}
	}
}
