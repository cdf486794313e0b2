// Package manual gives tests the commands that the manual shows.
package manual

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/internal/testbed/checkout"
)

var fenced = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```")

func path(t *testing.T, name string) string {
	t.Helper()
	found, err := checkout.Path(name)
	if err != nil {
		t.Fatal(err)
	}
	return found
}

// Read returns the page docs/NAME.md.
func Read(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(path(t, "docs/"+name+".md"))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// Section is what a page shows under one heading.
type Section struct {
	// Script is its sh blocks, and Output its text blocks.
	Script, Output string
}

// Sections returns those of a page that have a script, by heading.
func Sections(t *testing.T, name string) map[string]Section {
	t.Helper()
	sections := map[string]Section{}
	for _, part := range strings.Split(Read(t, name), "\n## ") {
		blocks := map[string]string{}
		for _, block := range fenced.FindAllStringSubmatch(part, -1) {
			blocks[block[1]] += block[2]
		}
		if heading, _, _ := strings.Cut(part, "\n"); blocks["sh"] != "" {
			sections[heading] = Section{Script: blocks["sh"], Output: blocks["text"]}
		}
	}
	return sections
}

// Commands returns the arguments of each call of a program, in a block or in a
// sentence of any page. The program is a regular expression.
func Commands(t *testing.T, program string) (commands [][]string) {
	t.Helper()
	call := regexp.MustCompile("(?m)(?:^|^\\$ |`)(?:bin/)?(?:" + program + ") ([^`#\n]+)")
	argument := regexp.MustCompile(`"[^"]*"|\S+`)
	pages, _ := filepath.Glob(filepath.Join(path(t, "docs"), "*.md"))
	for _, page := range pages {
		text := strings.ReplaceAll(Read(t, strings.TrimSuffix(filepath.Base(page), ".md")), "\\\n", "")
		for _, match := range call.FindAllStringSubmatch(text, -1) {
			commands = append(commands, argument.FindAllString(match[1], -1))
		}
	}
	if len(commands) == 0 {
		t.Fatalf("the manual never calls %s", program)
	}
	return commands
}
