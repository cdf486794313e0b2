package compat

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed"
)

// release is a tag that exists only in these tests' own repositories.
const release = "v0.1.0-compat"

func TestVendoredConsumerCancelsAToken(t *testing.T) {
	repository, library := snapshot(t, release), clone(t)
	cell := testbed.NewCell(t, testbed.CellOptions{})
	tokens, err := cancellation.NewManager(cell.Host("tokens"), cancellation.Options{Namespace: cell.TokenNamespace})
	cell.Must(err)

	// Each consumer has a module cache of its own, so that the made-up release stays
	// out of the user's. The user's serves as a proxy for everything else.
	dependencies := "file://" + filepath.Join(library.run("go", "env", "GOMODCACHE"), "cache", "download") + "," + library.run("go", "env", "GOPROXY")
	consumer := scratch(t).with("GOFLAGS=-modcacherw " + library.run("go", "env", "GOFLAGS"))
	// Both are built in one folder, so that the second finds its vendored packages compiled.
	try := func(uid types.UID, env ...string) (moduleCache folder) {
		moduleCache = scratch(t)
		c := consumer.with("GOMODCACHE=" + moduleCache.dir).with(env...)
		c.must(os.RemoveAll(c.dir))
		c.write("main.go", library.read("internal/testbed/compat/testdata/consumer/main.go"))
		c.write("go.mod", "module example.test/consumer\n\ngo 1.22.0\n\nrequire "+belay+" "+release+"\n")
		c.write("go.sum", library.read("go.sum"))
		c.run("go", "mod", "tidy")
		c.run("go", "mod", "vendor")
		c.read("vendor/" + belay + "/LICENSE")
		c.with("GOPROXY=off", "GOMODCACHE="+scratch(t).dir).run("go", "build", "-mod=vendor", "-o", "consumer", ".")

		out := c.run(c.path("consumer"), cell.Client("tokens").Kubeconfig(), cell.TokenNamespace, string(uid))
		token, err := tokens.Get(t.Context(), uid)
		if err != nil || token.State != cancellation.Cancelled || token.Cause.By != "consumer" || !strings.Contains(out, "from outside") {
			t.Errorf("%s: the consumer printed %q, and the token is %+v (%v)", uid, out, token, err)
		}
		return moduleCache
	}

	fetched := try("from-git", "GOPROXY="+dependencies, "GONOPROXY="+belay, "GONOSUMDB="+belay, "GOVCS=*:git",
		"GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_GLOBAL="+os.DevNull, "GIT_CONFIG_COUNT=1",
		"GIT_CONFIG_KEY_0=url.file://"+repository.dir+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+belay)

	// The go command has made the zip that a proxy would serve.
	proxy := scratch(t)
	for _, extension := range []string{".info", ".mod", ".zip"} {
		name := belay + "/@v/" + release + extension
		proxy.write(name, fetched.read("cache/download/"+name))
	}
	try("from-zip", "GOPROXY=file://"+proxy.dir+","+dependencies, "GONOPROXY=none", "GONOSUMDB="+belay, "GOVCS=*:off")
}

// The manual's own commands make the module, so this also keeps them working.
func TestReconcilersBuildWhenCopiedOut(t *testing.T) {
	workspace, manual := scratch(t), clone(t).read("docs/embedding.md")
	workspace.must(os.Rename(snapshot(t, release).dir, workspace.path("belay")))
	blocks := regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(manual, -1)
	var script strings.Builder
	for _, block := range blocks {
		script.WriteString(block[1])
	}
	workspace.dir = workspace.path("belay")
	built := workspace.run("sh", "-euc", script.String()+"go list ./...")
	for _, host := range []string{"wrangler", "workqueue", "controllerruntime"} {
		if !strings.Contains(built+"\n", "my-controller/"+host+"\n") {
			t.Errorf("docs/embedding.md does not build %s, only:\n%s", host, built)
		}
	}

	// Users have copied the reconcilers of the last release.
	const released = "5207119"
	history := clone(t).dir
	if exec.Command("git", "-C", history, "cat-file", "-e", released).Run() != nil {
		t.Skipf("the released reconcilers are not built: this clone lacks commit %s", released)
	}
	workspace.dir = workspace.path("../my-controller")
	workspace.run("sh", "-euc", `mkdir released; git -C "$0" archive "$1:examples/reconcilers" wrangler workqueue controllerruntime | tar -x -C released
		go mod tidy; go build ./released/...`, history, released)
}
