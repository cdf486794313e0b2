package testbed

import (
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/policy"
)

// Admin is a client of belay's kind with every right, whose requests are not audited.
func (c *Cell) Admin() *kube.Client { return &kube.Client{Host: belay.Host{Client: c.Dynamic}} }

// HoldsBar reports whether an abort in the cell holds the bar's policy or its binding.
func (c *Cell) HoldsBar() bool {
	c.t.Helper()
	holds, err := policy.Holds(c.Context(), c.Admin())
	c.Must(err)
	return slices.ContainsFunc(holds, func(hold policy.Hold) bool { return hold.Namespace == c.Namespace })
}
