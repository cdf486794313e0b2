package finalizer

import "github.com/belay-k8s/belay"

// The reasons that this package gives, beside the shared ones.
const (
	// ReasonFinalizerNotAllowed means that another controller's finalizer is
	// not on the allow-list.
	ReasonFinalizerNotAllowed belay.Reason = "FinalizerNotAllowed"
	// ReasonNotDeleting means that nobody has deleted the object.
	ReasonNotDeleting belay.Reason = "NotDeleting"
	// ReasonGracePeriod means that the finalizer's own controller still has
	// time to remove it.
	ReasonGracePeriod belay.Reason = "GracePeriod"
	// ReasonFinalizerPending means that an object waits for finalizers that are
	// left to their own controllers.
	ReasonFinalizerPending belay.Reason = "FinalizerPending"
	// ReasonTokenActive means that a bound plan waits for its token's verdict.
	ReasonTokenActive belay.Reason = "TokenActive"
	// ReasonDeadlinePassed means that a bound plan may no longer remove another
	// controller's finalizer.
	ReasonDeadlinePassed belay.Reason = "DeadlinePassed"
)
