package main

import (
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay/examples/internal/bundle"
	"github.com/belay-k8s/belay/internal/testbed/controlplane"
)

func TestWithABundleNoClusterIsAskedForAKind(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		t.Errorf("the kubeconfig's cluster was asked for %s", r.URL)
		http.NotFound(w, r)
	}))
	defer server.Close()
	s, _ := offlineSession()
	s.bundle, *s.kube.KubeConfig = &bundle.Bundle{}, filepath.Join(t.TempDir(), "kubeconfig")
	if err := controlplane.WriteKubeconfig(*s.kube.KubeConfig, &rest.Config{Host: server.URL}); err != nil {
		t.Fatal(err)
	}
	typed := kind{name: "configmap", short: "configmap"}
	if got := s.lookUp(typed); got != typed {
		t.Errorf("got %v", got)
	}
}
