// Package faults_test shows that no cancel is missed, whatever happens between a
// participant and the API server.
//
// It must also build with the oldest client-go, for oldest-client.sh. So it imports
// only what the library's own go.mod provides, and not package testbed.
package faults_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/testbed/checkout"
	"github.com/belay-k8s/belay/internal/testbed/controlplane"
	"github.com/belay-k8s/belay/internal/testbed/faultproxy"
)

const (
	patience           = time.Minute
	uid      types.UID = "subject"
)

var (
	plane  *controlplane.Plane
	serial atomic.Int64
)

func TestMain(m *testing.M) {
	var err error
	if plane, err = controlplane.Start(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, "start the control plane:", err)
		os.Exit(1)
	}
	defer plane.Stop()
	m.Run()
}

// rig is a namespace with a participant behind a proxy, and an owner in front of it.
// Both have only the role in tokens.yaml.
type rig struct {
	*testing.T
	namespace          string
	proxy              *faultproxy.Proxy
	owner, participant *cancellation.Manager
	leases             dynamic.ResourceInterface
}

func newRig(t *testing.T, opts cancellation.Options) *rig {
	r := &rig{T: t, namespace: fmt.Sprint("faults-", serial.Add(1))}
	opts.Namespace = r.namespace
	config := r.account()
	var err error
	r.proxy, err = faultproxy.Start(config)
	r.must(err)
	t.Cleanup(r.proxy.Close)
	r.owner, err = cancellation.NewManager(r.host("owner", config), opts)
	r.must(err)
	r.await("the role to be in force", func() bool {
		_, err := r.owner.Now(t.Context())
		return err == nil
	})
	r.participant, err = cancellation.NewManager(r.host("participant", r.proxy.Config()), opts)
	r.must(err)
	stopped := make(chan error)
	go func() { stopped <- r.participant.Run(t.Context()) }()
	t.Cleanup(func() { r.must(<-stopped) })
	r.await("the watch", func() bool { return r.proxy.Counts().OpenWatches == 1 })
	return r
}

func (r *rig) host(name string, config *rest.Config) belay.Host {
	log := funcr.New(func(_, line string) { r.Log(name, line) }, funcr.Options{})
	return belay.Host{Name: name, Client: dynamic.NewForConfigOrDie(config), Log: log}
}

// account makes the namespace, and a user who has the role there.
func (r *rig) account() *rest.Config {
	admin := dynamic.NewForConfigOrDie(plane.Config())
	r.leases = admin.Resource(kube.Leases.GVR).Namespace(r.namespace)
	create := func(resource schema.GroupVersionResource, namespace, manifest string) {
		var object unstructured.Unstructured
		r.must(yaml.Unmarshal([]byte(manifest), &object.Object))
		object.SetNamespace(namespace)
		_, err := admin.Resource(resource).Namespace(namespace).Create(r.Context(), &object, metav1.CreateOptions{})
		r.must(err)
	}
	path, err := checkout.Path("examples/manifests/rbac/tokens.yaml")
	r.must(err)
	role, err := os.ReadFile(path)
	r.must(err)
	rbac := schema.GroupVersion{Group: "rbac.authorization.k8s.io", Version: "v1"}
	create(kube.Namespaces.GVR, "", "metadata: {name: "+r.namespace+"}")
	create(rbac.WithResource("roles"), r.namespace, string(role))
	create(rbac.WithResource("rolebindings"), r.namespace,
		"metadata: {name: belay}\nroleRef: {kind: Role, name: belay-tokens}\nsubjects: [{kind: User, name: belay}]")
	config := plane.Config()
	config.Impersonate.UserName = "belay"
	return config
}

func (r *rig) open(spec cancellation.Spec) *cancellation.Context {
	r.Helper()
	spec.Subject = cancellation.Subject{Kind: "Job", Name: "job", UID: uid}
	_, err := r.owner.Open(r.Context(), spec)
	r.must(err)
	joined, err := r.participant.Join(r.Context(), uid, cancellation.Participant{Name: "worker"})
	r.must(err)
	return joined
}

func (r *rig) cancel() {
	r.Helper()
	_, err := r.owner.Cancel(r.Context(), uid, cancellation.CauseRequested, "maintenance")
	r.must(err)
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) await(what string, holds func() bool) {
	r.Helper()
	for started := time.Now(); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Since(started) > patience {
			r.Fatalf("waited %s for %s; the proxy has seen %+v", patience, what, r.proxy.Counts())
		}
	}
}

func (r *rig) wantEnd(ctx context.Context, kind cancellation.CauseKind) {
	r.Helper()
	r.await("the context to end", func() bool { return ctx.Err() != nil })
	var cause cancellation.Cause
	local := kind == "OutOfTouch" || kind == "VerdictUnknown"
	if !errors.As(context.Cause(ctx), &cause) || cause.Kind != kind || cause.Local != local {
		r.Fatalf("the context ended with %v, want %s", context.Cause(ctx), kind)
	}
}
