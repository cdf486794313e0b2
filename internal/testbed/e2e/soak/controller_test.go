package soak_test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"runtime/pprof"
	"strings"
	"sync"
	"time"

	"github.com/go-logr/logr/funcr"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
)

// controllerCommand makes the test binary be belay, which in a process of its own
// can be killed, and measured apart from the testbed.
const controllerCommand = "controller"

// usage is a process's live heap, in bytes, its goroutines and its watches.
type usage struct{ Heap, Goroutines, Watches int }

func (u usage) String() string {
	return fmt.Sprintf("belay has %d KiB of heap, %d goroutines and %d watches", u.Heap>>10, u.Goroutines, u.Watches)
}

// runController plays all three roles. It answers each line of its input with its
// usage, and ends with that input.
func runController(args []string) int {
	testbed.Silence()
	ctx, stop := context.WithCancel(context.Background())
	go func() {
		defer stop()
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			// The second collection empties the pools.
			runtime.GC()
			runtime.GC()
			var memory runtime.MemStats
			runtime.ReadMemStats(&memory)
			var stacks strings.Builder
			_ = pprof.Lookup("goroutine").WriteTo(&stacks, 2)
			watches := strings.Count(stacks.String(), "(*StreamWatcher).receive(")
			_ = json.NewEncoder(os.Stdout).Encode(usage{int(memory.HeapAlloc), runtime.NumGoroutine(), watches})
		}
	}()
	if err := serve(ctx, args[0], migration.Options{Namespace: args[1], KubeVirtNamespace: args[2], LonghornNamespace: args[3]}); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return 0
}

func serve(ctx context.Context, kubeconfig string, opts migration.Options) error {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return err
	}
	config.QPS = -1
	host := belay.Host{
		Client: dynamic.NewForConfigOrDie(config),
		Log:    funcr.New(func(_, line string) { fmt.Fprintln(os.Stderr, line) }, funcr.Options{}),
	}
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: opts.KubeVirtNamespace, Retention: 2 * time.Second})
	if err != nil {
		return err
	}
	migrations, err := migration.New(host, tokens, opts)
	if err != nil {
		return err
	}
	return crash.RunAll(ctx, tokens.Run, migrations.Run)
}

// controller is the test's handle on that process, across its lives.
type controller struct {
	cell       *testbed.Cell
	kubeconfig string

	mu      sync.Mutex
	cmd     *exec.Cmd
	ask     io.Writer
	answers *json.Decoder
}

func (c *controller) start() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.Command(self, controllerCommand, c.kubeconfig, c.cell.Namespace, c.cell.TokenNamespace, c.cell.LonghornNamespace)
	cmd.Stderr = c
	input, inputErr := cmd.StdinPipe()
	output, outputErr := cmd.StdoutPipe()
	if err := errors.Join(inputErr, outputErr, cmd.Start()); err != nil {
		return err
	}
	c.cmd, c.ask, c.answers = cmd, input, json.NewDecoder(output)
	return nil
}

// Write passes the process's log to the journal.
func (c *controller) Write(text []byte) (int, error) {
	c.cell.Logf("belay %s", text[:len(text)-1])
	return len(text), nil
}

func (c *controller) kill() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cmd != nil {
		_ = c.cmd.Process.Kill()
		_ = c.cmd.Wait()
		c.cmd = nil
	}
}

func (c *controller) measure() (u usage, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, err = io.WriteString(c.ask, "\n"); err == nil {
		err = c.answers.Decode(&u)
	}
	if err != nil {
		err = fmt.Errorf("the controller has ended by itself: %w", err)
	}
	return u, err
}
