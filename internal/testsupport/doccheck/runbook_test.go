package doccheck

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

const runbook = "docs/runbook.md"

// declaredReasons returns a file that declares each belay.Reason, by its value.
func declaredReasons(t *testing.T) map[string]string {
	reasons := map[string]string{}
	for _, name := range files(t, ".go") {
		if strings.HasSuffix(name, "_test.go") || strings.HasPrefix(name, "internal/testbed/") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, read(t, name), parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		ast.Inspect(file, func(node ast.Node) bool {
			spec, ok := node.(*ast.ValueSpec)
			if !ok || spec.Type == nil {
				return true
			}
			if kind := types.ExprString(spec.Type); kind != "belay.Reason" && (kind != "Reason" || file.Name.Name != "belay") {
				return true
			}
			for _, value := range spec.Values {
				if reason, err := strconv.Unquote(types.ExprString(value)); err == nil {
					reasons[reason] = name
				}
			}
			return true
		})
	}
	return reasons
}

func TestTheRunbookHasOneLineForEachReason(t *testing.T) {
	missing := declaredReasons(t)
	if missing["FencingRequired"] == "" || missing["ParticipantLate"] == "" {
		t.Fatalf("the search for reasons is broken: %v", missing)
	}
	for _, row := range regexp.MustCompile("(?m)^\\| `(\\w+)` \\|(.*)\\|(.*)\\|$").FindAllStringSubmatch(read(t, runbook), -1) {
		reason, meaning, remedy := row[1], strings.TrimSpace(row[2]), strings.TrimSpace(row[3])
		if missing[reason] == "" {
			t.Errorf("%s: %s is there twice, or no package declares it", runbook, reason)
		}
		if meaning != "" && remedy != "" {
			delete(missing, reason)
		}
	}
	for reason, file := range missing {
		t.Errorf("%s lacks a line for %s, of %s", runbook, reason, file)
	}
}
