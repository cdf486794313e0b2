package main

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/policy"
)

// logPolicies says which admission policies are in force: at the start, and when that changes.
func logPolicies(host belay.Host, tokenNamespace string) task {
	return func(ctx context.Context) error {
		said := map[string]policy.State{}
		wait.UntilWithContext(ctx, func(ctx context.Context) {
			for _, found := range policy.Probe(ctx, host, tokenNamespace) {
				if said[found.Name] == found.State || ctx.Err() != nil {
					continue
				}
				if said[found.Name] = found.State; found.State == policy.Stale {
					host.Log.Error(errors.New(found.Detail), "Admission policy", "name", found.Name, "state", found.State)
				} else {
					host.Log.Info("Admission policy", "name", found.Name, "state", found.State, "detail", found.Detail)
				}
			}
		}, 5*time.Minute)
		return nil
	}
}
