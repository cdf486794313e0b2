package cancellationtest_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
)

func TestAdvanceIsExact(t *testing.T) {
	fake := cancellationtest.New(t)
	other := fake.NewManager(belay.Host{Name: "other"}, cancellation.Options{})
	token := fake.Open("a")
	joined, err := other.Join(context.Background(), "a", cancellation.Participant{})
	if err != nil {
		t.Fatal(err)
	}
	fake.Advance(token.Window - time.Microsecond)
	if joined.Err() != nil {
		t.Fatalf("it ended early: %v", context.Cause(joined))
	}
	fake.Advance(time.Microsecond)
	var cause cancellation.Cause
	if !errors.As(context.Cause(joined), &cause) || cause.Kind != cancellation.CauseLapsed || !cause.At.Equal(fake.Clock.Now()) {
		t.Fatalf("at %s the cause is %+v", fake.Clock.Now(), cause)
	}
}

func TestDisconnect(t *testing.T) {
	fake := cancellationtest.New(t)
	fake.Open("a")
	fake.Disconnect()
	if _, err := fake.Manager.Renew(context.Background(), "a"); err == nil || fake.Manager.Check("a") != cancellation.Unknown {
		t.Fatalf("disconnected, Renew gives %v and Check %s", err, fake.Manager.Check("a"))
	}
	fake.Reconnect()
	if got := fake.Manager.Check("a"); got != cancellation.Active {
		t.Fatalf("reconnected, Check gives %s", got)
	}
}
