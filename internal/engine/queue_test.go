package engine_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
)

func TestAKeyThatFailsHoldsUpNoOther(t *testing.T) {
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	defer stop()
	l, steps := engine.NewQueue[string](&kube.Client{Host: kube.WithDefaults(belay.Host{})}), map[string]int{}
	for _, key := range []string{"fails", "waits", "done"} {
		l.Enqueue(key)
	}
	l.Run(ctx, 1, func(_ context.Context, key string) (belay.Progress, error) {
		if steps[key]++; steps["fails"] >= 2 && steps["waits"] >= 2 {
			stop()
		}
		if key == "fails" {
			return belay.Progress{}, errors.New("it fails")
		}
		return belay.Progress{Done: key == "done", RequeueAfter: map[string]time.Duration{"waits": time.Millisecond}[key]}, nil
	})
	if steps["fails"] < 2 || steps["waits"] < 2 || steps["done"] != 1 {
		t.Errorf("got the steps %v", steps)
	}
}

func TestAKeyThatPanicsIsLoggedAndRetried(t *testing.T) {
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	defer stop()
	var logged []string
	host := belay.Host{Log: funcr.New(func(_, line string) { logged = append(logged, line) }, funcr.Options{})}
	l, steps := engine.NewQueue[string](&kube.Client{Host: kube.WithDefaults(host)}), 0
	l.Enqueue("key")
	l.Run(ctx, 1, func(context.Context, string) (belay.Progress, error) {
		if steps++; steps == 2 {
			stop()
			return belay.Progress{Done: true}, nil
		}
		// Both requests are under way, so one has a goroutine of its own.
		var both sync.WaitGroup
		both.Add(2)
		request := func() error { both.Done(); both.Wait(); panic("a bad object") }
		_ = kube.Together(request, request)
		t.Error("the step went on after a panic")
		return belay.Progress{}, nil
	})
	if steps != 2 || len(logged) != 1 || !strings.Contains(logged[0], "a bad object") || !strings.Contains(logged[0], "queue_test.go") {
		t.Errorf("%d steps logged %q", steps, logged)
	}
}
