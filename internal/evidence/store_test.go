package evidence

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/kubernetes/scheme"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/utils/clock"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/pulse"
)

var (
	ctx      = context.Background()
	observed = Record{State: Off, Strength: Observed, Method: "test"}
	assumed  = Record{State: Rebooted, Strength: Assumed, Method: "test"}
	word     = Attestation{Reason: "unplugged"}
)

func fixedPulse(beat pulse.State, err error) pulse.Func {
	return func(context.Context, *corev1.Node) (pulse.State, error) { return beat, err }
}

// hurried is a clock on which every sleep is over at once.
type hurried struct{ *clocktesting.FakeClock }

func (h hurried) NewTimer(d time.Duration) clock.Timer {
	defer h.Step(d)
	return h.FakeClock.NewTimer(d)
}

func storeWith(t *testing.T, objects ...runtime.Object) *Store {
	store, err := NewStore(belay.Host{Client: fake.NewSimpleDynamicClient(scheme.Scheme, objects...), Clock: hurried{clocktesting.NewFakeClock(lastRenewal)}}, Options{})
	if err != nil {
		t.Fatal(err)
	}
	return store
}

func TestWhatCountsAsEvidence(t *testing.T) {
	unreadable := fixedPulse(pulse.Unknown, errors.New("stale handle"))
	for name, tc := range map[string]struct {
		reading Record
		opts    Options
		counts  bool
	}{
		"observed":                       {observed, Options{}, true},
		"assumed":                        {assumed, Options{}, false},
		"assumed, and allowed":           {assumed, Options{AllowAssumed: true}, true},
		"heartbeat alive":                {observed, Options{Heartbeat: fixedPulse(pulse.Alive, nil)}, false},
		"heartbeat unwatched":            {observed, Options{Heartbeat: fixedPulse(pulse.Unknown, nil)}, false},
		"heartbeat silent":               {observed, Options{Heartbeat: fixedPulse(pulse.Silent, nil)}, true},
		"heartbeat unreadable":           {observed, Options{Heartbeat: unreadable}, true},
		"assumed, heartbeat unreadable":  {assumed, Options{AllowAssumed: true, Heartbeat: unreadable}, false},
		"assumed, node has no heartbeat": {assumed, Options{AllowAssumed: true, Heartbeat: fixedPulse(pulse.Unknown, ErrNotManaged)}, true},
	} {
		store := storeWith(t, silentNode())
		if _, err := store.Record(ctx, Target{Node: silentNode()}, tc.reading); err != nil {
			t.Fatal(err)
		}
		store.opts.AllowAssumed, store.opts.Heartbeat = tc.opts.AllowAssumed, tc.opts.Heartbeat
		if evidence, err := store.Evidence(ctx, "node-1"); err != nil || (evidence != nil) != tc.counts {
			t.Errorf("%s: got %v, %v", name, evidence, err)
		}
	}
}

func TestAHeartbeatOutlivesItsNode(t *testing.T) {
	store, deleted := storeWith(t), Attestation{Reason: "scrapped", NodeDeleted: true}
	if _, err := store.Attest(ctx, "node-1", deleted); err != nil {
		t.Fatal(err)
	}
	store.opts.Heartbeat = fixedPulse(pulse.Alive, nil)
	if evidence, err := store.Evidence(ctx, "node-1"); evidence != nil || err != nil {
		t.Errorf("got %v, %v", evidence, err)
	}
	if _, err := store.Attest(ctx, "node-1", deleted); !errors.Is(err, ErrAlive) {
		t.Errorf("got %v, want ErrAlive", err)
	}
}

func TestRefusedEvidence(t *testing.T) {
	ready, rebooted := silentNode(), silentNode()
	ready.Status.Conditions[0].Status, rebooted.Status.NodeInfo.BootID = corev1.ConditionTrue, "boot-2"
	squatter := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: DefaultNamespace, Name: "node-1"}}
	attest := func(word Attestation, objects ...runtime.Object) error {
		_, err := storeWith(t, objects...).Attest(ctx, "node-1", word)
		return err
	}
	record := func(reading Record, now *corev1.Node) error {
		_, err := storeWith(t, now).Record(ctx, Target{Node: silentNode()}, reading)
		return err
	}
	for want, err := range map[string]error{
		"is Ready":            attest(word, ready),
		"needs a reason":      attest(Attestation{Reason: " "}, silentNode()),
		"check the name":      attest(word),
		"but its Node exists": attest(Attestation{Reason: "scrapped", NodeDeleted: true}, silentNode()),
		"is not evidence":     attest(word, silentNode(), squatter),
		"has changed since":   record(observed, rebooted),
		"not one that has":    record(Record{State: "Stopping", Strength: Observed}, silentNode()),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAnUnreadyNodeThatRenewsItsLeaseCannotBeAttested(t *testing.T) {
	store := storeWith(t, readySince(corev1.ConditionFalse, -time.Hour))
	store.client.Client.(*fake.FakeDynamicClient).PrependReactor("get", "leases", func(clienttesting.Action) (bool, runtime.Object, error) {
		lease := nodeLease(40)
		lease.SetGroupVersionKind(coordinationv1.SchemeGroupVersion.WithKind("Lease"))
		lease.Spec.RenewTime = &metav1.MicroTime{Time: store.client.Clock.Now().Truncate(10 * time.Second)}
		content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(lease)
		return true, &unstructured.Unstructured{Object: content}, err
	})
	if _, err := store.Attest(ctx, "node-1", word); !errors.Is(err, ErrAlive) {
		t.Errorf("got %v, want ErrAlive", err)
	}
}
