package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
)

// probe reads each listed node's power once, so that a misspelt name or a wrong
// password shows now and not when the node dies. It stops nothing.
func (w *workflows) probe(ctx context.Context, stages []failover.Stage) {
	var good, bad int
	for i, stage := range stages {
		for _, node := range w.fencing.Fencers[i].Nodes() {
			switch err := w.probeNode(ctx, stage.Fencer, node); {
			case ctx.Err() != nil:
				return
			case err != nil:
				bad++
				w.host.Log.Info("Warning: a fencer is not ready for a node", "fencer", stage.Fencer.Name(), "node", node, "error", err.Error())
			default:
				good++
			}
		}
	}
	if good+bad > 0 {
		w.host.Log.Info("Read the power of the listed nodes", "good", good, "bad", bad)
	}
}

func (w *workflows) probeNode(ctx context.Context, fencer fencing.Fencer, node string) error {
	target, err := w.evidence.Target(ctx, node)
	if err != nil {
		return err
	}
	if target == nil {
		return errors.New("the cluster has no such node")
	}
	reading, err := fencer.Status(ctx, *target)
	ready := slices.ContainsFunc(target.Node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
	if err == nil && ready && reading.State == fencing.Off {
		// Unless the node has just died, this is the wrong outlet.
		return fmt.Errorf("it reads as %s, and the node is Ready", reading.State)
	}
	return err
}
