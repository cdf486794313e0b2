package kubevirt

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// term is a field that the replays follow: its name in a recording, its path in
// the journal, and the word for it. A word that ends in "=" takes the value, and
// a field that is removed reads as "-" and the word.
type term struct{ kinds, recorded, path, word string }

var terms = []term{
	{"vm", "printableStatus", "status.printableStatus", "="},
	{"vmi vmim pod", "phase", "status.phase", "="},
	{"vmi", "nodeName", "status.nodeName", "="},
	{"pod", "nodeName", "spec.nodeName", "="},
	{"vmi vmim pod va", "deletionTimestamp", "metadata.deletionTimestamp", "deleting"},
	{"vmim", "finalizers", "metadata.finalizers", "finalizer"},
	{"vmim", "cond.migrationAbortRequested", "status.conditions.migrationAbortRequested.status", "abortRequested"},
	{"vmi", "evacuationNodeName", "status.evacuationNodeName", "marked"},
	{"vmi", "label.migrationTargetNodeName", "metadata.labels.kubevirt.io/migrationTargetNodeName", "targetLabel"},
	{"vmi vmim", "migrationState.migrationUid", "status.migrationState.migrationUid", "state="},
	{"vmi", "migrationState.targetDirectMigrationNodePorts", "status.migrationState.targetDirectMigrationNodePorts.40001", "ports"},
	{"vmi", "migrationState.startTimestamp", "status.migrationState.startTimestamp", "started"},
	{"vmi", "migrationState.abortRequested", "status.migrationState.abortRequested", "abortRequested"},
	{"vmi", "migrationState.abortStatus", "status.migrationState.abortStatus", "abort="},
	{"vmi", "migrationState.endTimestamp", "status.migrationState.endTimestamp", "ended"},
	{"vmi", "migrationState.failed", "status.migrationState.failed", "failed"},
	{"vmi", "migrationState.completed", "status.migrationState.completed", "completed"},
	{"va", "attached", "status.attached", "attached"},
	{"node", "schedulableLabel", "metadata.labels.kubevirt.io/schedulable", "schedulable"},
}

// words renders the fields of an object of a kind, which value looks up.
func words(kind string, value func(term) (string, bool)) []string {
	var found []string
	for _, t := range terms {
		text, ok := value(t)
		switch {
		case !ok || !slices.Contains(strings.Fields(t.kinds), kind):
		case text == "" || text == "false":
			found = append(found, "-"+strings.TrimSuffix(t.word, "="))
		case strings.HasSuffix(t.word, "="):
			found = append(found, strings.TrimPrefix(t.word+text, "="))
		default:
			found = append(found, t.word)
		}
	}
	return found
}

// change is one write: its subject, then its words, then "by=" and its author.
// VMIs, migrations and pods are numbered as they appear: pod1 is the source.
type change []string

func (c change) matches(pattern string) bool {
	want := strings.Fields(pattern)
	return c[0] == want[0] && !slices.ContainsFunc(want[1:], func(word string) bool { return !slices.Contains(c[1:], word) })
}

// run is a recording, or a replay.
type run struct {
	history []change
	// end holds the words of each object that is left.
	end map[string][]string
}

// inOrder looks for changes, separated by ">", each later than the one before.
func (r run) inOrder(order string) error {
	rest, after := r.history, "the start"
	for pattern := range strings.SplitSeq(order, ">") {
		i := slices.IndexFunc(rest, func(c change) bool { return c.matches(pattern) })
		if i < 0 {
			return fmt.Errorf("no %q after %q", strings.TrimSpace(pattern), after)
		}
		rest, after = rest[i+1:], strings.TrimSpace(pattern)
	}
	return nil
}

// endsAs compares everything that is left, but for one subject, with a list that
// is separated by ";".
func (r run) endsAs(list, except string) error {
	var got, want []string
	for _, subject := range slices.Sorted(maps.Keys(r.end)) {
		if subject != except {
			got = append(got, describe(subject, r.end[subject]))
		}
	}
	for item := range strings.SplitSeq(list, ";") {
		fields := strings.Fields(item)
		want = append(want, describe(fields[0], fields[1:]))
	}
	slices.Sort(got)
	if slices.Sort(want); !slices.Equal(got, want) {
		return fmt.Errorf("it ends\n\t%s\nwant\n\t%s", strings.Join(got, "; "), strings.Join(want, "; "))
	}
	return nil
}

func describe(subject string, words []string) string {
	return strings.Join(append([]string{subject}, slices.Sorted(slices.Values(words))...), " ")
}

// numbers names objects after their kind and the order of their appearance.
type numbers map[string][]string

func (n numbers) of(kind, id string) string {
	if !slices.Contains(n[kind], id) {
		n[kind] = append(n[kind], id)
	}
	return fmt.Sprint(kind, slices.Index(n[kind], id)+1)
}
