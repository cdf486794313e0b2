package heartbeat

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/clock"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/pulse"
)

// ReaderOptions configure a [Reader].
type ReaderOptions struct {
	// Interval is the time between reads of a file. The default is 1 s.
	Interval time.Duration
	// Window is how long a file must stay the same to be silent. It must span
	// three intervals, the reader's and each writer's. The default is 10 s.
	Window time.Duration
	// Nodes selects the nodes that run a writer. The default is all. Another node
	// has a heartbeat only while its file is seen to change.
	Nodes labels.Selector
}

// Reader watches the files of all nodes. Put it in fencing.StoreOptions.Heartbeat, and run it.
type Reader struct {
	heartbeat

	clock clock.WithTicker
	dir   fs.FS
	opts  ReaderOptions

	mu      sync.Mutex
	running bool
	listing bool
	files   map[string]*file
}

// file is a watched file. At most one read of it is under way.
type file struct {
	history
	reading bool
	// wanted is when the directory or a caller last named it.
	wanted time.Time
}

// forgetAfter is how many windows a file is watched after it was last wanted.
const forgetAfter = 100

type heartbeat = pulse.Heartbeat

// NewReader returns a reader of the writers' directory, usually os.DirFS(path).
// It uses only the host's clock.
func NewReader(host belay.Host, dir fs.FS, opts ReaderOptions) (*Reader, error) {
	if dir == nil {
		return nil, errors.New("heartbeat: the directory is nil: pass os.DirFS(path)")
	}
	opts.Interval, opts.Window = cmp.Or(opts.Interval, defaultInterval), cmp.Or(opts.Window, 10*time.Second)
	if opts.Interval < 0 || opts.Window/beatsPerWindow < opts.Interval {
		return nil, fmt.Errorf("heartbeat: the window (%s) must span %d positive intervals (%s)", opts.Window, beatsPerWindow, opts.Interval)
	}
	if opts.Nodes == nil {
		opts.Nodes = labels.Everything()
	}
	r := &Reader{clock: kube.WithDefaults(host).Clock, dir: dir, opts: opts, files: map[string]*file{}}
	r.heartbeat = pulse.Func(r.pulse)
	return r, nil
}

// pulse answers from memory, and never waits for storage. It is unknown, with no
// error, unless [Reader.Run] runs and has watched the node for long enough. A file
// that has been missing, torn, foreign, unreadable or hanging for a whole window
// is unknown with an error.
func (r *Reader) pulse(_ context.Context, node *corev1.Node) (pulse.State, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.opts.Nodes.Matches(labels.Set(node.Labels)) {
		if f := r.files[node.Name]; f != nil && f.alive(r.clock.Now(), r.opts.Window) {
			return pulse.Alive, nil
		}
		return pulse.Unknown, fmt.Errorf("%w: node %s has no storage heartbeat", fencing.ErrNotManaged, node.Name)
	}
	if !r.running {
		return pulse.Unknown, nil
	}
	pulse, err := r.want(node.Name).pulse(r.clock.Now(), r.opts.Window)
	if err != nil {
		err = fmt.Errorf("storage heartbeat of node %s: %w", node.Name, err)
	}
	return pulse, err
}

// Run watches until ctx ends, and then returns nil. A read that hangs cannot be
// interrupted: it keeps one goroutine until storage answers, and holds up nothing.
func (r *Reader) Run(ctx context.Context) error {
	r.mu.Lock()
	again := r.running
	r.running = true
	r.mu.Unlock()
	if again {
		return errors.New("heartbeat: the reader is already running")
	}
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.running = false
		clear(r.files)
	}()
	ticker := r.clock.NewTicker(r.opts.Interval)
	defer ticker.Stop()
	for {
		r.poll()
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C():
		}
	}
}

// want returns the file, and starts watching it if need be. It needs r.mu.
func (r *Reader) want(name string) *file {
	now := r.clock.Now()
	f := r.files[name]
	if f == nil {
		f = &file{history: history{good: now}, reading: true}
		r.files[name] = f
		go r.read(name, f)
	}
	f.wanted = now
	return f
}

// poll starts the reads that are not still under way.
func (r *Reader) poll() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.listing {
		r.listing = true
		go r.list()
	}
	for name, f := range r.files {
		switch {
		case f.reading:
		case r.clock.Since(f.wanted)/forgetAfter > r.opts.Window:
			delete(r.files, name)
		default:
			f.reading = true
			go r.read(name, f)
		}
	}
}

// list finds the files before anyone asks, so that a dead node's window has
// mostly passed when someone does.
func (r *Reader) list() {
	entries, _ := fs.ReadDir(r.dir, ".") // the read of a file that is asked for fails likewise
	r.mu.Lock()
	defer r.mu.Unlock()
	r.listing = false
	for _, entry := range entries {
		if r.running && entry.Type().IsRegular() {
			r.want(entry.Name())
		}
	}
}

func (r *Reader) read(name string, f *file) {
	began := r.clock.Now()
	seen, err := readRecord(r.dir, name)
	r.mu.Lock()
	defer r.mu.Unlock()
	f.reading = false
	f.observe(began, r.clock.Now(), seen, err)
}

// readRecord opens the file anew, which makes NFS revalidate its cache.
func readRecord(dir fs.FS, node string) (record, error) {
	file, err := dir.Open(node)
	if err != nil {
		return record{}, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, recordSize+1))
	if err != nil {
		return record{}, err
	}
	return decode(data, node)
}
