package soak_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// means is a way to abort. Both functions are tried until they succeed.
type means struct {
	cause       cancellation.CauseKind
	abort, undo func(context.Context, *world, *flight) error
}

var anyMoment = []means{
	{cause: cancellation.CauseRequested, abort: func(ctx context.Context, w *world, f *flight) error {
		_, err := w.tokens.Cancel(ctx, f.m.UID, cancellation.CauseRequested, "soak")
		return err
	}},
	{cause: cancellation.CauseAnnotation, abort: func(ctx context.Context, w *world, f *flight) error {
		return w.annotate(ctx, kubevirt.VMIMs, f.m.Name, cancellation.AnnotationAbort, `"soak"`)
	}},
	{cause: cancellation.CauseSubjectDeleted, abort: func(ctx context.Context, _ *world, f *flight) error { return f.m.Delete(ctx) }},
	{cause: "Backdated", abort: func(ctx context.Context, w *world, f *flight) error {
		backdate := fmt.Sprintf(`{"spec":{"acquireTime":%q}}`, time.Now().Add(-time.Hour).UTC().Format(metav1.RFC3339Micro))
		return w.patch(ctx, standin.Leases, w.TokenNamespace, f.lease(), backdate)
	}},
	{cause: "LeaseDeleted", abort: func(ctx context.Context, w *world, f *flight) error {
		return w.Kube.CoordinationV1().Leases(w.TokenNamespace).Delete(ctx, f.lease(), metav1.DeleteOptions{})
	}},
	{
		cause: cancellation.CauseDeadline,
		abort: func(ctx context.Context, w *world, f *flight) error {
			return w.annotate(ctx, kubevirt.VMIs, f.Name, annotations.AbortTimeout, `"1"`)
		},
		undo: func(ctx context.Context, w *world, f *flight) error {
			return w.annotate(ctx, kubevirt.VMIs, f.Name, annotations.AbortTimeout, "null")
		},
	},
	{
		cause: cancellation.CauseParent,
		abort: func(ctx context.Context, w *world, f *flight) error {
			_, err := w.tokens.Open(ctx, cancellation.Spec{Subject: cancellation.Subject{Kind: "Batch", Name: f.m.Name, UID: f.parent()}})
			if err == nil {
				_, err = w.tokens.Update(ctx, f.m.UID, cancellation.Change{Parent: f.parent()})
			}
			if err == nil {
				_, err = w.tokens.Cancel(ctx, f.parent(), cancellation.CauseRequested, "soak")
			}
			return err
		},
		undo: func(ctx context.Context, w *world, f *flight) error {
			_, err := w.tokens.Settle(ctx, f.parent(), cancellation.Aborted, "")
			return ignoreGone(err)
		},
	},
}

// byLapse shortens the window of a migration whose target is stuck.
var byLapse = means{cause: cancellation.CauseLapsed, abort: func(ctx context.Context, w *world, f *flight) error {
	token, err := w.tokens.Update(ctx, f.m.UID, cancellation.Change{Window: time.Second})
	if err == nil && token.State == cancellation.Active {
		return errors.New("the token has not lapsed")
	}
	return err
}}

var byFailure = means{cause: cancellation.CauseFailed, abort: func(_ context.Context, _ *world, f *flight) error {
	f.m.Fail()
	return nil
}}

func (f *flight) lease() string     { return "harvester-cancellation-" + string(f.m.UID) }
func (f *flight) parent() types.UID { return f.m.UID + "-parent" }

// annotate takes the value as JSON.
func (w *world) annotate(ctx context.Context, resource schema.GroupVersionResource, name, key, value string) error {
	return w.patch(ctx, resource, w.Namespace, name, fmt.Sprintf(`{"metadata":{"annotations":{%q:%s}}}`, key, value))
}

func (w *world) patch(ctx context.Context, resource schema.GroupVersionResource, namespace, name, patch string) error {
	_, err := w.Dynamic.Resource(resource).Namespace(namespace).Patch(ctx, name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	return err
}
