package standin

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"sync"

	"k8s.io/apimachinery/pkg/types"
)

// Authors remembers who wrote what. Managed fields cannot tell: they record no
// deletion, and only whole seconds.
type Authors struct {
	versions sync.Map // resourceVersion to author
	deleters sync.Map // UID to author
}

// Of returns who wrote a resourceVersion, or "" if not a client of this process.
func (a *Authors) Of(resourceVersion string) string { return load(&a.versions, resourceVersion) }

// Deleter returns who last deleted an object or removed its last finalizer, or "".
func (a *Authors) Deleter(uid types.UID) string { return load(&a.deleters, uid) }

func load(authors *sync.Map, key any) string {
	value, _ := authors.Load(key)
	author, _ := value.(string)
	return author
}

// RoundTripper adapts a function.
type RoundTripper func(*http.Request) (*http.Response, error)

// RoundTrip calls the function.
func (f RoundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// Transport credits author with the writes that pass through it.
func (a *Authors) Transport(author string, next http.RoundTripper) http.RoundTripper {
	return RoundTripper(func(request *http.Request) (*http.Response, error) {
		response, err := next.RoundTrip(request)
		if err != nil || request.Method == http.MethodGet || response.StatusCode >= http.StatusMultipleChoices || request.URL.Query().Has("dryRun") {
			return response, err
		}
		body, err := io.ReadAll(response.Body)
		_ = response.Body.Close()
		if err != nil {
			return nil, err
		}
		response.Body = io.NopCloser(bytes.NewReader(body))
		a.credit(author, request.Method, body)
		return response, nil
	})
}

func (a *Authors) credit(author, method string, body []byte) {
	// The reply is the object or, to some deletions, a Status.
	var reply struct {
		Metadata, Details struct {
			UID             types.UID
			ResourceVersion string

			Finalizers                 []string
			DeletionTimestamp          string
			DeletionGracePeriodSeconds int
		}
	}
	if json.Unmarshal(body, &reply) != nil {
		return
	}
	// Removing the last finalizer deletes, and is answered with the previous version.
	if m := reply.Metadata; method != http.MethodDelete && m.DeletionTimestamp != "" && m.DeletionGracePeriodSeconds == 0 && len(m.Finalizers) == 0 {
		a.deleters.Store(m.UID, author)
		return
	}
	// A write that changes nothing returns its predecessor's version. A collection's
	// deletion returns a list, with no UID and the version of anyone's last write.
	if m := reply.Metadata; m.ResourceVersion != "" && m.UID != "" {
		a.versions.LoadOrStore(m.ResourceVersion, author)
	}
	if method == http.MethodDelete {
		a.deleters.Store(reply.Metadata.UID+reply.Details.UID, author)
	}
}
