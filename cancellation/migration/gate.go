package migration

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// factGate is a person's word that the VM may migrate although this token has no outcome.
const factGate = "gate"

// MayMigrate returns nil unless a migration of the VM has a token with no outcome: until
// then, a new target can lose its disks to the old one's cleanup. The error then
// satisfies apierrors.IsConflict, and names what is awaited and the way out. Any other
// means that the tokens could not be read.
//
// The admission policy belay-migration-gate asks the same, and this needs neither
// it nor any role. While the token manager runs, it makes no request.
func (c *Controller) MayMigrate(ctx context.Context, vm types.NamespacedName) error {
	tokens, err := c.tokens.List(engine.Peek(ctx, c.client))
	if err != nil && !kube.IsInvalid(err) {
		return err
	}
	for _, token := range tokens {
		if s := token.Subject; s.Kind != kubevirt.Migrations.Kind || s.Namespace != vm.Namespace || token.Facts[factVMI] != vm.Name ||
			token.Settled() || token.Released || token.Facts[factGate] == "open" {
			continue
		}
		var awaited []string
		for _, reason := range reasonsOf(token) {
			awaited = append(awaited, string(reason))
		}
		message := fmt.Sprintf(`the VM's last migration has not been verified: %s awaits %s. See "kubectl belay explain -n %s vm/%s". To migrate all the same: "kubectl -n %s annotate lease %s fact.cancellation.harvesterhci.io/%s=open"`,
			token.Subject.Name, cmp.Or(strings.Join(awaited, ", "), "its end and that of its cleanup"),
			vm.Namespace, vm.Name, token.Lease.Namespace, token.Lease.Name, factGate)
		return &apierrors.StatusError{ErrStatus: metav1.Status{Status: metav1.StatusFailure, Code: http.StatusConflict, Reason: metav1.StatusReasonConflict, Message: message}}
	}
	return nil
}

// reasonsOf returns the reasons of the token's blockers, each once.
func reasonsOf(token cancellation.Token) (reasons []belay.Reason) {
	for _, blocker := range token.Blockers {
		if !slices.Contains(reasons, blocker.Reason) {
			reasons = append(reasons, blocker.Reason)
		}
	}
	return reasons
}
