package compat

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/checkout"
)

const belay = "github.com/belay-k8s/belay"

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{APIServerOnly: true}) }

// folder runs commands in one place, and fails the test if they fail.
type folder struct {
	t   *testing.T
	dir string
	env []string
}

// scratch returns an empty folder outside the checkout.
func scratch(t *testing.T) folder {
	if os.Getenv("BELAY_COMPAT") == "" {
		t.Skip("run by `make compat`")
	}
	return folder{t: t, dir: t.TempDir(), env: []string{"GOWORK=off"}}
}

func clone(t *testing.T) folder {
	f := scratch(t)
	var err error
	f.dir, err = checkout.Path(".")
	f.must(err)
	return f
}

func (f folder) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f folder) with(env ...string) folder {
	f.env = slices.Concat(f.env, env)
	return f
}

func (f folder) path(name string) string { return filepath.Join(f.dir, filepath.FromSlash(name)) }

func (f folder) read(name string) string {
	f.t.Helper()
	text, err := os.ReadFile(f.path(name))
	f.must(err)
	return string(text)
}

func (f folder) write(name, text string) {
	f.t.Helper()
	f.must(os.MkdirAll(filepath.Dir(f.path(name)), 0o755))
	f.must(os.WriteFile(f.path(name), []byte(text), 0o644))
}

func (f folder) run(program string, args ...string) string {
	f.t.Helper()
	var stderr bytes.Buffer
	command := exec.CommandContext(f.t.Context(), program, args...)
	command.Dir, command.Stderr = f.dir, &stderr
	command.Env = append(command.Environ(), f.env...)
	out, err := command.Output()
	if err != nil {
		f.t.Fatalf("%s %s: %v\n%s%s", program, strings.Join(args, " "), err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// snapshot copies the checkout as it stands, uncommitted work included, into a
// new git repository.
func snapshot(t *testing.T, tag string) folder {
	from, to := clone(t), scratch(t).with("GIT_CONFIG_GLOBAL="+os.DevNull)
	for name := range strings.SplitSeq(from.run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"), "\x00") {
		if info, err := os.Stat(from.path(name)); err == nil && info.Mode().IsRegular() {
			to.write(name, from.read(name))
		}
	}
	to.run("git", "init", "--quiet")
	to.run("git", "add", ".")
	to.run("git", "-c", "user.name=test", "-c", "user.email=test@belay.test", "commit", "--quiet", "--message", "Snapshot")
	to.run("git", "tag", tag)
	return to
}
