package heartbeat

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
	"github.com/belay-k8s/belay/internal/pulse"
)

// run starts a Run method, and returns a function that stops it and waits.
func run(t *testing.T, method func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := method(ctx); err != nil {
			t.Error(err)
		}
	}()
	stop = func() { cancel(); <-done }
	t.Cleanup(stop)
	return stop
}

// writerDir is removed twice, as a writer's last write may outlast its Run and
// bring the file back.
func writerDir(t *testing.T) string {
	dir := t.TempDir()
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// await steps the clocks a second at a time until the node's pulse is as wanted.
func await(t *testing.T, r *Reader, node string, want pulse.State, wantErr string, clocks ...*clocktesting.FakeClock) {
	t.Helper()
	for limit := time.After(time.Minute); ; {
		beat, err := pulse.Read(context.Background(), r, fixture.Target(node).Node)
		if beat == want && (err != nil) == (wantErr != "") && (err == nil || strings.Contains(err.Error(), wantErr)) {
			return
		}
		select {
		case <-limit:
			t.Fatalf("%s is %s, %v; want %s, %q", node, beat, err, want, wantErr)
		case <-time.After(time.Millisecond):
		}
		for _, clock := range clocks {
			clock.Step(time.Second)
		}
	}
}

func newReader(t *testing.T, dir fs.FS, opts ReaderOptions) (*Reader, *clocktesting.FakeClock) {
	t.Helper()
	clock := clocktesting.NewFakeClock(time.Now())
	r, err := NewReader(belay.Host{Clock: clock}, dir, opts)
	if err != nil {
		t.Fatal(err)
	}
	return r, clock
}

func TestAliveThenSilentThenAliveWhateverTheClocksSay(t *testing.T) {
	dir := writerDir(t)
	if err := os.WriteFile(filepath.Join(dir, "node-1"), make([]byte, 3*recordSize), 0o600); err != nil {
		t.Fatal(err)
	}
	nodeClock := clocktesting.NewFakeClock(time.Now().Add(-1000 * time.Hour))
	writer, err := NewWriter(belay.Host{Clock: nodeClock}, dir, "node-1", WriterOptions{})
	if err != nil {
		t.Fatal(err)
	}
	r, clock := newReader(t, os.DirFS(dir), ReaderOptions{})
	run(t, r.Run)

	run(t, writer.Run)
	await(t, r, "node-1", pulse.Alive, "", clock, nodeClock)
	await(t, r, "node-1", pulse.Silent, "", clock)
	await(t, r, "node-1", pulse.Alive, "", clock, nodeClock)
	await(t, r, "node-1", pulse.Silent, "", clock)
}

func TestNodeThatLosesItsLabelKeepsItsVeto(t *testing.T) {
	dir := writerDir(t)
	r, clock := newReader(t, os.DirFS(dir), ReaderOptions{Nodes: labels.Nothing()})
	writer, err := NewWriter(belay.Host{Clock: clock}, dir, "node-1", WriterOptions{})
	if err != nil {
		t.Fatal(err)
	}
	run(t, r.Run)
	stop := run(t, writer.Run)
	await(t, r, "node-1", pulse.Alive, "", clock)
	stop()
	await(t, r, "node-1", pulse.Unknown, "has no storage heartbeat", clock)
}

// faultyDir hangs on the directory and on one file, and denies another.
type faultyDir struct {
	fs.FS
	release chan struct{}
	hung    atomic.Int32
}

func (d *faultyDir) Open(name string) (fs.File, error) {
	switch name {
	case ".", "hanging":
		d.hung.Add(1)
		<-d.release
	case "unreadable":
		return nil, fs.ErrPermission
	}
	return d.FS.Open(name)
}

func TestBadHeartbeatIsUnknownAndHoldsUpNothing(t *testing.T) {
	dir := t.TempDir()
	of := func(node string) record { return record{Version: version, Node: node, IntervalMS: 1000} }
	torn := of("torn").encode()
	copy(torn[:recordSize/2], record{Version: version, Node: "torn", Beat: 1}.encode())
	cases := map[string]struct {
		content []byte
		want    string
	}{
		"good":       {of("good").encode(), ""},
		"torn":       {torn, "checksum is wrong"},
		"empty":      {[]byte{}, "not 512 bytes long"},
		"foreign":    {of("other").encode(), `another node, "other"`},
		"future":     {record{Version: 2, Node: "future"}.encode(), "not a heartbeat of version 1"},
		"seldom":     {record{Version: version, Node: "seldom", IntervalMS: 60_000}.encode(), "too seldom"},
		"hanging":    {of("hanging").encode(), "storage hangs"},
		"unreadable": {of("unreadable").encode(), "permission denied"},
		"missing":    {nil, "open missing"},
	}
	for node, c := range cases {
		if c.content != nil {
			if err := os.WriteFile(filepath.Join(dir, node), c.content, 0o600); err != nil {
				t.Fatal(err)
			}
		}
	}
	faulty := &faultyDir{FS: os.DirFS(dir), release: make(chan struct{})}
	defer close(faulty.release)
	r, clock := newReader(t, faulty, ReaderOptions{})
	stop := run(t, r.Run)
	for node, c := range cases {
		if node != "good" {
			await(t, r, node, pulse.Unknown, c.want, clock)
		}
	}
	await(t, r, "good", pulse.Silent, "", clock)
	stop()
	if hung := faulty.hung.Load(); hung > 2 {
		t.Errorf("%d reads hang, want one for the file and one for the directory", hung)
	}
}

func TestPulseWithoutAWatch(t *testing.T) {
	r, _ := newReader(t, os.DirFS(t.TempDir()), ReaderOptions{Nodes: labels.SelectorFromSet(labels.Set{"heartbeat": "true"})})
	node := fixture.Target("node-1").Node
	if _, err := pulse.Read(context.Background(), r, node); !errors.Is(err, fencing.ErrNotManaged) {
		t.Errorf("a node that is not selected: got %v", err)
	}
	node.Labels = map[string]string{"heartbeat": "true"}
	if beat, err := pulse.Read(context.Background(), r, node); beat != pulse.Unknown || err != nil {
		t.Errorf("before Run: got %s, %v; want callers to wait", beat, err)
	}
}

func TestBadConfigurationIsRefused(t *testing.T) {
	dir, host := t.TempDir(), belay.Host{}
	second := func(_ any, err error) error { return err }
	lost, _ := NewWriter(host, filepath.Join(dir, "unmounted"), "node-1", WriterOptions{})
	for want, err := range map[string]error{
		"not a node's name":   second(NewWriter(host, dir, "../node-1", WriterOptions{})),
		"directory is empty":  second(NewWriter(host, "", "node-1", WriterOptions{})),
		"under a millisecond": second(NewWriter(host, dir, "node-1", WriterOptions{Interval: -time.Second})),
		"directory is nil":    second(NewReader(host, nil, ReaderOptions{})),
		"must span 3":         second(NewReader(host, os.DirFS(dir), ReaderOptions{Window: 2 * time.Second})),
		"unmounted":           lost.Run(context.Background()),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
