package doccheck

import (
	"io/fs"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// matches returns the first group of each match, sorted and without repeats.
func matches(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	slices.Sort(found)
	return slices.Compact(found)
}

// source joins the files that match the patterns, but for tests.
func source(t *testing.T, patterns ...string) string {
	var text strings.Builder
	for _, pattern := range patterns {
		names, _ := fs.Glob(repository, pattern)
		for _, name := range names {
			if !strings.HasSuffix(name, "_test.go") {
				text.WriteString(read(t, name))
			}
		}
	}
	return text.String()
}

// manual joins the pages that describe today's code.
func manual(t *testing.T) string {
	return strings.Replace(source(t, "README.md", "docs/*.md"), read(t, "docs/names.md"), "", 1)
}

func TestReferenceHasExactlyWhatTheCodeHas(t *testing.T) {
	for what, c := range map[string]struct{ listed, declared []string }{
		"metrics, spans and attributes": {
			matches("`(belay\\.[a-z_.]+)`", read(t, "docs/telemetry.md")),
			matches(`"(belay\.[a-z_.]+)"`, source(t, "internal/telemetry/*.go", "cancellation/*.go")),
		},
		"Events": {
			matches("`(Token\\w+)`", read(t, "docs/telemetry.md")),
			matches(`EventType\w+, "(\w+)"`, source(t, "cancellation/*.go")),
		},
		"keys of a Lease": {
			matches("`…/([a-z-]+)`", read(t, "docs/lease-format.md")),
			matches(`(?:prefix \+ "|"cancellation\.harvesterhci\.io/)([a-z-]+)"`, source(t, "cancellation/format.go", "internal/leaselock/*.go")),
		},
		"alerts": {
			matches(`(?m)^### (\w+)$`, read(t, runbook)),
			matches(`- alert: (\w+)`, read(t, "examples/manifests/monitoring/alerts.yaml")),
		},
		"admission policies": {
			matches("`(belay-[a-z]+-[a-z-]+)`", read(t, "docs/enforcement.md")),
			matches(`kind: ValidatingAdmissionPolicy\nmetadata:\n  name: (\S+)`, source(t, "examples/manifests/policies/*.yaml", "examples/manifests/policies/*/*.yaml")),
		},
	} {
		if len(c.declared) == 0 || !slices.Equal(c.listed, c.declared) {
			t.Errorf("the manual's %s are\n%v, and the code's are\n%v", what, c.listed, c.declared)
		}
	}
}

// The programs' own tests parse whole command lines.
func TestFlagsThatTheManualNamesExist(t *testing.T) {
	declared := matches(`\.\w*Var\w*\([^"\n]*"([a-z-]+)"`, source(t, "examples/cmd/*/*.go"))
	for _, operation := range matches(`(?m)^\t\{"([a-z-]+)", `, source(t, "examples/internal/operations/*.go")) {
		declared = append(declared, operation+"-timeout")
	}
	for _, name := range matches("`--([a-z-]+)`", manual(t)) {
		if name != "help" && !slices.Contains(declared, name) {
			t.Errorf("neither program has the flag --%s", name)
		}
	}
}

func TestTheREADMELinksToEveryPage(t *testing.T) {
	pages, _ := fs.Glob(repository, "docs/*.md")
	if linked := matches(`\]\((docs/[^)#]+)`, read(t, "README.md")); !slices.Equal(linked, pages) {
		t.Errorf("it links to\n%v, and the pages are\n%v", linked, pages)
	}
}

func TestPagesThatTheCodeNamesExist(t *testing.T) {
	for _, name := range slices.Concat(files(t, ".go"), files(t, ".yaml"), files(t, ".txt"), []string{"Makefile"}) {
		if strings.HasPrefix(name, "internal/testsupport/doccheck/") {
			continue
		}
		for _, target := range matches(`\b(docs/[a-z-]+\.md(?:#[a-z-]+)?)`, read(t, name)) {
			page, anchor, _ := strings.Cut(target, "#")
			if _, err := fs.Stat(repository, page); err != nil || (anchor != "" && !slices.Contains(anchors(t, page), anchor)) {
				t.Errorf("%s: there is no %s", name, target)
			}
		}
	}
}
