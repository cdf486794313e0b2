package kubevirt

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var (
	writeLine = regexp.MustCompile(`^[-+][\d.]+\t(?:standin-)?(\S+)\t(vm|vmi|vmim|pod|va|node) (\S+)\t(.*)`)
	stateLine = regexp.MustCompile(`^#   (\w+) (\S+): (.*)`)
	field     = regexp.MustCompile(`([\w.]+)=(?:<uid of (\S+)>|(\S*))`)
)

// recorded returns the folder of KubeVirt's recordings, or "".
func recorded() string {
	if upstream := os.Getenv("BELAY_UPSTREAM"); upstream != "" {
		return filepath.Join(upstream, "observed/kubevirt")
	}
	return ""
}

// recording reads a timeline. Of the VM's two disks it follows the root.
func recording(t *testing.T, timeline string) run {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(recorded(), "timelines", timeline+".tsv"))
	if err != nil {
		t.Fatal(err)
	}
	// The source's pod is older than the timeline, so it is the one never created.
	seen := numbers{"pod": {"source"}, "vmi": {"vm1"}}
	subject := func(kind, name string) string {
		switch {
		case kind == "vm":
			return kind
		case kind == "node":
			return name
		case kind == "va":
			return strings.Replace(name, "root", kind, 1)
		case kind == "pod" && !strings.Contains(string(text), name+"\tCREATED"):
			name = "source"
		}
		return seen.of(kind, name)
	}
	wordsOf := func(kind, fields string) []string {
		values := map[string]string{}
		for _, m := range field.FindAllStringSubmatch(fields, -1) {
			if values[m[1]] = strings.TrimSuffix(m[3], "(removed)"); m[2] != "" {
				values[m[1]] = seen.of("vmim", m[2])
			}
		}
		return words(kind, func(t term) (string, bool) { value, ok := values[t.recorded]; return value, ok })
	}

	r := run{end: map[string][]string{}}
	for line := range strings.Lines(string(text)) {
		if m := writeLine.FindStringSubmatch(line); m != nil {
			c := append(change{subject(m[2], m[3])}, wordsOf(m[2], m[4])...)
			if event, _, _ := strings.Cut(m[4], " "); event == "CREATED" || event == "GONE" {
				c = change{c[0], event}
			}
			r.history = append(r.history, append(c, "by="+m[1]))
		} else if m := stateLine.FindStringSubmatch(line); m != nil && !strings.HasPrefix(m[2], "data@") {
			r.end[subject(m[1], m[2])] = wordsOf(m[1], m[3])
		}
	}
	return r
}
