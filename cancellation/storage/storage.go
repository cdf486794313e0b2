// Package storage makes four long operations on disks cancellable: a VM's storage
// migration, a volume's expansion, a volume's clone, and an image's import.
//
// An abort never deletes what a guest has written, and never a finished clone or image.
// Where it cannot be sure of that, it waits and says why.
package storage

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// Reasons why an operation has not settled, beside those of the packages belay,
// cancellation and operation.
const (
	// ReasonFailing: the operation makes no progress by itself.
	ReasonFailing belay.Reason = "StorageFailing"
	// ReasonAwaited: the abort waits for KubeVirt, Longhorn or Kubernetes to do its part.
	ReasonAwaited belay.Reason = "StorageAwaited"
	// ReasonRefused: belay knows no safe way to abort it as things stand.
	ReasonRefused belay.Reason = "StorageAbortRefused"
	// ReasonRemains: something that the operation made has yet to go.
	ReasonRemains belay.Reason = "StorageRemains"
	// ReasonStaleClaims: a VM's template names other claims than its guest has open.
	ReasonStaleClaims belay.Reason = "StaleClaims"
)

// Options configure a controller. The zero value sets no deadline.
type Options struct {
	// Timeout, if set, is a hard deadline for every operation, from the opening of its token.
	Timeout time.Duration
	// Namespace limits Run to one namespace.
	Namespace string
	// DryRun makes no write, not even to a token, and returns the next action unmade.
	DryRun bool
}

// New returns the controller of the operation of that name, as `kubectl belay abort` spells it.
// It does no I/O.
//
//   - "storage-migration" is a VirtualMachine's. An abort puts the source claims back, and
//     leaves the destination claims. It takes KubeVirt 1.6. The point of no return is the
//     guest's switch to the copies.
//   - "expansion" is that of a claim of Longhorn's. Kubernetes lets no claim ask for its old
//     size again, so an abort replaces the claim, and waits while a pod or a VM names it. It
//     never shrinks a volume: the point of no return is when that has grown.
//   - "clone" is that of a claim of Longhorn's that is filled from another. An abort deletes the
//     claim and its volume, and waits while a pod or a VM names it. The point of no return is
//     the end of the copy.
//   - "import" is a VirtualMachineImage's download, upload or export from a volume. An abort
//     deletes the image, unless Harvester has marked it as imported by then. The point of no
//     return is when its file is whole.
func New(host belay.Host, tokens *cancellation.Manager, name string, opts Options) (*operation.Controller, error) {
	type ofClaim = operation.Description[corev1.PersistentVolumeClaim]
	switch name {
	case "storage-migration":
		return newController(host, tokens, opts, operation.Description[kubevirt.VM]{Resource: described(kubevirt.VMs), Name: name, Recurs: true, SpendsAbort: true}, observeMigration)
	case expansionName:
		return newController(host, tokens, opts, ofClaim{Resource: described(kube.Claims), Name: name, Recurs: true, SpendsAbort: true}, observeExpansion)
	case cloneName:
		return newController(host, tokens, opts, ofClaim{Resource: described(kube.Claims), Name: name, SpendsAbort: true}, observeClone)
	case "import":
		return newController(host, tokens, opts, operation.Description[harvester.Image]{Resource: described(harvester.Images), Name: name}, observeImport)
	}
	return nil, fmt.Errorf("the operation %q is none of storage-migration, expansion, clone and import", name)
}

// observer is a description's Observe, with a client for its further reads.
type observer[T any] func(context.Context, *kube.Client, operation.Seen[T]) (operation.Status, error)

func newController[T any, P interface {
	*T
	metav1.Object
}](host belay.Host, tokens *cancellation.Manager, opts Options, d operation.Description[T], observe observer[T]) (*operation.Controller, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	d.Participant.Name, d.Timeout, d.Namespace, d.DryRun = d.Name, opts.Timeout, opts.Namespace, opts.DryRun
	d.Observe = func(ctx context.Context, seen operation.Seen[T]) (operation.Status, error) {
		return observe(ctx, client, seen)
	}
	return operation.New[T, P](host, tokens, d)
}

func described[T any](r kube.Resource[T]) operation.Resource {
	return operation.Resource{GroupVersionResource: r.GVR, Kind: r.Kind}
}

func deleting(object metav1.Object) bool { return object.GetDeletionTimestamp() != nil }

// remains adds the blocker for an object that should have gone.
func remains[T any](u *operation.Undo, r kube.Resource[T], object metav1.Object, remedy string) {
	message := "It has not been deleted."
	if deleting(object) {
		message = fmt.Sprintf("It is deleted, and held by %s.", strings.Join(object.GetFinalizers(), ", "))
	}
	u.Block(ReasonRemains, r.RefTo(object), message, remedy)
}

// awaitTicket adds a blocker for any volume that the ticket keeps attached.
func awaitTicket(ctx context.Context, c *kube.Client, u *operation.Undo, id string) error {
	attachments, err := longhorn.Attachments.List(ctx, c, c.LonghornNamespace, kube.All)
	if err == nil && len(attachments) == 0 {
		return checkLonghorn(ctx, c)
	}
	for _, attachment := range attachments {
		if ticket, ok := attachment.Spec.Tickets[id]; ok {
			u.Block(ReasonRemains, longhorn.Attachments.RefTo(attachment), fmt.Sprintf("Ticket %s still asks for the volume on %s.", id, ticket.NodeID),
				"Longhorn removes it once the copy has gone. If it stays, check Longhorn's managers.")
		}
	}
	return err
}

// checkLonghorn tells objects that have gone from the wrong namespace, which looks the same.
func checkLonghorn(ctx context.Context, c *kube.Client) error {
	nodes, err := longhorn.Nodes.List(ctx, c, c.LonghornNamespace, kube.All)
	if err == nil && len(nodes) == 0 {
		return kube.Invalid(kube.Namespaces.Ref("", c.LonghornNamespace), errors.New("it holds no installation of Longhorn: set Host.LonghornNamespace"))
	}
	return err
}
