package tokencontract

import (
	"context"
	"errors"
	"fmt"
	"math"
	"reflect"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
)

func report(name string, blockers ...belay.Blocker) cancellation.Change {
	return cancellation.Change{Report: &cancellation.Report{Participant: cancellation.Participant{Name: name}, Blockers: blockers}}
}

func podBlocker(name, message string) belay.Blocker {
	return belay.Blocker{Reason: belay.ReasonPodRunning, Object: kube.Pods.Ref("default", name), Message: message, Remedy: message}
}

func (s *scene) wantError(err error, parts ...string) {
	s.Helper()
	for _, part := range parts {
		s.want(err != nil && strings.Contains(err.Error(), part), "got the error %v, want one with %q", err, part)
	}
}

// warnings records the Events about tokens that cannot be used.
type warnings struct {
	mu        sync.Mutex
	bySubject map[types.UID][]string
}

// Event is for belay.Host.Events.
func (w *warnings) Event(object runtime.Object, eventType, reason, message string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if subject, ok := object.(*corev1.ObjectReference); ok && eventType == corev1.EventTypeWarning && reason == "TokenInvalid" {
		w.bySubject[subject.UID] = append(w.bySubject[subject.UID], message)
	}
}

func (w *warnings) on(subject types.UID) []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.bySubject[subject]
}

// recordWarnings applies to the managers that are made after it.
func (s *scene) recordWarnings() *warnings {
	w := &warnings{bySubject: map[types.UID][]string{}}
	s.Host.Events = w
	return w
}

