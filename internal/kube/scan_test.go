package kube

import (
	"context"
	"slices"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestStepsShareOnlyAListThatBeganAfterTheyAsked(t *testing.T) {
	waiting, began, answer := make(chan struct{}), make(chan string), make(chan struct{})
	ctx := Sharing(context.Background(), &Scans{}, func(wait func()) {
		waiting <- struct{}{}
		wait()
	})
	var steps sync.WaitGroup
	var got sync.Map
	ask := func(ctx context.Context, step, value string) {
		steps.Add(1)
		go func() {
			defer steps.Done()
			found, _ := share(ctx, scanKey{}, []Filter{Label("vm", value)}, func(filters []Filter) ([]metav1.Object, error) {
				asked := selector("pods", filters).LabelSelector
				began <- asked
				<-answer
				return []metav1.Object{&metav1.ObjectMeta{Name: asked}}, nil
			})
			got.Store(step, found[0].GetName())
		}()
	}
	ask(ctx, "first", "a")
	<-waiting
	lists := []string{<-began}
	for _, value := range []string{"a", "b"} {
		ask(ctx, "later "+value, value)
		<-waiting
	}
	ask(ctx, "bad label", "c)")
	lists = append(lists, <-began)
	confirming, cancel := Fresh(ctx)
	defer cancel()
	ask(confirming, "confirmation", "d")
	lists = append(lists, <-began)
	close(answer)
	lists = append(lists, <-began)
	steps.Wait()

	if want := []string{"vm=a", "vm=c)", "vm=d", "vm in (a,b)"}; !slices.Equal(lists, want) {
		t.Errorf("the lists were %q, want %q", lists, want)
	}
	for step, want := range map[string]string{"first": "vm=a", "later a": "vm in (a,b)", "later b": "vm in (a,b)"} {
		if list, _ := got.Load(step); list != want {
			t.Errorf("step %q got the list %q, want %q", step, list, want)
		}
	}
}
