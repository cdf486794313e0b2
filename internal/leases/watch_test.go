package leases_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	dynamicfake "k8s.io/client-go/dynamic/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/leases"
)

// heard is an Observer that says each call in a line.
type heard chan string

func (h heard) Listed(leases []coordinationv1.Lease, _ string) {
	h <- fmt.Sprint("listed ", len(leases))
}
func (h heard) Changed(l *coordinationv1.Lease) { h <- "changed " + l.ResourceVersion }
func (h heard) Deleted(l *coordinationv1.Lease) { h <- "deleted " + l.ResourceVersion }
func (h heard) Failed(err error)                { h <- "failed: " + err.Error() }

func leaseAt(version string) *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
		"metadata": map[string]any{"namespace": "default", "name": "a", "resourceVersion": version},
	}}
}

func TestWatchResumesOrListsAgain(t *testing.T) {
	resource := coordinationv1.SchemeGroupVersion.WithResource("leases")
	client := dynamicfake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(), map[schema.GroupVersionResource]string{resource: "LeaseList"}, leaseAt("1"))
	expired := apierrors.NewResourceExpired("too old").Status()
	// Each watch sends its events and closes, but for the last, which stalls.
	script := [][]watch.Event{
		{{Type: watch.Modified, Object: leaseAt("2")}, {Type: watch.Bookmark, Object: leaseAt("7")}},
		{{Type: watch.Deleted, Object: leaseAt("8")}, {Type: watch.Error, Object: &expired}},
	}
	lines := make(heard, 100)
	client.PrependWatchReactor("leases", func(action clienttesting.Action) (bool, watch.Interface, error) {
		lines <- "watch from " + action.(clienttesting.WatchAction).GetWatchRestrictions().ResourceVersion
		events := make(chan watch.Event, 2)
		if len(script) > 0 {
			for _, event := range script[0] {
				events <- event
			}
			script = script[1:]
			close(events)
		}
		return true, watch.NewProxyWatcher(events), nil
	})

	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	defer stop()
	go func() {
		defer close(lines)
		must(leases.NewStore(belay.Host{Client: client}, "default", leases.StoreOptions{})).Watch(ctx, leases.WatchOptions{Timeout: time.Second}, lines)
	}()
	for _, want := range []string{
		"listed 1", "watch from", "changed 2", "watch from 7", "deleted 8", "too old",
		"listed 1", "watch from", "the watch stalled", "listed 1",
	} {
		if got := <-lines; !strings.Contains(got, want) {
			t.Fatalf("heard %q, want %q", got, want)
		}
	}
}

func TestListReadsEveryPage(t *testing.T) {
	store := must(leases.NewStore(belay.Host{}, "default", leases.StoreOptions{Leases: pagedClient{}}))
	if found := must(store.List(context.Background(), "")); len(found) != 3 {
		t.Errorf("found %d Leases in three pages of one", len(found))
	}
}

type pagedClient struct{ leases.Client }

func (pagedClient) List(_ context.Context, opts metav1.ListOptions) (*coordinationv1.LeaseList, error) {
	next := map[string]string{"": "second", "second": "third"}[opts.Continue]
	return &coordinationv1.LeaseList{ListMeta: metav1.ListMeta{Continue: next}, Items: make([]coordinationv1.Lease, 1)}, nil
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
