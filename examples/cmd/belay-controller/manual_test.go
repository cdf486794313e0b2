package main

import (
	"io"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/examples/internal/fencingconfig"
	"github.com/belay-k8s/belay/examples/internal/manual"
)

// namesUnder returns the names in the first column of a section's table or list.
func namesUnder(t *testing.T, heading string) (names []string) {
	_, section, _ := strings.Cut(manual.Read(t, "controller"), "\n## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	for _, cell := range regexp.MustCompile("(?m)^[|-] (`[^|[\n]*)").FindAllStringSubmatch(section, -1) {
		for _, name := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(cell[1], -1) {
			names = append(names, name[1])
		}
	}
	return names
}

func TestTheManualListsExactlyTheRolesComponentsAndKeys(t *testing.T) {
	folders, err := os.ReadDir(manifests + "/components")
	if err != nil {
		t.Fatal(err)
	}
	var components, keys []string
	for _, folder := range folders {
		components = append(components, folder.Name())
	}
	for field := range reflect.TypeFor[fencingconfig.Config]().Fields() {
		keys = append(keys, keyOf(field))
	}
	roles, _, _ := strings.Cut(roleNames(), " (")
	for heading, want := range map[string][]string{"Roles": strings.Split(roles, ", "), "Deploying": components, "The fencing file": keys} {
		got := namesUnder(t, heading)
		slices.Sort(got)
		if slices.Sort(want); !slices.Equal(got, want) {
			t.Errorf("under %q it lists\n%v, and the code has\n%v", heading, got, want)
		}
	}
}

func TestTheManualShowsEveryKeyOfTheFencingFile(t *testing.T) {
	sample, err := os.ReadFile("../../internal/fencingconfig/testdata/fencing.yaml")
	if err != nil {
		t.Fatal(err)
	}
	text := manual.Read(t, "controller") + manual.Read(t, "fencing")
	if !strings.Contains(text, "```yaml\n"+string(sample)+"```") {
		t.Error("its sample file is not the one that is tested")
	}
	for _, key := range keysOf(reflect.TypeFor[fencingconfig.Config]()) {
		if !strings.Contains(text, "`"+key+"`") {
			t.Errorf("it lacks %s", key)
		}
	}
}

func TestTheManualsCommandLinesParse(t *testing.T) {
	for _, args := range manual.Commands(t, programName) {
		command := newCommand()
		command.SetOut(io.Discard)
		command.SetErr(io.Discard)
		command.SetArgs(append(args, "--help"))
		if called, err := command.ExecuteC(); err != nil || (called == command && !strings.HasPrefix(args[0], "-")) {
			t.Errorf("the manual shows %q: %v", args, err)
		}
	}
}

func keyOf(field reflect.StructField) string {
	key, _, _ := strings.Cut(field.Tag.Get("yaml"), ",")
	return key
}

func keysOf(t reflect.Type) (keys []string) {
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Map:
		return keysOf(t.Elem())
	case reflect.Struct:
		for field := range t.Fields() {
			keys = append(append(keys, keyOf(field)), keysOf(field.Type)...)
		}
	}
	return keys
}
