package main

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
)

// slowServer has no object, and takes that long to say so.
type slowServer time.Duration

func (s slowServer) RoundTrip(r *http.Request) (*http.Response, error) {
	select {
	case <-time.After(time.Duration(s)):
	case <-r.Context().Done():
		return nil, r.Context().Err()
	}
	name := r.URL.Path[strings.LastIndex(r.URL.Path, "/")+1:]
	status := `{"apiVersion":"v1","kind":"Status","status":"Failure","reason":"NotFound","code":404,"details":{"name":"` + name + `"}}`
	return &http.Response{StatusCode: http.StatusNotFound, Header: http.Header{"Content-Type": {"application/json"}}, Body: io.NopCloser(strings.NewReader(status))}, nil
}

func TestFenceReportsInFullOnASlowAPIServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, out := offlineSession()
		s.ErrOut, s.evidenceNamespace = out, "evidence"
		s.host.Client = dynamic.NewForConfigOrDie(&rest.Config{Transport: slowServer(4 * time.Second), QPS: -1})
		var err error
		if s.store, _, err = s.fencing.Store(s.host, s.evidenceNamespace); err != nil {
			t.Fatal(err)
		}
		f := &fencer{session: s, progress: follower{printer: &s.printer}, revoke: true}
		if err := f.run(t.Context(), []string{"a"}); err != nil || strings.Contains(out.String(), "Cannot") {
			t.Errorf("%v\n%s", err, out)
		}

		interrupted, interrupt := context.WithCancel(t.Context())
		interrupt()
		began := time.Now()
		if err := f.report(interrupted); err != nil || time.Since(began) > 10*time.Second {
			t.Errorf("after an interrupt, the report took %s: %v", time.Since(began), err)
		}
	})
}
