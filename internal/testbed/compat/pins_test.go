package compat

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// host is a project that belay is added to.
type host struct {
	name, goVersion      string
	k8s, otel            string
	utils, logr, backoff string
	// replace is applied after belay has been added.
	replace []string
}

var (
	harvester14 = host{
		name: "harvester-1.4.0", goVersion: "1.22.5", k8s: "v0.30.3", otel: "v1.28.0",
		utils: "v0.0.0-20240921022957-49e7df575cb6", logr: "v1.4.2", backoff: "v4.3.0",
	}
	hosts = []host{
		harvester14,
		{name: "harvester-after-1.8", goVersion: "1.26.0", k8s: "v0.34.2", otel: "v1.44.0", utils: "v0.0.0-20251002143259-bc988d571ff4", logr: "v1.4.3"},
		{name: "k8s-0.37", goVersion: "1.26.0", k8s: "v0.37.2", otel: "v1.48.0"},
		harvester14.replacing("k8s-0.26.9", "api@v0.26.9", "apimachinery@v0.26.9", "client-go@v0.26.9"),
		harvester14.replacing("harvester-1.3.2", "api@v0.26.13", "apimachinery@v0.27.10", "client-go@v0.26.13"),
	}
)

func (h host) replacing(name string, modules ...string) host {
	h.name, h.replace = name, modules
	return h
}

// create writes the host's module, still without belay.
func (h host) create(t *testing.T) folder {
	f := scratch(t)
	f.write("go.mod", "module example.test/host\n\ngo "+h.goVersion+"\n")
	for module, version := range map[string]string{
		"k8s.io/api": h.k8s, "k8s.io/apimachinery": h.k8s, "k8s.io/client-go": h.k8s, "k8s.io/utils": h.utils,
		"go.opentelemetry.io/otel": h.otel, "go.opentelemetry.io/otel/metric": h.otel, "go.opentelemetry.io/otel/trace": h.otel,
		"github.com/go-logr/logr": h.logr, "github.com/cenkalti/backoff/v4": h.backoff,
	} {
		if version != "" {
			f.run("go", "mod", "edit", "-require", module+"@"+version)
		}
	}
	// This package is never compiled: it only gives the host its dependencies.
	f.importing("app/app.go", "k8s.io/client-go/informers", "k8s.io/client-go/kubernetes/fake", "k8s.io/client-go/tools/clientcmd",
		"k8s.io/client-go/tools/record", "go.opentelemetry.io/otel")
	return f
}

func (f folder) importing(file string, packages ...string) {
	text := "package host\n\n"
	for _, path := range packages {
		text += fmt.Sprintf("import _ %q\n", path)
	}
	f.write(file, text)
}

// versions returns those of Go, and of every module that the host would vendor.
func (f folder) versions() map[string]string {
	versions := map[string]string{}
	for line := range strings.Lines(f.run("go", "list", "-mod=mod", "-deps", "-f", "{{with .Module}}{{.Path}} {{.Version}}{{end}}", "./...")) {
		module, version, _ := strings.Cut(strings.TrimSpace(line), " ")
		versions[module] = version
	}
	versions["go"] = f.run("go", "list", "-m", "-f", "{{.GoVersion}}")
	return versions
}

// addBelay imports all its public packages, and returns what that raised.
func (f folder) addBelay() (bumps []string) {
	library, before := clone(f.t), f.versions()
	public := slices.DeleteFunc(strings.Fields(library.run("go", "list", "-f", "{{if .GoFiles}}{{.ImportPath}}{{end}}", "./...")),
		func(path string) bool { return strings.Contains(path, "/internal/") })
	f.run("go", "mod", "edit", "-require", belay+"@v0.0.0", "-replace", belay+"="+library.dir)
	f.importing("belay.go", public...)
	for module, version := range f.versions() {
		if old, had := before[module]; had && old != version {
			bumps = append(bumps, fmt.Sprintf("%s %s => %s", module, old, version))
		}
	}
	slices.Sort(bumps)
	return bumps
}

// heavy matches what a user of tokens alone must not have to compile or vendor.
var heavy = regexp.MustCompile(`(?m)^(k8s.io/client-go/(informers.*|\w+/\w+informer|kubernetes)|go.opentelemetry.io/otel/sdk.*)$`)

func (f folder) heavyImports(path string) []string {
	return heavy.FindAllString(f.run("go", "list", "-mod=mod", "-deps", path), -1)
}

func TestHostsPins(t *testing.T) {
	for _, h := range hosts {
		t.Run(h.name, func(t *testing.T) {
			f := h.create(t)
			if bumps := f.addBelay(); len(bumps) > 0 {
				t.Errorf("adding belay raises:\n%s", strings.Join(bumps, "\n"))
			}
			if versions := f.versions(); versions["k8s.io/client-go"] != h.k8s || versions["go.opentelemetry.io/otel"] != h.otel {
				t.Errorf("the pins did not hold: %v", versions)
			}
			for _, module := range h.replace {
				name, _, _ := strings.Cut(module, "@")
				f.run("go", "mod", "edit", "-replace", "k8s.io/"+name+"=k8s.io/"+module)
			}
			f.run("go", "build", "-mod=mod", ".")
			if found := f.heavyImports(belay + "/cancellation"); len(found) > 0 {
				t.Errorf("package cancellation brings in %v", found)
			}
		})
	}
}

func TestDarwin(t *testing.T) {
	clone(t).with("GOOS=darwin", "GOARCH=arm64").run("go", "build", "./...")
}

func TestTheChecksCanFail(t *testing.T) {
	older := harvester14
	older.k8s, older.goVersion = "v0.30.2", "1.22.0"
	f := older.create(t)
	if bumps := f.addBelay(); !slices.Contains(bumps, "k8s.io/client-go v0.30.2 => v0.30.3") {
		t.Errorf("the bumps are %v", bumps)
	}
	for _, path := range []string{"k8s.io/client-go/kubernetes", "k8s.io/client-go/dynamic/dynamicinformer"} {
		if len(f.heavyImports(path)) == 0 {
			t.Errorf("%s passes for light", path)
		}
	}
}

// One differing module beneath client-go has all of it compiled and linted twice.
func TestNestedModulesAgreeOnVersions(t *testing.T) {
	copied := snapshot(t, release)
	versions := func(module string) map[string]string {
		f := copied
		f.dir = f.path(module)
		return f.versions()
	}
	examples := versions("examples")
	for module, version := range versions("internal/testbed") {
		if other := examples[module]; other != "" && version != "" && other != version {
			t.Errorf("%s is %s in the testbed and %s in the examples", module, version, other)
		}
	}
}
