package engine_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
)

var (
	ctx     = context.Background()
	pods    = schema.GroupResource{Resource: "pods"}
	denial  = kube.Pods.Fail("delete", "ns", "p", apierrors.NewConflict(pods, "p", errors.New(`admission webhook "validator" denied the request`)))
	waiting = []belay.Blocker{{Reason: belay.ReasonPodRunning}}
)

func newClient() *kube.Client {
	caches := map[schema.GroupResource]belay.Cache{pods: cache.NewStore(cache.MetaNamespaceKeyFunc)}
	return &kube.Client{Host: kube.WithDefaults(belay.Host{Caches: caches})}
}

// deletion counts how often it is sent.
func deletion(sent *int, answer error) engine.Write {
	return engine.Write{
		Action: belay.Action{Verb: "delete"}, Target: &unstructured.Unstructured{}, Confirm: engine.ByPreconditions,
		Do: func(ctx context.Context) error {
			if _, limited := ctx.Deadline(); !limited || kube.IsCached(ctx) {
				return errors.New("sent with no time limit, or on cached reads")
			}
			*sent++
			return answer
		},
	}
}

func TestAWriteIsSentOnlyOnceConfirmed(t *testing.T) {
	for name, tc := range map[string]struct {
		confirm func(context.Context) ([]belay.Blocker, error)
		dryRun  bool
		sent    int
	}{
		"confirmed":       {confirm: engine.ByPreconditions, sent: 1},
		"no confirmation": {},
		"changed":         {confirm: func(context.Context) ([]belay.Blocker, error) { return nil, kube.ErrChanged }},
		"blocked":         {confirm: func(context.Context) ([]belay.Blocker, error) { return waiting, nil }},
		"a dry run":       {confirm: engine.ByPreconditions, dryRun: true},
	} {
		var sent int
		write := deletion(&sent, nil)
		write.Confirm = tc.confirm
		progress, err := engine.NewWriter(newClient(), tc.dryRun).Write(ctx, write)
		if sent != tc.sent || progress.Done != (sent == 1) || (len(progress.Actions) == 1) != (sent == 1 || tc.dryRun) {
			t.Errorf("%s: sent %d times, with %+v and %v", name, sent, progress, err)
		}
	}
}

func TestARefusedWriteIsRepeatedOnlyAfterAPause(t *testing.T) {
	client, clock := newClient(), clocktesting.NewFakeClock(time.Now())
	client.Clock = clock
	writer, sent := engine.NewWriter(client, false), 0
	try := func(want int) time.Duration {
		t.Helper()
		progress, err := writer.Write(ctx, deletion(&sent, denial))
		if err != nil || progress.Done || progress.Blockers[0].Reason != belay.ReasonWebhookDenied || sent != want {
			t.Fatalf("got %+v, %v after %d requests, want %d", progress, err, sent, want)
		}
		return progress.RequeueAfter
	}
	first := try(1)
	try(1)
	clock.Step(first)
	if second := try(2); second != 2*first {
		t.Errorf("the pauses are %s and %s", first, second)
	}
}

func TestOnlyWaitingIsDecidedOnACache(t *testing.T) {
	client, sent := newClient(), 0
	for name, tc := range map[string]struct {
		step func(context.Context) (belay.Progress, error)
		live bool
	}{
		"waiting": {step: func(context.Context) (belay.Progress, error) { return belay.Progress{Blockers: waiting}, nil }},
		"done":    {live: true, step: func(context.Context) (belay.Progress, error) { return belay.Progress{Done: true}, nil }},
		"failing": {live: true, step: func(context.Context) (belay.Progress, error) { return belay.Progress{}, denial }},
		"a write whose error is dropped": {live: true, step: func(ctx context.Context) (belay.Progress, error) {
			_, _ = engine.NewWriter(client, false).Write(ctx, deletion(&sent, nil))
			return belay.Progress{}, nil
		}},
	} {
		var live bool
		_, err := engine.Step(ctx, client, func(ctx context.Context) (belay.Progress, error) {
			live = !kube.IsCached(ctx)
			return tc.step(ctx)
		})
		if live != tc.live || err != nil {
			t.Errorf("%s: it ended on live reads: %t, with %v", name, live, err)
		}
	}
	if sent != 1 {
		t.Errorf("the write was sent %d times", sent)
	}
}

func TestEveryErrorKeepsTheContract(t *testing.T) {
	down := errors.New("etcd is down")
	for name, tc := range map[string]struct {
		err, left error
		reasons   []belay.Reason
	}{
		"a lost race": {err: kube.Pods.Fail("patch", "ns", "p", apierrors.NewConflict(pods, "p", down))},
		"a denial":    {err: denial, reasons: []belay.Reason{belay.ReasonWebhookDenied}},
		"a policy's denial": {
			err:     kube.Pods.Fail("delete", "ns", "p", apierrors.NewForbidden(pods, "p", errors.New("ValidatingAdmissionPolicy 'a' with binding 'b' denied request"))),
			reasons: []belay.Reason{belay.ReasonWebhookDenied},
		},
		"a time limit":            {err: kube.Pods.Fail("get", "ns", "p", context.DeadlineExceeded), reasons: []belay.Reason{belay.ReasonStepTimedOut}},
		"an outage":               {err: down, left: down},
		"an outage with a denial": {err: errors.Join(denial, down, denial), left: down, reasons: []belay.Reason{belay.ReasonWebhookDenied}},
		"words around two errors": {err: fmt.Errorf("%w, after %w", down, context.Canceled), left: down},
	} {
		progress, err := engine.Step(ctx, newClient(), func(context.Context) (belay.Progress, error) { return belay.Progress{Done: true}, tc.err })
		var reasons []belay.Reason
		for _, blocker := range progress.Blockers {
			reasons = append(reasons, blocker.Reason)
		}
		if progress.Done || progress.RequeueAfter <= 0 || !errors.Is(err, tc.left) || !slices.Equal(reasons, tc.reasons) {
			t.Errorf("%s: got %+v, %v", name, progress, err)
		}
	}
}

func TestAReasonIsNewsWhenItAppears(t *testing.T) {
	var news engine.News[string]
	two := []belay.Blocker{waiting[0], {Reason: belay.ReasonPodRunning, Message: "another"}}
	if got := []int{len(news.Of("vm", two)), len(news.Of("vm", waiting)), len(news.Of("vm", nil)), len(news.Of("vm", two))}; !slices.Equal(got, []int{1, 0, 0, 1}) {
		t.Errorf("got %v", got)
	}
}
