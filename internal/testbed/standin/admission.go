package standin

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"sync/atomic"

	"gomodules.xyz/jsonpatch/v2"
	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/utils/ptr"
)

// Webhook is an admission webhook that fails closed.
type Webhook struct {
	// Name is upstream's, such as "validator.longhorn.io".
	Name     string
	Mutating bool
	Rules    []registrationv1.RuleWithOperations
	// Handle refuses a request by returning an error: an API status error as
	// it is, any other with code 400. If Mutating, it may edit the Object.
	// Nil admits everything.
	Handle func(ctx context.Context, request *Request) error
}

// Request is a write that awaits admission. UserInfo.Username is the author
// given to As.
type Request struct {
	*admissionv1.AdmissionRequest
	// Object is nil for a deletion, and Old for a creation.
	Object, Old *unstructured.Unstructured
}

// Rule covers operations ("CREATE", "UPDATE", "DELETE") on a resource, which
// may name a subresource, as in "pods/eviction".
func Rule(group, resource string, operations ...registrationv1.OperationType) registrationv1.RuleWithOperations {
	return registrationv1.RuleWithOperations{
		Operations: operations,
		Rule:       registrationv1.Rule{APIGroups: []string{group}, APIVersions: []string{"*"}, Resources: []string{resource}},
	}
}

// Webhooks are those of one call to Admit.
type Webhooks struct{ down atomic.Bool }

// SetDown makes the API server fail covered writes with "failed calling webhook".
func (h *Webhooks) SetDown(down bool) { h.down.Store(down) }

type admissionServer struct {
	*httptest.Server
	mux    *http.ServeMux
	serial atomic.Int64
}

func newAdmissionServer() *admissionServer {
	mux := http.NewServeMux()
	server := httptest.NewUnstartedServer(mux)
	server.EnableHTTP2 = true
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	return &admissionServer{Server: server, mux: mux}
}

func (w *World) serveWebhook(hook Webhook, group *Webhooks) http.HandlerFunc {
	return func(out http.ResponseWriter, in *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(in.Body).Decode(&review); err != nil || review.Request == nil {
			http.Error(out, "not an AdmissionReview", http.StatusBadRequest)
			return
		}
		request := &Request{review.Request, decode(review.Request.Object), decode(review.Request.OldObject)}
		response := &admissionv1.AdmissionResponse{Allowed: true}
		if w.covers(request) {
			if group.down.Load() {
				http.Error(out, "the webhook is down", http.StatusServiceUnavailable)
				return
			}
			response = respond(in.Context(), hook, request)
		}
		response.UID = request.UID
		out.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(out).Encode(admissionv1.AdmissionReview{TypeMeta: review.TypeMeta, Response: response})
	}
}

// covers is needed because a namespace selector lets every world's
// cluster-scoped objects through.
func (w *World) covers(request *Request) bool {
	return w.ctx.Err() == nil && (request.Namespace != "" || w.Owns(&metav1.ObjectMeta{Name: request.Name}))
}

func decode(raw runtime.RawExtension) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	if object.UnmarshalJSON(raw.Raw) != nil {
		return nil
	}
	return object
}

func respond(ctx context.Context, hook Webhook, request *Request) *admissionv1.AdmissionResponse {
	var patch []byte
	var err error
	if hook.Handle != nil {
		err = hook.Handle(ctx, request)
	}
	if err == nil && hook.Mutating && request.Object != nil {
		patch, err = patchOf(request)
	}
	var refusal apierrors.APIStatus
	switch {
	case errors.As(err, &refusal):
		return &admissionv1.AdmissionResponse{Result: ptr.To(refusal.Status())}
	case err != nil:
		return &admissionv1.AdmissionResponse{Result: &metav1.Status{Code: http.StatusBadRequest, Message: err.Error()}}
	case patch != nil:
		return &admissionv1.AdmissionResponse{Allowed: true, Patch: patch, PatchType: ptr.To(admissionv1.PatchTypeJSONPatch)}
	}
	return &admissionv1.AdmissionResponse{Allowed: true}
}

func patchOf(request *Request) ([]byte, error) {
	edited, err := request.Object.MarshalJSON()
	if err != nil {
		return nil, err
	}
	operations, err := jsonpatch.CreatePatch(request.AdmissionRequest.Object.Raw, edited)
	if err != nil || len(operations) == 0 {
		return nil, err
	}
	return json.Marshal(operations)
}
