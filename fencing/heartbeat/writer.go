package heartbeat

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

const defaultInterval = time.Second

// WriterOptions configure a [Writer].
type WriterOptions struct {
	// Interval is the time between writes. The default is 1 s.
	Interval time.Duration
}

// Writer keeps one node's heartbeat. Run it in a process that goes on while the
// API server is out of reach, and so not under leader election.
type Writer struct {
	client *kube.Client
	path   string
	first  record
}

// NewWriter returns a writer for the file in dir that is named after the node.
// It uses only the host's log and clock.
func NewWriter(host belay.Host, dir, node string, opts WriterOptions) (*Writer, error) {
	if dir == "" {
		return nil, errors.New("heartbeat: the directory is empty")
	}
	if problems := validation.IsDNS1123Subdomain(node); len(problems) > 0 {
		return nil, fmt.Errorf("heartbeat: %q is not a node's name: %s", node, strings.Join(problems, "; "))
	}
	interval := cmp.Or(opts.Interval, defaultInterval)
	if interval < time.Millisecond {
		return nil, fmt.Errorf("heartbeat: the interval %s is under a millisecond", interval)
	}
	return &Writer{
		client: &kube.Client{Host: kube.WithDefaults(host)},
		path:   filepath.Join(dir, node),
		first:  record{Version: version, Node: node, IntervalMS: interval.Milliseconds()},
	}, nil
}

// Run writes until ctx ends, and then returns nil, even if storage hangs. It
// returns an error if the first write fails, which shows a wrong directory at
// once. Later failures are logged and retried.
func (w *Writer) Run(ctx context.Context) error {
	next := w.first
	next.Run = rand.Uint64()
	ticker := w.client.Clock.NewTicker(next.interval())
	defer ticker.Stop()
	for failing := false; ; next.Beat++ {
		written := make(chan error, 1)
		go func(data []byte) { written <- overwrite(w.path, data) }(next.encode())
		select {
		case <-ctx.Done():
			return nil
		case err := <-written:
			switch {
			case err != nil && next.Beat == 0:
				return fmt.Errorf("heartbeat: %w", err)
			case err != nil && !failing:
				w.client.Logger(ctx).Error(err, "Cannot write the storage heartbeat")
			case err == nil && failing:
				w.client.Logger(ctx).Info("The storage heartbeat is written again")
			}
			failing = err != nil
		}
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C():
		}
	}
}

// overwrite writes in place: a rename would go unseen by a reader that caches
// the directory. Opening each time survives a deletion or a remount.
func overwrite(path string, data []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	_, err = file.WriteAt(data, 0)
	if info, statErr := file.Stat(); err == nil && statErr == nil && info.Size() > recordSize {
		err = file.Truncate(recordSize)
	}
	return errors.Join(err, file.Sync(), file.Close())
}
