package kubevirt

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

const (
	subresourceGroup = "subresources.kubevirt.io"
	subresourcePath  = "/apis/" + subresourceGroup + "/v1"
)

// aggregators holds each control plane's virt-api, by its *standin.Cluster. An
// APIService is cluster-wide, so one server outlives the worlds that it serves.
var aggregators sync.Map

type aggregator struct {
	once sync.Once
	err  error
	// worlds holds a *KubeVirt for each workload namespace.
	worlds sync.Map
}

// ServeSubresources registers virt-api as an aggregated API server, and serves a
// VMI's evacuate/cancel unless the release is V1_1. The API server authorises the
// request; virt-api's own second check is not played.
func (k *KubeVirt) ServeSubresources(ctx context.Context) error {
	shared, _ := aggregators.LoadOrStore(k.world.Cluster, &aggregator{})
	a := shared.(*aggregator)
	if !k.legacy() {
		a.worlds.Store(k.world.Namespace, k)
		k.world.OnClose(func() { a.worlds.Delete(k.world.Namespace) })
	}
	a.once.Do(func() { a.err = a.register(ctx, k.world.As(authorOperator)) })
	return a.err
}

func (a *aggregator) register(ctx context.Context, clients standin.Clients) error {
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+subresourcePath, func(out http.ResponseWriter, _ *http.Request) {
		reply(out, http.StatusOK, metav1.APIResourceList{
			TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "APIResourceList"}, GroupVersion: subresourceGroup + "/v1",
			APIResources: []metav1.APIResource{{Name: "virtualmachineinstances/evacuate/cancel", Namespaced: true}},
		})
	})
	mux.HandleFunc("PUT "+subresourcePath+"/namespaces/{namespace}/virtualmachineinstances/{name}/evacuate/cancel", a.serveCancel)
	server := httptest.NewUnstartedServer(mux)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()

	service := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: authorAPI},
		Spec:       corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: "127.0.0.1"},
	}
	if _, err := clients.Kube.CoreV1().Services(service.Namespace).Create(ctx, service, metav1.CreateOptions{}); err != nil {
		return err
	}
	apiServices := schema.GroupVersionResource{Group: "apiregistration.k8s.io", Version: "v1", Resource: "apiservices"}
	_, err := clients.Dynamic.Resource(apiServices).Create(ctx, &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": apiServices.GroupVersion().String(), "kind": "APIService",
		"metadata": map[string]any{"name": "v1." + subresourceGroup},
		"spec": map[string]any{
			"group": subresourceGroup, "version": "v1", "groupPriorityMinimum": int64(1000), "versionPriority": int64(15), "insecureSkipTLSVerify": true,
			"service": map[string]any{"namespace": service.Namespace, "name": service.Name, "port": int64(server.Listener.Addr().(*net.TCPAddr).Port)},
		},
	}}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	var last error
	err = wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) {
		last = clients.Kube.Discovery().RESTClient().Get().AbsPath(subresourcePath).Do(ctx).Error()
		return last == nil, nil
	})
	return errors.Join(err, last)
}

func reply(out http.ResponseWriter, code int, body any) {
	out.Header().Set("Content-Type", "application/json")
	out.WriteHeader(code)
	_ = json.NewEncoder(out).Encode(body)
}

func (a *aggregator) serveCancel(out http.ResponseWriter, in *http.Request) {
	k, ok := a.worlds.Load(in.PathValue("namespace"))
	if !ok {
		http.NotFound(out, in)
		return
	}
	err := k.(*KubeVirt).cancelEvacuation(in)
	if err == nil {
		// Success has no body.
		return
	}
	var refusal *apierrors.StatusError
	if !errors.As(err, &refusal) {
		refusal = apierrors.NewInternalError(err)
	}
	refuseWith(out, refusal)
}

// cancelEvacuation clears the mark, and aborts nothing.
func (k *KubeVirt) cancelEvacuation(in *http.Request) error {
	vmi, err := k.vmis.read(in.Context(), in.PathValue("namespace"), in.PathValue("name"))
	if err != nil {
		return err
	}
	node, err := k.world.As(authorAPI).Kube.CoreV1().Nodes().Get(in.Context(), vmi.Status.NodeName, metav1.GetOptions{})
	if err != nil {
		return apierrors.NewInternalError(err)
	}
	if k.drainTainted(node) {
		return apierrors.NewBadRequest(fmt.Sprintf("Node %q has NodeDrainTaintKey %q", node.Name, k.config().NodeDrainTaintKey))
	}
	if vmi.Status.EvacuationNodeName == "" {
		return nil
	}
	var options struct {
		Node string `json:"evacuationNodeName"`
	}
	if err := json.NewDecoder(in.Body).Decode(&options); err != nil {
		return apierrors.NewBadRequest(err.Error())
	}
	const path = "/status/evacuationNodeName"
	patch := fmt.Appendf(nil, `[{"op":"test","path":%q,"value":%q},{"op":"remove","path":%q}]`, path, options.Node, path)
	if _, err := k.vmis.keep(k.vmis.client(authorAPI, vmi.Namespace).Patch(in.Context(), vmi.Name, types.JSONPatchType, patch, metav1.PatchOptions{})); err != nil {
		return apierrors.NewInternalError(err)
	}
	return nil
}
