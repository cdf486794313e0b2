package main

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"k8s.io/cli-runtime/pkg/genericiooptions"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/testbed"
)

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == programName {
		main()
	}
	testbed.Main(m, testbed.Options{CRDs: []string{"kubevirt", "longhorn", "harvester", "snapshots", "images"}})
}

// The roles that docs/kubectl.md gives for each command.
var (
	explainRoles = []string{"tokens", "explain", "evidence-reader"}
	abortRoles   = []string{"tokens", "migration-owner", "migration-compute", "migration-storage", "evidence-reader"}
	drainRoles   = append([]string{"evacuation"}, abortRoles...)
	backupRoles  = []string{"tokens", "backup"}
)

func newSite(t *testing.T) *rig.Site {
	t.Parallel()
	return rig.NewSite(testbed.NewCell(t, testbed.CellOptions{}))
}

func newTokens(cell *testbed.Cell) *cancellation.Manager {
	tokens, err := cancellation.NewManager(belay.Host{Client: cell.Dynamic, Name: "test"}, cancellation.Options{Namespace: cell.TokenNamespace})
	cell.Must(err)
	return tokens
}

// operator runs the plugin in this process, with exactly some roles.
type operator struct {
	*testbed.Client
	t     *testing.T
	flags []string
	typed string
}

func newOperator(t *testing.T, cell *testbed.Cell, roles ...string) *operator {
	client := cell.Client(roles...)
	return &operator{Client: client, t: t, flags: []string{
		"--kubeconfig", client.Kubeconfig(), "--namespace", cell.Namespace, "--token-namespace", cell.TokenNamespace,
		"--kubevirt-namespace", cell.TokenNamespace, "--longhorn-namespace", cell.LonghornNamespace, "--evidence-namespace", cell.EvidenceNamespace,
	}}
}

// transcript can be read while the plugin writes it.
type transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (t *transcript) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *transcript) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}

type invocation struct {
	t           *testing.T
	args        []string
	out, errOut transcript
	code        chan exitCode
	interrupt   func()
}

func (o *operator) start(args ...string) *invocation {
	ctx, interrupt := context.WithCancel(o.t.Context())
	i := &invocation{t: o.t, args: args, code: make(chan exitCode, 1), interrupt: interrupt}
	streams := genericiooptions.IOStreams{In: strings.NewReader(o.typed), Out: &i.out, ErrOut: &i.errOut}
	go func() { i.code <- run(ctx, slices.Concat(o.flags, args), streams) }()
	return i
}

func (o *operator) run(want exitCode, args ...string) *invocation {
	o.t.Helper()
	return o.start(args...).exits(want)
}

// wroteNothing fails if the operator has changed the cluster.
func (o *operator) wroteNothing() {
	o.t.Helper()
	if writes := o.Writes(); len(writes) > 0 {
		o.t.Fatalf("unexpected writes: %v", writes)
	}
}

func (i *invocation) String() string {
	return "$ kubectl belay " + strings.Join(i.args, " ") + "\n" + i.out.String() + i.errOut.String()
}

// exits also checks that no control character reached the terminal.
func (i *invocation) exits(want exitCode) *invocation {
	i.t.Helper()
	select {
	case code := <-i.code:
		if code != want {
			i.t.Fatalf("exit code %d, want %d:\n%s", code, want, i)
		}
	case <-time.After(2 * testbed.Patience):
		i.t.Fatalf("it has not ended:\n%s", i)
	}
	i.t.Log(i)
	if found := regexp.MustCompile(`[^\P{Cc}\n]`).FindString(i.out.String() + i.errOut.String()); found != "" {
		i.t.Errorf("it printed %q", found)
	}
	return i
}

func (i *invocation) prints(patterns ...string) *invocation {
	i.t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(i.out.String() + i.errOut.String()) {
			i.t.Errorf("nothing matches %q in:\n%s", pattern, i)
		}
	}
	return i
}

func (i *invocation) awaitOutput(cell *testbed.Cell, text string) {
	i.t.Helper()
	cell.Until("the output "+text, func() bool { return strings.Contains(i.out.String()+i.errOut.String(), text) })
}

func decoded[T any](i *invocation) (value T) {
	i.t.Helper()
	if err := json.Unmarshal([]byte(i.out.String()), &value); err != nil {
		i.t.Fatalf("standard output is not one JSON document: %v\n%s", err, i)
	}
	return value
}
