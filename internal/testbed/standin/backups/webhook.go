package backups

import (
	"context"
	"fmt"

	registrationv1 "k8s.io/api/admissionregistration/v1"

	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// validator plays the rules on deletion. Other writes pass, unless it is down.
func (c *Controllers) validator() standin.Webhook {
	writes := []registrationv1.OperationType{registrationv1.Create, registrationv1.Update, registrationv1.Delete}
	return standin.Webhook{
		Name:  "validator.harvesterhci.io",
		Rules: []registrationv1.RuleWithOperations{standin.Rule(Backups.Group, Backups.Resource, writes...), standin.Rule(Restores.Group, Restores.Resource, writes...)},
		Handle: func(ctx context.Context, request *standin.Request) error {
			switch {
			case request.Object != nil:
				return nil
			case request.Resource.Resource == Backups.Resource:
				return c.admitBackupDeletion(ctx, request.Old.GetName())
			}
			r, err := longhorn.Decode[restore](request.Old)
			if err != nil {
				return err
			}
			return c.admitRestoreDeletion(ctx, r)
		},
	}
}

// admitBackupDeletion does not protect a backup from a restore that is retrying
// an error, or that has yet to start.
func (c *Controllers) admitBackupDeletion(ctx context.Context, name string) error {
	restores, err := c.api.restores.list(ctx, "")
	for _, r := range restores {
		if r.Spec.BackupName == name && !r.Deleting() && r.Status.Conditions.hold(inProgress) {
			return fmt.Errorf("vmrestore %s/%s is in progress", r.Namespace, r.Name)
		}
	}
	return err
}

func (c *Controllers) admitRestoreDeletion(ctx context.Context, r *restore) error {
	machines, err := c.api.vms.list(ctx, "")
	if vm := named(machines, r.Spec.Target.Name); vm != nil && !vm.Deleting() {
		return fmt.Errorf("the restore can't be removed because the restored VM %s exists", vm.Name)
	}
	return err
}
