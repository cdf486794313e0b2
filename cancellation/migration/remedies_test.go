package migration

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func TestNobodyIsAdvisedToFenceANodeThatIsFenced(t *testing.T) {
	for name, tc := range map[string]struct {
		edits []edit
		down  string
	}{
		"a target in flight":        {[]edit{copying}, "b"},
		"a source in flight":        {[]edit{copying}, "a"},
		"a source in post-copy":     {[]edit{copying, inPostCopy}, "a"},
		"a source that must report": {[]edit{copying, controllerFails(""), objectGone, targetGone}, "a"},
		"a host with no launcher":   {[]edit{objectGone, sourceGone}, "a"},
	} {
		for _, fenced := range []bool{false, true} {
			s := queued(append(slices.Clip(tc.edits), calledOff, nodeIs(tc.down, node{fenced: fenced}), after(time.Minute))...)
			var advice string
			for _, blocker := range decide(s).compute.blockers {
				if blocker.Object.Kind != "Node" || blocker.Object.Name == tc.down {
					advice += blocker.Remedy
				}
			}
			if strings.Contains(advice, "fence it") == fenced || strings.Contains(advice, "fence "+tc.down+" --failover") != fenced {
				t.Errorf("%s, fenced %t: the advice is %q", name, fenced, advice)
			}
		}
	}
}
