package kube_test

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

var (
	pods = schema.GroupResource{Resource: "pods"}
	seen = &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "p", UID: "u", ResourceVersion: "7"}}
)

// server gives every request one answer, and keeps the bodies.
type server struct {
	answer *apierrors.StatusError
	bodies []string
}

func (s *server) RoundTrip(request *http.Request) (*http.Response, error) {
	var body []byte
	if request.Body != nil {
		body, _ = io.ReadAll(request.Body)
	}
	s.bodies = append(s.bodies, string(body))
	code, reply := http.StatusOK, []byte(`{"apiVersion":"v1","kind":"Pod"}`)
	if s.answer != nil {
		status := s.answer.ErrStatus
		status.APIVersion, status.Kind = "v1", "Status"
		code = int(status.Code)
		reply, _ = json.Marshal(status)
	}
	return &http.Response{StatusCode: code, Header: http.Header{"Content-Type": {"application/json"}}, Body: io.NopCloser(strings.NewReader(string(reply)))}, nil
}

func (s *server) client() *kube.Client {
	client := dynamic.NewForConfigOrDie(&rest.Config{Host: "127.0.0.1:1", Transport: s, QPS: -1})
	return &kube.Client{Host: kube.WithDefaults(belay.Host{Client: client})}
}

func TestEveryDestructiveWriteIsGuarded(t *testing.T) {
	for name, write := range map[string]func(context.Context, *kube.Client, metav1.Object) error{
		"Delete": kube.Pods.Delete, "Kill": kube.Pods.Kill, "ForceDelete": kube.Pods.ForceDelete,
		"Patch": func(ctx context.Context, c *kube.Client, obj metav1.Object) error {
			_, err := kube.Pods.Patch(ctx, c, obj, kube.Fields{"metadata": kube.Fields{"uid": "another"}})
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			var s server
			ctx := context.Background()
			if write(kube.WithSource(ctx, nil), s.client(), seen) == nil || write(ctx, s.client(), &metav1.ObjectMeta{Name: "p"}) == nil || len(s.bodies) > 0 {
				t.Fatalf("a write that no live read stands behind was not refused: %q", s.bodies)
			}
			if err := write(ctx, s.client(), seen); err != nil {
				t.Fatal(err)
			}
			if body := s.bodies[0]; !strings.Contains(body, `"uid":"u"`) || !strings.Contains(body, `"resourceVersion":"7"`) {
				t.Errorf("no preconditions in %s", body)
			}
			if forced := strings.Contains(s.bodies[0], `"gracePeriodSeconds":0`); forced != (name == "ForceDelete") {
				t.Errorf("got %s", s.bodies[0])
			}
		})
	}
}

func TestOnlyA404ForThatNameMeansGone(t *testing.T) {
	for name, tc := range map[string]struct {
		answer *apierrors.StatusError
		gone   bool
	}{
		"the pod":       {apierrors.NewNotFound(pods, "p"), true},
		"its namespace": {apierrors.NewNotFound(schema.GroupResource{Resource: "namespaces"}, "ns"), false},
		"its CRD":       {apierrors.NewNotFound(schema.GroupResource{}, ""), false},
		"a failure":     {apierrors.NewInternalError(errors.New("etcd is down")), false},
	} {
		pod, err := kube.Pods.Get(context.Background(), (&server{answer: tc.answer}).client(), "ns", "p")
		if pod != nil || (err == nil) != tc.gone || errors.Is(err, kube.ErrNotServed) != (name == "its CRD") {
			t.Errorf("%s: got %v, %v", name, pod, err)
		}
	}
}

func TestADenialIsNoLostRace(t *testing.T) {
	denial := apierrors.NewConflict(pods, "p", errors.New(`admission webhook "validator" denied the request`))
	if kube.IsStale(denial) || !kube.IsStale(apierrors.NewConflict(pods, "p", errors.New("it has been modified"))) {
		t.Error("a denial and a lost race are not told apart")
	}
}

func TestAViewKeepsALongAnnotationOnlyIfADecisionReadsIt(t *testing.T) {
	long := strings.Repeat("x", 2000)
	for key, kept := range map[string]bool{
		"harvesterhci.io/volumeClaimTemplates": true, "cancellation.harvesterhci.io/abort": true, corev1.LastAppliedConfigAnnotation: false,
	} {
		trimmed := kube.Nodes.Untyped().Trim(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{key: long}}})
		if got := trimmed.GetAnnotations()[key]; (got == long) != kept || got == "" {
			t.Errorf("%s has %d bytes left", key, len(got))
		}
	}
}

func TestSlowReadsLengthenAWritesLimitToAMinuteAtMost(t *testing.T) {
	for reading, want := range map[time.Duration]time.Duration{-time.Hour: 10 * time.Second, 15 * time.Second: 40 * time.Second, time.Hour: time.Minute} {
		before := time.Now()
		ctx, cancel := kube.FreshAfter(context.Background(), reading)
		if deadline, _ := ctx.Deadline(); deadline.Before(before.Add(want)) || deadline.After(time.Now().Add(want)) {
			t.Errorf("after %s the limit is %s, want %s", reading, deadline.Sub(before), want)
		}
		cancel()
	}
}