var recordCases = map[string]func(*scene){
	"opening is idempotent": func(s *scene) {
		m := s.cli("owner", defaults)
		_, err := m.Get(s.ctx, "a")
		s.want(errors.Is(err, cancellation.ErrNotFound), "got %v", err)
		_, err = m.Cancel(s.ctx, "a", cancellation.CauseRequested, "")
		s.want(errors.Is(err, cancellation.ErrNotFound), "got %v", err)
		first := s.open(m, "a", window(90500*time.Millisecond), func(spec *cancellation.Spec) { spec.Labels = map[string]string{"example.com/job": "a"} })
		second := s.open(m, "a", window(time.Hour))
		s.want(reflect.DeepEqual(first, second), "opened %+v, then %+v", first, second)
		found := must(s.Leases.List(s.ctx, metav1.ListOptions{LabelSelector: "example.com/job"})).Items
		s.want(len(found) == 1 && *found[0].Spec.HolderIdentity == "job-a" && *found[0].Spec.LeaseDurationSeconds == 91, "found %v", found)
	},

	"tokens are found by a name that was reused": func(s *scene) {
		cli, running := s.cli("cli", defaults), s.process("owner", defaults)
		sameName := func(spec *cancellation.Spec) { spec.Subject.Name = "nightly" }
		s.open(running, "new", sameName)
		subject := s.open(running, "old", sameName).Subject.Ref()
		s.open(running, "other")
		s.age("old", time.Minute)
		s.ok(running.Resolve(s.ctx, "old"))
		for _, m := range []*cancellation.Manager{cli, running} {
			found := must(m.Find(s.ctx, subject))
			s.want(len(found) == 2 && found[0].Subject.UID == "old" && found[1].Subject.UID == "new", "found %+v", found)
		}
	},

	"each participant has its own blockers, and no change is no write": func(s *scene) {
		m := s.process("owner", defaults)
		s.open(m, "a")
		one, two := podBlocker("one", "It runs."), podBlocker("two", "It runs.")
		s.ok(m.Update(s.ctx, "a", report("storage", two, one)))
		change := report("compute", one)
		change.Facts = map[string]string{"node": "node-1"}
		token := s.ok(m.Update(s.ctx, "a", change))
		s.want(reflect.DeepEqual(token.Blockers, []belay.Blocker{one, two}) && token.Facts["node"] == "node-1", "token %+v", token)

		version := s.lease(leaseName("a")).ResourceVersion
		s.ok(m.Update(s.ctx, "a", change))
		s.ok(m.Update(s.ctx, "a", report("storage", two, one)))
		s.want(s.lease(leaseName("a")).ResourceVersion == version, "an update that changed nothing was written")

		token = s.ok(m.Update(s.ctx, "a", report("storage")))
		s.want(reflect.DeepEqual(token.Blockers, []belay.Blocker{one}), "blockers %v", token.Blockers)
		s.ok(m.Settle(s.ctx, "a", cancellation.Aborted, ""))
		token = s.ok(m.Update(s.ctx, "a", report("storage", two)))
		s.want(len(token.Blockers) == 0, "a settled token has the blockers %v", token.Blockers)
	},

	"what we do not know survives our writes": func(s *scene) {
		m := s.process("owner", defaults)
		s.open(m, "a")
		s.edit("a", func(l *coordinationv1.Lease) {
			l.Annotations[key+"future"], l.Labels["team"] = "kept", "kept"
			l.Finalizers = append(l.Finalizers, "example.com/kept")
		})
		s.cancel(m, "a")
		s.ok(m.Settle(s.ctx, "a", cancellation.Aborted, ""))
		l := s.lease(leaseName("a"))
		s.want(l.Annotations[key+"future"] == "kept" && l.Labels["team"] == "kept" && reflect.DeepEqual(l.Finalizers, []string{"example.com/kept"}), "the Lease is %v", l)
	},

	"a malformed Lease is left alone, named, and holds up no other": func(s *scene) {
		cli := s.cli("cli", defaults)
		damage := map[types.UID][2]string{"newer": {"version", "2"}, "garbled": {"opened", "yesterday"}, "odd": {"state", "Paused"}}
		versions := map[types.UID]string{}
		for uid, annotation := range damage {
			s.open(cli, uid)
			s.age(uid, time.Hour)
			s.annotate(uid, annotation[0], annotation[1])
			versions[uid] = s.lease(leaseName(uid)).ResourceVersion
		}
		s.open(cli, "good", childOf("garbled"))
		s.age("good", time.Hour)
		m := s.process("owner", defaults)
		s.await("the good token to lapse", func() bool { return m.Check("good") == cancellation.Cancelled })
		tokens, listErr := m.List(s.ctx)
		s.want(len(tokens) == 1, "listed %+v", tokens)
		for uid, annotation := range damage {
			_, err := m.Cancel(s.ctx, uid, cancellation.CauseRequested, "")
			s.wantError(err, leaseName(uid), key+annotation[0], annotation[1])
			s.wantError(listErr, leaseName(uid))
			blocker, _ := kube.BlockerFor(err)
			s.want(blocker.Reason == belay.ReasonInvalidInput, "blocker %v", blocker)
			s.want(m.Check(uid) == cancellation.Unknown, "Check(%s) = %s", uid, m.Check(uid))
			s.want(s.lease(leaseName(uid)).ResourceVersion == versions[uid], "%s was written", uid)
		}
	},

	"a Lease that cannot be used is a warning on its subject, with a remedy": func(s *scene) {
		events := s.recordWarnings()
		m := s.cli("owner", defaults)
		remedies := map[types.UID]string{"garbled": "edit lease", "newer": "later release", "taken": "delete lease", "bloated": "not belay's", "crowded": "Remove a participant"}
		for _, uid := range []types.UID{"garbled", "newer", "bloated", "crowded"} {
			s.open(m, uid)
		}
		s.annotate("garbled", "blockers", "[")
		s.annotate("newer", "version", "2")
		must(s.Leases.Create(s.ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: leaseName("taken")}}, metav1.CreateOptions{}))
		s.edit("bloated", func(l *coordinationv1.Lease) {
			room := 256<<10 - len("padding")
			for name, value := range l.Annotations {
				room -= len(name) + len(value)
			}
			l.Annotations["padding"] = strings.Repeat("x", room)
		})
		for i := range 16 {
			s.ok(m.Update(s.ctx, "crowded", report(fmt.Sprint("p", i))))
		}
		for uid, remedy := range remedies {
			for range 2 {
				_, err := m.Resolve(context.WithValue(s.ctx, leases.SubjectKey{}, spec(uid).Subject), uid)
				if err == nil {
					_, err = m.Update(s.ctx, uid, report("owner"))
				}
				s.wantError(err, leaseName(uid), remedy)
				blocker, _ := kube.BlockerFor(err)
				s.want(blocker.Object.Name == leaseName(uid) && strings.Contains(blocker.Remedy, remedy), "blocker %+v", blocker)
			}
			got := events.on(uid)
			s.want(len(got) == 1 && strings.Contains(got[0], leaseName(uid)) && strings.Contains(got[0], remedy), "%s has the warnings %q", uid, got)
		}
	},

	"a running manager warns of damage unasked, and puts a label back": func(s *scene) {
		events := s.recordWarnings()
		m := s.process("owner", defaults)
		s.open(m, "garbled")
		s.open(m, "unlabelled")
		s.annotate("garbled", "subject", "{")
		s.edit("unlabelled", func(l *coordinationv1.Lease) { l.Labels = nil })
		s.await("the warnings", func() bool { return len(events.on("garbled")) == 1 && len(events.on("unlabelled")) == 1 })
		s.await("the token to be back", func() bool { return m.Check("unlabelled") == cancellation.Active })
	},

	"a token that has lost its label can be cancelled": func(s *scene) {
		m := s.cli("cli", defaults)
		s.open(m, "a")
		s.edit("a", func(l *coordinationv1.Lease) { l.Labels = nil })
		s.cancel(m, "a")
		s.wantCause(must(m.List(s.ctx))[0], cancellation.CauseRequested)
	},

	"long names and any text work": func(s *scene) {
		m := s.cli("owner", defaults)
		name, uid := strings.Repeat("n", 253), types.UID(strings.Repeat("u", 253-len(leaseName(""))))
		token := s.open(m, uid, window(math.MaxInt32*time.Second), func(spec *cancellation.Spec) { spec.Subject.Name = name })
		s.want(token.Subject.Name == name && token.Window == math.MaxInt32*time.Second, "token %+v", token)
		const reason = "保守のため\nصيانة \"now\"\t<\x00\x1b[31m> 🚧"
		s.ok(m.Cancel(s.ctx, uid, cancellation.CauseRequested, reason))
		cause := s.ok(m.Get(s.ctx, uid)).Cause
		s.want(cause.Reason == reason && !strings.ContainsAny(cause.Error(), "\n\x1b"), "cause %+v", cause)

		s.open(m, "b")
		cut := s.ok(m.Cancel(s.ctx, "b", cancellation.CauseRequested, "\xff"+strings.Repeat("語", 1<<20))).Cause.Reason
		s.want(len(cut) <= 1024 && utf8.ValidString(cut) && strings.HasSuffix(cut, "語…"), "the reason was cut to %q", cut)
	},

	"what cannot be stored is refused": func(s *scene) {
		m := s.cli("owner", defaults)
		for want, adjust := range map[string]func(*cancellation.Spec){
			"2147483647 seconds": window((math.MaxInt32 + 1) * time.Second),
			"negative":           timeout(-time.Second),
			"UID is empty":       func(spec *cancellation.Spec) { spec.Subject.UID = "" },
			"253":                func(spec *cancellation.Spec) { spec.Subject.UID = types.UID(strings.Repeat("u", 253)) },
			`label "a b"`:        func(spec *cancellation.Spec) { spec.Labels = map[string]string{"a b": ""} },
			`fact "a/b"`:         func(spec *cancellation.Spec) { spec.Facts = map[string]string{"a/b": "c"} },
			"over the limit": func(spec *cancellation.Spec) {
				spec.Facts = map[string]string{"a": strings.Repeat("b", (32 << 10))}
			},
			`participant ""`:   func(spec *cancellation.Spec) { spec.Participants = make([]cancellation.Participant, 1) },
			"its own ancestor": childOf("a"),
			"Not A UID":        childOf("Not A UID"),
		} {
			wanted := spec("a")
			adjust(&wanted)
			_, err := m.Open(s.ctx, wanted)
			s.wantError(err, want)
		}
		s.want(len(must(m.List(s.ctx))) == 0, "a refused token was stored")
	},

	"a token filled to every limit can still be cancelled": func(s *scene) {
		m := s.cli("owner", defaults)
		s.open(m, "a", func(spec *cancellation.Spec) {
			spec.Facts = map[string]string{"a": strings.Repeat("b", (32<<10)-1)}
		})
		var blockers []belay.Blocker
		for i := range 100 {
			blockers = append(blockers, podBlocker(fmt.Sprint(i), strings.Repeat("<", 300)))
		}
		for i := range 16 {
			s.ok(m.Update(s.ctx, "a", report(fmt.Sprint("p", i), blockers...)))
		}
		_, err := m.Update(s.ctx, "a", report("extra"))
		s.wantError(err, `no room for participant "extra"`)
		kept := s.cancel(m, "a").Participants[0].Blockers
		s.want(strings.HasSuffix(kept[len(kept)-1].Message, fmt.Sprintf("(%d more blockers are not shown.)", 100-len(kept))), "kept %v", kept)
	},
}
