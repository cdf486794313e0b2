package testbed

import (
	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/powersource"
)

// PowerSources returns the cell's records of power sources, as that host reaches them.
func (c *Cell) PowerSources(host belay.Host) powersource.Store {
	client, err := kube.NewClient(host)
	c.Must(err)
	return powersource.Store{Client: client, Namespace: c.EvidenceNamespace}
}

// HasReadOn reports whether some power source of the node is on record as having read on.
func (c *Cell) HasReadOn(node string) bool {
	_, known, err := c.PowerSources(belay.Host{Client: c.Dynamic}).Read(c.Context(), node)
	return err == nil && known.Any(func(source powersource.Source) bool { return source.ReadOn != "" })
}
