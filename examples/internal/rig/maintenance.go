package rig

import (
	"time"

	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/maintenance"
)

// Maintenance is one of the site's first node, at which the site's own VM is still migrating.
type Maintenance struct {
	*maintenance.Harvester
	// Moved has left the node, and Stopped has been shut down.
	Moved, Stopped *kubevirt.VM
	site           *Site
}

// PrepareMaintenance starts Harvester, whose drain evicts at that interval, and two more VMs.
func (s *Site) PrepareMaintenance(retry time.Duration) *Maintenance {
	m, ctx := &Maintenance{site: s}, s.Context()
	var err error
	s.Must(s.KubeVirt.ServeSubresources(ctx))
	m.Harvester, err = maintenance.Start(s.World, maintenance.Options{Retry: retry})
	s.Must(err)
	m.Moved, err = s.KubeVirt.CreateVM(ctx, kubevirt.VMOptions{Name: "vm2"})
	s.Must(err)
	m.Stopped, err = s.KubeVirt.CreateVM(ctx, kubevirt.VMOptions{
		Name: "vm3", RunStrategy: kubevirt.RerunOnFailure, Labels: map[string]string{maintenance.Strategy: maintenance.RestartAfterDisable},
	})
	s.Must(err)
	return m
}

// GoHalfWay asks for maintenance mode, and returns when it is half done.
func (m *Maintenance) GoHalfWay() {
	s, ctx := m.site, m.site.Context()
	s.VM.Hold(kubevirt.Transfer)
	s.Must(m.Enable(ctx, s.Nodes[0], false))
	migration, err := s.VM.AwaitMigration(ctx)
	s.Must(err)
	s.Must(migration.Await(ctx, kubevirt.Transfer))
	s.Until("one VM to move, and one to stop", func() bool {
		moved := m.Moved.VMI()
		return m.Stopped.VMI() == nil && moved.Status.NodeName != s.Nodes[0]
	})
}
