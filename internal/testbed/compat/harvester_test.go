package compat

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
)

// The walk-through's commands and added lines go into a skeleton that has only the names
// which they use of Harvester's and KubeVirt's.
func TestTheHarvesterWalkThroughBuilds(t *testing.T) {
	// Building from the vendor folder would compile every dependency anew.
	checkout, harvester := clone(t), scratch(t).with("GOFLAGS=-mod=mod")
	page := checkout.read("docs/harvester.md")
	var added []any
	for _, block := range regexp.MustCompile("(?s)```diff\n(.*?)```").FindAllStringSubmatch(page, -1) {
		added = append(added, regexp.MustCompile(`(?m)^(\+|[ -].*\n)`).ReplaceAllString(block[1], ""))
	}
	if len(added) != 6 {
		t.Fatalf("the page has %d changes, and the skeleton has places for 6", len(added))
	}
	// The last change has a line of Harvester's in its middle.
	added[5] = strings.Replace(added[5].(string), "\t\t&", "\tvalidators := []types.Validator{\n\t\t&", 1)
	const skeleton = "internal/testbed/compat/testdata/harvester/"
	harvester.write("pkg/webhook/server/migration.go", added[4].(string))
	harvester.write("pkg/webhook/server/places.go", fmt.Sprintf(checkout.read(skeleton+"places.go.txt"), added...))
	harvester.write("pkg/webhook/types/types.go", checkout.read(skeleton+"types.go.txt"))
	harvester.write("kubevirt/core/v1/types.go", checkout.read(skeleton+"kubevirt.go.txt"))
	harvester.write("kubevirt/go.mod", "module kubevirt.io/api\n")
	harvester.write("go.mod", checkout.read("examples/go.mod"))
	harvester.write("go.sum", checkout.read("examples/go.sum"))
	harvester.run("go", "mod", "edit", "-module", "github.com/harvester/harvester",
		"-droprequire", belay+"/internal/testbed", "-dropreplace", belay+"/internal/testbed",
		"-require", "kubevirt.io/api@v0.0.0", "-replace", "kubevirt.io/api=./kubevirt")
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(page, -1) {
		harvester.with("belay="+checkout.dir).run("sh", "-euc", block[1])
	}
}
