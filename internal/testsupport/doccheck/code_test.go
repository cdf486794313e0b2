package doccheck

import (
	"strings"
	"testing"
)

// flatten drops indentation and alignment, and brackets the text with line ends.
func flatten(code string) string {
	lines := strings.Split(strings.TrimSpace(code), "\n")
	for i, line := range lines {
		lines[i] = strings.Join(strings.Fields(line), " ")
	}
	return "\n" + strings.Join(lines, "\n") + "\n"
}

func TestGoBlocksAreExcerptsOfCompiledFiles(t *testing.T) {
	var compiled strings.Builder
	for _, name := range files(t, ".go") {
		if source := read(t, name); !strings.Contains(source, "//go:build"+" ignore") {
			compiled.WriteString(flatten(source))
		}
	}
	checked := 0
	for _, page := range files(t, ".md") {
		for _, block := range fenced.FindAllStringSubmatch(read(t, page), -1) {
			if language, code := block[1], block[2]; language == "go" || language == "golang" {
				checked++
				if !strings.Contains(compiled.String(), flatten(code)) {
					t.Errorf("%s: no Go file has these lines:\n%s", page, code)
				}
			}
		}
	}
	if checked == 0 {
		t.Error("found no Go block")
	}
}
