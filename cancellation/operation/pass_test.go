package operation_test

import (
	"context"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	dynamicfake "k8s.io/client-go/dynamic/fake"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/cancellation/operation"
)

// Another process finishes the abort after this one has read the token, and the work is
// asked for again before this one observes it.
func TestAnAbortThatHasSettledUndoesNoLaterAttempt(t *testing.T) {
	ctx, tokens := context.Background(), cancellationtest.New(t)
	other := tokens.NewManager(belay.Host{}, cancellation.Options{})
	client := dynamicfake.NewSimpleDynamicClient(runtime.NewScheme(), &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "example.com/v1", "kind": "Job", "metadata": map[string]any{"name": "a", "uid": "1"},
	}})
	undone := false
	undo := operation.Undo{Writes: []operation.Write{{Do: func(context.Context) error { undone = true; return nil }}}}
	jobs, err := operation.New(belay.Host{Client: client}, tokens.Manager, operation.Description[metav1.PartialObjectMetadata]{
		Resource: operation.Resource{GroupVersionResource: schema.GroupVersionResource{Group: "example.com", Version: "v1", Resource: "jobs"}, Kind: "Job"},
		Name:     "run", Recurs: true,
		Observe: func(ctx context.Context, seen operation.Seen[metav1.PartialObjectMetadata]) (status operation.Status, err error) {
			if seen.Token.State == cancellation.Cancelled {
				_, err = other.Settle(ctx, seen.Subject.UID, cancellation.Aborted, "")
			}
			status.Undo = func(context.Context) (operation.Undo, error) { return undo, nil }
			return status, err
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	key := types.NamespacedName{Name: "a"}
	if _, err := jobs.Step(ctx, key); err != nil {
		t.Fatal(err)
	}
	tokens.Cancel(cancellation.Subject{UID: "1"}.Operation("run", 1).UID, "")
	if progress, err := jobs.Step(ctx, key); undone || err != nil {
		t.Errorf("got %+v and %v; undone: %t", progress, err, undone)
	}
}
