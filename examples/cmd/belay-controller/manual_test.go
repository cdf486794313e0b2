package main

import (
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/belay-k8s/belay/examples/internal/fencingconfig"
)

func TestTheManualHasEveryFlagKeyAndComponent(t *testing.T) {
	read := func(path string) string {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	manual := read("../../../docs/controller.md")
	if !strings.Contains(manual, "```yaml\n"+read("../../internal/fencingconfig/testdata/fencing.yaml")+"```") {
		t.Error("its sample file is not the one that is tested")
	}
	names := keysOf(reflect.TypeFor[fencingconfig.Config]())
	newCommand().LocalFlags().VisitAll(func(flag *pflag.Flag) { names = append(names, "--"+flag.Name) })
	components, err := os.ReadDir(manifests + "/components")
	if err != nil {
		t.Fatal(err)
	}
	for _, component := range components {
		names = append(names, component.Name())
	}
	for _, name := range names {
		if !strings.Contains(manual, "`"+name+"`") {
			t.Errorf("it lacks %s", name)
		}
	}
}

func keysOf(t reflect.Type) (keys []string) {
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Map:
		return keysOf(t.Elem())
	case reflect.Struct:
		for field := range t.Fields() {
			key, _, _ := strings.Cut(field.Tag.Get("yaml"), ",")
			keys = append(append(keys, key), keysOf(field.Type)...)
		}
	}
	return keys
}
