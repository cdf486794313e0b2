package token_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/internal/testbed"
)

var configMaps = operation.Resource{GroupVersionResource: corev1.SchemeGroupVersion.WithResource("configmaps"), Kind: "ConfigMap"}

// A ConfigMap's data stands for another controller's status.
func (c cell) described(observed func()) *operation.Controller {
	host := c.Host(testbed.Admin)
	controller, err := operation.New(host, c.running(host, cancellation.Options{}), operation.Description[corev1.ConfigMap]{
		Resource: configMaps, Name: "copy", Namespace: c.TokenNamespace, Window: time.Second,
		Attempt: func(object *corev1.ConfigMap) int {
			attempt, _ := strconv.Atoi(object.Data["attempt"])
			return attempt
		},
		Observe: func(_ context.Context, seen operation.Seen[corev1.ConfigMap]) (operation.Status, error) {
			defer observed()
			data := seen.Object.Data
			status := operation.Status{Stalled: data["stalled"], Committed: data["committed"]}
			if data["attempt"] == "" || seen.Superseded {
				status.Finished = "is not being copied"
			}
			status.Undo = func(context.Context) (undo operation.Undo, _ error) {
				if data["stopped"] != data["attempt"] {
					undo.Patch(configMaps, seen.Object, map[string]any{"data": map[string]any{"stopped": data["attempt"]}}, "it was cancelled")
				}
				return undo, nil
			}
			return status, nil
		},
	})
	c.Must(err)
	return controller
}

func (c cell) setData(data string) *corev1.ConfigMap {
	patched, err := c.Kube.CoreV1().ConfigMaps(c.TokenNamespace).Patch(c.Context(), "export", types.MergePatchType, []byte(`{"data":{`+data+`}}`), metav1.PatchOptions{})
	c.Must(err)
	return patched
}

func TestADescribedOperationIsAbortedAndTriedAgain(t *testing.T) {
	t.Parallel()
	c := newCell(t)
	subject, controller, tokens := c.export("export").Subject, c.described(func() {}), c.manager(c.Host("tokens"), cancellation.Options{})
	ctx, stop := context.WithCancel(c.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	running.Go(func() { _ = controller.Run(ctx) })
	await := func(attempt int, want string) {
		c.Eventually(want, func() error {
			token, err := tokens.Get(ctx, subject.Operation("copy", attempt).UID)
			if got := fmt.Sprint(token.State, "/", token.Cause.Kind, "/", token.Outcome); err == nil && got != want {
				return errors.New(got)
			}
			return err
		})
	}
	key := types.NamespacedName{Namespace: c.TokenNamespace, Name: "export"}
	if _, err := controller.Abort(ctx, key, ""); !errors.Is(err, cancellation.ErrNothingToAbort) {
		t.Errorf("aborting nothing gave %v", err)
	}
	c.setData(`"attempt":"1"`)
	_, err := controller.Abort(ctx, key, "")
	c.Must(err)
	await(1, "Cancelled/Requested/Aborted")
	c.setData(`"attempt":"2"`)
	await(2, "Active//")
	c.setData(`"attempt":"3","stalled":"no byte has moved"`)
	await(2, "Committed//Completed")
	await(3, "Cancelled/Lapsed/Aborted")
	if stopped := c.setData("").Data["stopped"]; stopped != "3" {
		t.Errorf("it stopped attempt %q", stopped)
	}
}

func TestADescribedWriteIsConfirmed(t *testing.T) {
	t.Parallel()
	c := newCell(t)
	c.export("export")
	c.setData(`"attempt":"1"`)
	var looks atomic.Int64
	controller := c.described(func() {
		if looks.Add(1) == 1 {
			c.setData(`"committed":"the original has gone"`)
		}
	})
	_, err := controller.Abort(c.Context(), types.NamespacedName{Namespace: c.TokenNamespace, Name: "export"}, "")
	c.Must(err)
	for _, write := range c.Writes() {
		if write.Resource.Resource == "configmaps" {
			t.Errorf("it tried to %s", write)
		}
	}
}
