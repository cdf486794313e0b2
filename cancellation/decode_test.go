package cancellation

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
)

var (
	goldenNames = []string{"active", "committed", "cancelled", "settled", "minimal"}
	goldenNow   = time.Date(2030, time.January, 1, 0, 3, 0, 0, time.UTC)
	oddValues   = []string{
		"", " ", "null", "{}", "[]", "[null]", "[{}]", "true", "false", "0", "2", "1e999", "\xff", "保守\n\x1b[31m", strings.Repeat("[", 20000),
		"Active", "canceled", " COMMITTED ", "Unknown", "OutOfTouch", "Lapsed",
		"0001-01-01T00:00:00Z", "0000-01-01T00:00:00+23:59", "9999-12-31T23:59:59.999999999-23:59", "2030-01-01T00:00:00Z",
		`{"stage":-1}`, `{"stage":9223372036854775808}`, `{"uid":7}`, `[{"object":"a/b/c d","participant":"nobody"}]`,
	}
)

// checkDecode holds a Lease of any content to what the rest of the package relies
// on. It reports whether the Lease was understood.
func checkDecode(lease *coordinationv1.Lease) (understood bool, _ error) {
	untouched := lease.DeepCopy()
	token, err := decode(lease, defaultNamePrefix)
	var invalid *invalidError
	switch {
	case !reflect.DeepEqual(lease, untouched):
		return false, errors.New("decoding changed the Lease")
	case errors.As(err, &invalid):
		if text := err.Error(); invalid.Object.Name != lease.Name || len(text) > 1024 || strings.ContainsAny(text, "\n\x1b") {
			return false, fmt.Errorf("the error is not one short line about the Lease: %q", text)
		}
		return false, nil
	case err != nil:
		return false, err
	case !slices.Contains([]State{Active, Cancelled, Committed}, token.State), token.State == Active && token.Settled(),
		token.Window <= 0, defaultNamePrefix+string(token.Subject.UID) != lease.Name,
		(token.State == Cancelled) != token.Cause.Kind.recordable(), token.Cause.Local:
		return true, fmt.Errorf("an impossible token: %+v", token)
	}

	report := &Report{Participant: Participant{Name: "compute"}, Blockers: []belay.Blocker{{Reason: belay.ReasonPodRunning}}}
	for name, edit := range map[string]func(*record) error{
		"update": func(r *record) error { return r.apply(Change{Renew: true, Timeout: time.Hour, Report: report}) },
		"cancel": func(r *record) error { r.cancelIfActive(Cause{Kind: CauseRequested}); return nil },
		"settle": func(r *record) error { r.settle(Completed, ""); return nil },
	} {
		r := &record{lease: lease.DeepCopy(), token: token, now: goldenNow}
		r.resolve()
		if err := edit(r); err != nil {
			return true, fmt.Errorf("%s: %w", name, err)
		}
		after, err := decode(r.lease, defaultNamePrefix)
		switch {
		case err != nil:
			return true, fmt.Errorf("%s left it unreadable: %w", name, err)
		case token.State != Active && after.State != token.State, name != "update" && after.State == Active:
			return true, fmt.Errorf("%s took it from %s to %s", name, token.State, after.State)
		case handEdited(r.lease, after) || after.pending(goldenNow) != "":
			return true, fmt.Errorf("%s left something to record, which Run would try for ever: %+v", name, after)
		}
	}
	return true, nil
}

func mutate(random *rand.Rand, lease *coordinationv1.Lease, keys []string) {
	key := keys[random.IntN(len(keys))]
	switch value := []byte(lease.Annotations[key]); random.IntN(10) {
	case 0:
		delete(lease.Annotations, key)
	case 1:
		lease.Annotations[key] = string(value[:random.IntN(len(value)+1)])
	case 2, 3:
		if len(value) > 0 {
			value[random.IntN(len(value))] = byte(random.IntN(128))
			lease.Annotations[key] = string(value)
		}
	case 4:
		times := []*metav1.MicroTime{nil, {}, {Time: goldenNow.AddDate(-500, 0, 0)}, {Time: goldenNow.AddDate(5000, 0, 0)}}
		*[]**metav1.MicroTime{&lease.Spec.AcquireTime, &lease.Spec.RenewTime}[random.IntN(2)] = times[random.IntN(len(times))]
	case 5:
		lease.Spec.LeaseDurationSeconds = []*int32{nil, ptr.To[int32](-1), ptr.To[int32](1), ptr.To[int32](math.MaxInt32)}[random.IntN(4)]
	case 6:
		lease.DeletionTimestamp = &metav1.Time{Time: goldenNow}
	default:
		lease.Annotations[key] = oddValues[random.IntN(len(oddValues))]
	}
}

func TestDecodeSurvivesMutations(t *testing.T) {
	var goldens []*coordinationv1.Lease
	var keys []string
	for _, name := range goldenNames {
		goldens = append(goldens, Golden(t, name))
		for key := range Golden(t, name).Annotations {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	keys = slices.Compact(keys)

	const seeds = 5000
	read := 0
	for seed := range uint64(seeds) {
		random := rand.New(rand.NewPCG(seed, 0))
		lease := goldens[random.IntN(len(goldens))].DeepCopy()
		for range 1 + random.IntN(3) {
			mutate(random, lease, keys)
		}
		understood, err := checkDecode(lease)
		if err != nil {
			t.Fatalf("seed %d: %v\n%.2000s", seed, err, toJSON(lease))
		}
		if understood {
			read++
		}
	}
	if read < seeds/5 || read > seeds*4/5 {
		t.Errorf("%d of %d were understood, so one side was hardly tried", read, seeds)
	}
}

// FuzzDecode explores further than the seeded test: go test -fuzz Decode.
func FuzzDecode(f *testing.F) {
	var goldens []*coordinationv1.Lease
	for i, name := range goldenNames {
		goldens = append(goldens, Golden(f, name))
		for key, value := range goldens[i].Annotations {
			f.Add(uint8(i), key, value)
		}
	}
	f.Fuzz(func(t *testing.T, golden uint8, key, value string) {
		lease := goldens[int(golden)%len(goldens)].DeepCopy()
		lease.Annotations[key] = value
		if strings.HasPrefix(key, participantPrefix) && validateName("participant", strings.TrimPrefix(key, participantPrefix)) != nil {
			t.Skip("the API server refuses such a key")
		}
		if _, err := checkDecode(lease); err != nil {
			t.Fatal(err)
		}
	})
}
