package backups

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// sawVM notes each deletion once. Upstream has a finalizer for that.
func (c *Controllers) sawVM(e standin.Event) {
	marked := e.Object.GetDeletionTimestamp() != nil
	wasMarked := e.Old != nil && e.Old.GetDeletionTimestamp() != nil
	if !wasMarked && (marked || e.Gone) {
		c.set(func() { c.deletedVMs = append(c.deletedVMs, e.Object.GetName()) })
	}
}

// vmMoves is Harvester's handler for a deleted VM. It finds the VM's snapshots by
// name alone, so it also deletes those of a namesake in another namespace.
func (c *Controllers) vmMoves() []move {
	if len(c.deletedVMs) == 0 {
		return nil
	}
	vm := c.deletedVMs[0]
	return []move{{"delete a deleted VM's snapshots", func(ctx context.Context) error {
		for _, namespace := range c.w.Namespaces() {
			var there api[backupSpec, backupStatus]
			there.bind(c.w.As(harvester), Backups, "VirtualMachineBackup", namespace)
			all, err := there.list(ctx, "")
			if err != nil {
				return err
			}
			for _, b := range all {
				if b.Spec.Source.Name != vm || b.Spec.Type == typeBackup {
					continue
				}
				if err := there.client.Delete(ctx, b.Name, metav1.DeleteOptions{}); err != nil {
					return err
				}
			}
		}
		c.set(func() { c.deletedVMs = c.deletedVMs[1:] })
		return nil
	}}}
}
