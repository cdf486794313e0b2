package kubevirt

import (
	"bytes"
	"encoding/json"
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// startProxy returns the real controller's way to the API server. Its writes are
// credited to the same author as the played controller's.
func (r *realController) startProxy() (*rest.Config, error) {
	upstream := r.world.ConfigAs(authorController)
	// The caller brings the token, so the proxy gives no rights to anyone else.
	token := upstream.BearerToken
	upstream.BearerToken = ""
	transport, err := rest.TransportFor(upstream)
	if err != nil {
		return nil, err
	}
	target, err := url.Parse(upstream.Host)
	if err != nil {
		return nil, err
	}
	quiet := log.New(io.Discard, "", 0)
	server := httptest.NewUnstartedServer(r.intercept(&httputil.ReverseProxy{
		Rewrite: func(request *httputil.ProxyRequest) {
			request.SetURL(target)
			// Crediting a write takes reading its reply.
			request.Out.Header.Del("Accept-Encoding")
		},
		Transport: transport, FlushInterval: -1, ErrorLog: quiet,
	}))
	server.EnableHTTP2, server.Config.ErrorLog = true, quiet
	server.StartTLS()
	r.world.OnClose(func() { _ = server.Config.Close() })
	authority := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	return &rest.Config{Host: server.URL, BearerToken: token, TLSClientConfig: rest.TLSClientConfig{CAData: authority}}, nil
}

func (r *realController) intercept(forward http.Handler) http.HandlerFunc {
	return func(out http.ResponseWriter, in *http.Request) {
		body, err := io.ReadAll(in.Body)
		switch {
		case err != nil:
		case strings.HasSuffix(strings.TrimSuffix(in.URL.Path, "/"+authorController), "/namespaces/"+realNamespace+"/leases"):
			grantLeadership(out, in, body)
			return
		case in.Method == http.MethodGet:
			r.confine(in.URL)
		case in.Method == http.MethodPost && path.Base(in.URL.Path) == standin.Pods.Resource:
			body, err = r.admitPod(body)
		default:
			err = r.admitWrite(in.URL.Path, body)
		}
		if err != nil {
			refuseWith(out, apierrors.NewServiceUnavailable(err.Error()))
			return
		}
		in.Body, in.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
		forward.ServeHTTP(out, in)
	}
}

// grantLeadership keeps the controllers of several worlds from sharing one Lease.
func grantLeadership(out http.ResponseWriter, in *http.Request, lease []byte) {
	if in.Method == http.MethodGet {
		refuseWith(out, apierrors.NewNotFound(standin.Leases.GroupResource(), authorController))
		return
	}
	out.Header().Set("Content-Type", in.Header.Get("Content-Type"))
	_, _ = out.Write(lease)
}

// confine narrows a cluster-wide list or watch to the world.
func (r *realController) confine(request *url.URL) {
	query := request.Query()
	narrow := func(selector, term string) {
		query.Set(selector, strings.TrimPrefix(query.Get(selector)+","+term, ","))
	}
	switch group, resource := path.Split(request.Path); {
	case group != "/api/v1/" && group != "/apis/"+groupVersion.String()+"/":
	case resource == standin.Nodes.Resource:
		narrow("labelSelector", standin.CellLabel+"="+r.world.Name)
	case resource == Installations.Resource:
		narrow("fieldSelector", "metadata.name="+r.world.Name)
	case slices.Contains([]string{standin.Pods.Resource, standin.Claims.Resource, VMs.Resource, VMIs.Resource, VMIMs.Resource}, resource):
		request.Path = path.Join(group, "namespaces", r.world.Namespace, resource)
	}
	request.RawQuery = query.Encode()
}

// admitPod applies the test's script to a pod that the controller creates.
func (r *realController) admitPod(body []byte) ([]byte, error) {
	var pod corev1.Pod
	if err := json.Unmarshal(body, &pod); err != nil {
		return nil, err
	}
	vm, migration := key(r.world.Namespace, pod.Annotations[annotationDomain]), types.UID(pod.Labels[LabelMigrationUID])
	switch {
	case !isLauncher(&pod):
		// The controller counts a hotplug pod's volumes, and expects the one that
		// ServiceAccount admission adds. The testbed has that turned off.
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: "kube-api-access", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}})
	case migration == "":
		r.placeFirstLauncher(vm, &pod)
		r.forgetFirstNode(vm)
	default:
		if err := r.refuseIfHeld(vm, Queued, Unattended); err != nil {
			return nil, err
		}
		if r.held(vm, TargetUnschedulable) {
			pod.Spec.NodeSelector[fitLabel(migration)] = "true"
		}
	}
	return json.Marshal(&pod)
}

// admitWrite refuses the writes to a VMI or a migration that a hold forbids.
func (r *realController) admitWrite(requestPath string, body []byte) error {
	collection, name := path.Split(strings.TrimSuffix(requestPath, "/status"))
	switch resource := path.Base(collection); {
	case resource == VMIMs.Resource:
		for _, m := range r.migrations.all() {
			if m.Name == name {
				return r.refuseIfHeld(r.migrations.keyOf(m), Unattended)
			}
		}
	case resource != VMIs.Resource || !bytes.Contains(body, []byte("migrationUid")):
	case bytes.Contains(body, []byte(LabelTargetNode)):
		return r.refuseIfHeld(key(r.world.Namespace, name), BeforeHandoff, Unattended)
	default:
		return r.refuseIfHeld(key(r.world.Namespace, name), Unattended)
	}
	return nil
}

func (r *realController) refuseIfHeld(vm string, points ...Point) error {
	for _, point := range points {
		if r.held(vm, point) {
			r.refused.Store(hold{vm, point}, nil)
			// The hold may have been released since.
			r.controller.Add(vm)
			return refuse(http.StatusServiceUnavailable, "the test holds the migration at %s", point)
		}
	}
	return nil
}

func refuseWith(out http.ResponseWriter, refusal *apierrors.StatusError) {
	status := refusal.Status()
	status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
	reply(out, int(status.Code), status)
}
