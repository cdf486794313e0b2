package teardown

import (
	"context"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// factVM is the fact by which a token says which VM, in its subject's namespace,
// its operation works on. Deleting or quiescing that VM cancels the token,
// unless its subject is a VirtualMachineBackup.
const factVM = kubevirt.FactVM

// operation is a token of the VM that is neither settled nor a backup's.
type operation struct {
	token             belay.Ref
	subject           types.UID
	active, migration bool
}

// operations takes a token's word for whose it is. That can only cancel the
// token or delay the VM, and aims no other write.
func (c *Controller) operations(ctx context.Context, s *snapshot) ([]operation, error) {
	tokens, err := c.tokens.List(ctx)
	if err != nil && !kube.IsInvalid(err) {
		return nil, err
	}
	subjects := map[types.UID]bool{s.vm.UID: true}
	if s.vmi != nil {
		subjects[s.vmi.UID] = true
	}
	for _, m := range s.migrations {
		subjects[m.UID] = true
	}
	var operations []operation
	for _, token := range tokens {
		// A backup that has begun finishes without its VM, and may be the last copy of it.
		if token.Subject.Kind == harvester.Backups.Kind {
			continue
		}
		named := token.Subject.Namespace == s.vm.Namespace && token.Facts[factVM] == s.name
		uid, operationName := leases.SplitUID(token.Subject.UID)
		if !token.Settled() && (named || subjects[uid]) {
			operations = append(operations, operation{
				token: token.Lease, subject: token.Subject.UID,
				active: token.State == cancellation.Active, migration: token.Subject.Kind == kubevirt.Migrations.Kind && operationName == "",
			})
		}
	}
	return operations, nil
}

func (c *Controller) cancel(ctx context.Context, op operation, s *snapshot) (belay.Progress, error) {
	reason := fmt.Sprintf("VM %s/%s is being deleted", s.vm.Namespace, s.name)
	progress := belay.Progress{RequeueAfter: c.opts.Interval, Actions: []belay.Action{{Verb: "cancel", Object: op.token, Detail: reason}}}
	if c.opts.DryRun {
		return progress, nil
	}
	_, err := c.tokens.Cancel(ctx, op.subject, cancellation.CauseRequested, reason)
	if committed := new(cancellation.CommittedError); errors.As(err, &committed) || errors.Is(err, cancellation.ErrNotFound) {
		return belay.Progress{RequeueAfter: engine.Soon}, nil
	}
	if err != nil {
		return belay.Progress{}, err
	}
	return progress, nil
}
