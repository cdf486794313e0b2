package explain

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/belay-k8s/belay"
)

// cause is one reason why something waits.
type cause struct {
	belay.Blocker
	depth depth
	// since is when the wait began, or zero if nothing in the cluster says.
	since time.Time
}

// depth says how much a cause explains. A deeper one accounts for the others.
type depth int

const (
	// waiting is a step that takes seconds, and has not been taken.
	waiting depth = iota
	// symptom is an error that may come from a lower layer.
	symptom
	// working is work that may take hours, such as a rebuild. It is never a finding.
	working
	// fault does not end by itself.
	fault
	// nodeDown accounts for whatever else is wrong on that node.
	nodeDown
)

// How long something may last, in multiples of Options.After.
const (
	// A step that reports no error includes pulling an image, and a guest's shutdown.
	waitingFactor = 5
	// Long work reports its progress far more often.
	workingFactor = 30
)

// busy is work under way that needs no mention.
var busy = []cause{{depth: working}}

func because(d depth, reason belay.Reason, object belay.Ref, message, remedy string) []cause {
	return []cause{{Blocker: belay.Blocker{Reason: reason, Object: object, Message: message, Remedy: remedy}, depth: d}}
}

// stalled is the cause of last resort. Its message says what is absent.
func stalled(object belay.Ref, absent, remedy string) []cause {
	return because(waiting, ReasonNoProgress, object, absent, remedy)
}

func causesOf(d depth, blockers ...belay.Blocker) []cause {
	causes := make([]cause, len(blockers))
	for i, blocker := range blockers {
		causes[i] = cause{Blocker: blocker, depth: d}
	}
	return causes
}

// dated gives a time to the causes that have none.
func dated(since time.Time, causes []cause) []cause {
	causes = slices.Clone(causes)
	for i := range causes {
		if causes[i].since.IsZero() {
			causes[i].since = since
		}
	}
	return causes
}

// first returns the first list that is not empty.
func first(lists ...[]cause) []cause {
	for _, causes := range lists {
		if len(causes) > 0 {
			return causes
		}
	}
	return nil
}

// deepest drops the symptoms of one wait.
func deepest(lists ...[]cause) []cause {
	causes, most := slices.Concat(lists...), waiting
	for _, c := range causes {
		most = max(most, c.depth)
	}
	return slices.DeleteFunc(causes, func(c cause) bool { return c.depth < most })
}

func faults(causes []cause) []cause {
	return slices.DeleteFunc(slices.Clone(causes), func(c cause) bool { return c.depth < fault })
}

func (s *snapshot) lasted(since time.Time, factor int) bool {
	return !since.IsZero() && s.now.Sub(since) >= time.Duration(factor)*s.opts.After
}

// overdue reports whether a cause is a finding. An error of unknown age is one, and a
// wait of unknown age is not.
func (s *snapshot) overdue(c cause) bool {
	switch c.depth {
	case waiting:
		return s.lasted(c.since, waitingFactor)
	case working:
		return false
	}
	return c.depth == nodeDown || c.since.IsZero() || s.lasted(c.since, 1)
}

// isWait reports whether a remedy is to let time pass.
func isWait(b belay.Blocker) bool { return strings.HasPrefix(b.Remedy, "Wait") }

var patience = regexp.MustCompile(`^(Wait[^.;]*[.;] )?(If it lasts, )?`)

// afterWaiting drops the advice to wait from a remedy, once waiting has not helped.
func afterWaiting(remedy string) string {
	rest := patience.ReplaceAllString(remedy, "")
	if rest == remedy || rest == "" {
		return remedy
	}
	return strings.ToUpper(rest[:1]) + rest[1:]
}

// redirect points each remedy that says to wait at the fault that makes it futile.
func redirect(blockers []belay.Blocker, causes []cause) {
	causes = faults(causes)
	for i, b := range blockers {
		if len(causes) > 0 && isWait(b) {
			blockers[i].Remedy = fmt.Sprintf("Clear %s on %s first.", causes[0].Reason, causes[0].Object)
		}
	}
}

func latest(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }

// earliest passes over zero times.
func earliest(times ...time.Time) (least time.Time) {
	for _, t := range times {
		if least.IsZero() || !t.IsZero() && t.Before(least) {
			least = t
		}
	}
	return least
}

// kubectl spells a command on a namespaced object.
func kubectl(namespace, format string, args ...any) string {
	return "`kubectl -n " + namespace + " " + fmt.Sprintf(format, args...) + "`"
}

// plugin spells a command of belay's own on a namespaced object.
func plugin(verb, kind, namespace, name string) string {
	return fmt.Sprintf("`kubectl belay %s %s/%s -n %s`", verb, kind, name, namespace)
}
