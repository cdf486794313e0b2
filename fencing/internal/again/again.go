// Package again repeats a driver's read and write when they lose a race.
package again

import (
	"context"

	"github.com/belay-k8s/belay/internal/kube"
)

const attempts = 5

// IfStale calls try, which reads live and then writes, until its write meets the
// object as it was read. The tools that the drivers work through write to the
// same objects, and losing to them is no failure of a power source.
func IfStale(ctx context.Context, try func(context.Context) error) error {
	ctx, cancel := kube.Fresh(ctx)
	defer cancel()
	for attempt := 1; ; attempt++ {
		if err := try(ctx); !kube.IsStale(err) || attempt == attempts {
			return err
		}
	}
}
