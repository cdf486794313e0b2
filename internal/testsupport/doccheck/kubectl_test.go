package doccheck

import (
	"regexp"
	"testing"
)

// KubeVirt has resources of the same names, and kubectl would pick either.
func TestCommandsNameHarvestersGroupForBackupsAndRestores(t *testing.T) {
	ambiguous := regexp.MustCompile("kubectl (?:-n \\S+ )?(?:annotate|delete|describe|edit|get|patch) virtualmachine(?:backup|restore)s?[ /`]")
	for _, page := range files(t, ".md") {
		if found := ambiguous.FindString(read(t, page)); found != "" {
			t.Errorf("%s: %q lacks .harvesterhci.io", page, found)
		}
	}
}
