package main

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/controlplane"
)

func TestItOutlastsABusyAPIServerAtItsStart(t *testing.T) {
	t.Parallel()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		// No request's own retries wait that long.
		status := apierrors.NewTooManyRequests("busy", 3600).Status()
		status.APIVersion, status.Kind = "v1", "Status"
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusTooManyRequests)
		_ = json.NewEncoder(w).Encode(status)
	}))
	defer server.Close()
	o := options{connection: connection{kubeconfig: filepath.Join(t.TempDir(), "kubeconfig"), tokenNamespace: "tokens"}}
	if err := controlplane.WriteKubeconfig(o.kubeconfig, &rest.Config{Host: server.URL}); err != nil {
		t.Fatal(err)
	}
	patience, stop := context.WithTimeout(t.Context(), testbed.Patience)
	defer stop()
	ctx, waits := context.WithCancel(patience)
	defer waits()
	log := funcr.New(func(_, line string) {
		if strings.Contains(line, "Waiting for the API server") {
			waits()
		}
	}, funcr.Options{})
	if err := run(logr.NewContext(ctx, log), o); err != nil || patience.Err() != nil {
		t.Errorf("it ended with %v, and did not say that it waits", err)
	}
}

func TestAnErrorCannotSteerTheTerminal(t *testing.T) {
	if got := printable(errors.New("denied: \x1b[2J\u202e\nagain")); got != "denied: \ufffd[2J\ufffd\nagain" {
		t.Errorf("got %q", got)
	}
}
