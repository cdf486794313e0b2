package cancellation_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
)

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got the error %v, want one with %q", err, part)
	}
}

func TestBadOptionsAreNamed(t *testing.T) {
	leases := cancellationtest.New(t).Leases
	for want, opts := range map[string]cancellation.Options{
		"Host.Client is nil":   {},
		`namespace "Upper"`:    {Leases: leases, Namespace: "Upper"},
		`name prefix "a b"`:    {Leases: leases, NamePrefix: "a b"},
		"duration is negative": {Leases: leases, Retention: -time.Second},
	} {
		_, err := cancellation.NewManager(belay.Host{}, opts)
		wantError(t, err, want)
	}
}

func TestMisuseIsNamed(t *testing.T) {
	fake, ctx := cancellationtest.New(t), context.Background()
	m := fake.Manager
	fake.Open("a")
	wantError(t, m.Run(ctx), "already running")
	_, err := m.Cancel(ctx, "a", cancellation.CauseOutOfTouch, "")
	wantError(t, err, `"OutOfTouch" is not a way to cancel`)
	_, err = m.Settle(ctx, "a", "all done", "")
	wantError(t, err, `outcome "all done"`)
	_, err = m.Join(ctx, "a", cancellation.Participant{Stage: 1})
	wantError(t, err, `participant ""`)
	_, err = m.Update(ctx, "a", cancellation.Change{Facts: map[string]string{"raw": "\xff"}})
	wantError(t, err, `fact "raw" is not UTF-8`)
	_, err = m.Open(ctx, cancellation.Spec{Subject: cancellation.Subject{UID: "b"}})
	wantError(t, err, "needs a kind and a name")
	if state := m.Check("a"); state != cancellation.Active {
		t.Errorf("the token is %s", state)
	}

	idle := must(cancellation.NewManager(belay.Host{}, cancellation.Options{Leases: fake.Leases}))
	ended, cancel := context.WithCancel(ctx)
	cancel()
	_, err = idle.Join(ended, "a", compute)
	wantError(t, err, "call its Run method")
}

func TestParseRequest(t *testing.T) {
	const abort, timeout = cancellation.AnnotationAbort, cancellation.AnnotationAbortTimeout
	for _, test := range []struct {
		annotations map[string]string
		want        cancellation.Request
		invalid     bool
	}{
		{},
		{map[string]string{abort: ""}, cancellation.Request{Abort: true}, false},
		{map[string]string{timeout: " 90 "}, cancellation.Request{Timeout: 90 * time.Second}, false},
		{map[string]string{abort: "now", timeout: "5m"}, cancellation.Request{Abort: true, Reason: "now"}, true},
		{map[string]string{timeout: "0"}, cancellation.Request{}, true},
		{map[string]string{timeout: "2147483648"}, cancellation.Request{}, true},
	} {
		got, err := cancellation.ParseRequest("Job", &metav1.ObjectMeta{Namespace: "default", Name: "nightly", Annotations: test.annotations})
		if got != test.want || errors.As(err, new(*cancellation.InvalidError)) != test.invalid {
			t.Errorf("%v gave %+v and %v", test.annotations, got, err)
		}
		if test.invalid {
			wantError(t, err, "Job default/nightly: annotation "+timeout)
		}
	}
}
