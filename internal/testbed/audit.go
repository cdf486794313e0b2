package testbed

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// Write is a request that changes the cluster.
type Write struct {
	// Client is the Name of the one that sent it.
	Client string
	// Verb is "create", "update", "patch" or "delete".
	Verb                         string
	Resource                     schema.GroupVersionResource
	Subresource, Namespace, Name string
	Body                         []byte
	// Options are those of a deletion or an eviction.
	Options metav1.DeleteOptions
	// Code is the answer's HTTP status: 0 before it, or if none came.
	Code int
}

// OK reports whether the server accepted the write.
func (w Write) OK() bool { return w.Code >= http.StatusOK && w.Code < http.StatusMultipleChoices }

// Is reports whether the write has that verb and resource.
func (w Write) Is(verb string, resource schema.GroupVersionResource) bool {
	return w.Verb == verb && w.Resource.GroupResource() == resource.GroupResource()
}

func (w Write) String() string {
	resource := strings.TrimSuffix(w.Resource.GroupResource().String()+"/"+w.Subresource, "/")
	return fmt.Sprintf("%s %s %s (%d)", w.Verb, resource, w.Name, w.Code)
}

// Writes returns what the client has sent, refused writes included and dry runs
// left out, in the order of the answers.
func (c *Client) Writes() []Write {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.writes)
}

// Writes is Client.Writes for all the cell's clients together.
func (c *Cell) Writes() []Write {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.writes)
}

var verbs = map[string]string{http.MethodPost: "create", http.MethodPut: "update", http.MethodPatch: "patch", http.MethodDelete: "delete"}

func (c *Client) audit(next http.RoundTripper) http.RoundTripper {
	next = CountBytes(&c.bytes, c.cell.Authors.Transport(c.Name, next))
	return standin.RoundTripper(func(request *http.Request) (*http.Response, error) {
		c.mu.Lock()
		interceptors, before, after := c.interceptors, c.before, c.after
		c.mu.Unlock()
		if err := runHooks(interceptors, request); err != nil {
			return nil, err
		}
		if verbs[request.Method] == "" {
			if c.requests.Add(1); request.Method == http.MethodGet && !request.URL.Query().Has("watch") {
				c.reads.Add(1)
			}
			return next.RoundTrip(request)
		}
		request = request.Clone(request.Context())
		write, err := parseWrite(request)
		if err != nil {
			return nil, err
		}
		if len(write.Options.DryRun) > 0 || request.URL.Query().Has("dryRun") {
			c.requests.Add(1)
			return next.RoundTrip(request)
		}
		write.Client = c.Name
		if err := runHooks(before, write); err != nil {
			return nil, err
		}
		c.requests.Add(1)
		response, err := next.RoundTrip(request)
		if err == nil {
			write.Code = response.StatusCode
		}
		c.record(write)
		if err != nil {
			return nil, err
		}
		if err := runHooks(after, write); err != nil {
			_ = response.Body.Close()
			return nil, err
		}
		return response, nil
	})
}

func runHooks[T any](hooks []func(T) error, argument T) error {
	for _, hook := range hooks {
		if err := hook(argument); err != nil {
			return err
		}
	}
	return nil
}

func (c *Client) record(write Write) {
	c.mu.Lock()
	c.writes = append(c.writes, write)
	c.mu.Unlock()
	c.cell.mu.Lock()
	c.cell.writes = append(c.cell.writes, write)
	c.cell.mu.Unlock()
	if !write.OK() {
		c.cell.Journal.Notef("%s failed to %s", c.Name, write)
	}
	if write.Verb != "delete" && write.Subresource != "eviction" {
		return
	}
	var uid types.UID
	if guard := write.Options.Preconditions; guard != nil && guard.UID != nil {
		uid = *guard.UID
	}
	if uid == "" {
		c.cell.Truth.Violate("%s sent %s without a UID precondition", c.Name, write)
	} else if write.OK() && write.Resource == standin.Pods {
		c.cell.Truth.PodDeletedBy(uid, c.Name)
	}
}

// parseWrite reads a request's body, and puts it back. A proxy must do so for dry runs too:
// a client that is refused early sends no more, and the proxy would wait for it for ever.
func parseWrite(request *http.Request) (write Write, err error) {
	write.Verb = verbs[request.Method]
	if request.Body != nil {
		defer request.Body.Close()
		if write.Body, err = io.ReadAll(request.Body); err != nil {
			return write, err
		}
		request.Body = io.NopCloser(bytes.NewReader(write.Body))
	}

	// The path is /apis/GROUP/VERSION[/namespaces/NAMESPACE]/RESOURCE[/NAME[/SUBRESOURCE]].
	path := request.URL.Path
	if core, ok := strings.CutPrefix(path, "/api/"); ok {
		path = "/apis//" + core
	}
	parts := append(strings.Split(strings.TrimPrefix(path, "/apis/"), "/"), make([]string, 6)...)
	write.Resource.Group, write.Resource.Version, parts = parts[0], parts[1], parts[2:]
	if parts[0] == "namespaces" && parts[2] != "" {
		write.Namespace, parts = parts[1], parts[2:]
	}
	write.Resource.Resource, write.Name, write.Subresource = parts[0], parts[1], parts[2]

	switch {
	case write.Verb == "delete":
		decodeBody(write.Body, &write.Options)
	case write.Subresource == "eviction":
		decodeBody(write.Body, &policyv1.Eviction{DeleteOptions: &write.Options})
	case write.Name == "":
		var object metav1.PartialObjectMetadata
		_ = json.Unmarshal(write.Body, &object)
		write.Name = object.Name
	}
	return write, nil
}

// decodeBody reads JSON or protobuf. What it cannot read counts as unguarded.
func decodeBody(body []byte, into runtime.Object) {
	if json.Unmarshal(body, into) != nil {
		_, _, _ = scheme.Codecs.UniversalDeserializer().Decode(body, nil, into)
	}
}
