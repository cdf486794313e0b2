package engine_test

import (
	"context"
	"errors"
	"testing"
	"time"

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
