package longhorn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

// Options configure a [Backend].
type Options struct {
	// Namespace is where Longhorn runs. The default is DefaultNamespace.
	Namespace string
	// DryRun makes every write return its action unmade.
	DryRun bool
}

// Backend reads Longhorn's objects and makes guarded changes to them.
//
// Reading needs, in Longhorn's namespace, get and list on volumes,
// volumeattachments, engines, replicas and nodes of longhorn.io, and list on pods.
type Backend struct {
	client    *kube.Client
	namespace string
	dryRun    bool
}

// New returns a Backend. It does no I/O, and works without Longhorn's CRDs.
func New(host belay.Host, opts Options) (*Backend, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	namespace := cmp.Or(opts.Namespace, DefaultNamespace)
	if problems := validation.IsDNS1123Label(namespace); len(problems) > 0 {
		return nil, fmt.Errorf("longhorn.Options.Namespace %q: %s", namespace, strings.Join(problems, "; "))
	}
	return &Backend{client: client, namespace: namespace, dryRun: opts.DryRun}, nil
}

// Driver returns [Driver].
func (*Backend) Driver() string { return Driver }

// Read returns the state of one volume. A missing volume and missing CRDs show
// in its Presence; an error means unknown.
func (b *Backend) Read(ctx context.Context, handle string) (State, error) {
	states, err := b.ReadAll(ctx, handle)
	return states[handle], err
}

// ReadAll returns the state of each of these volumes or, if none is named, of
// every volume, by handle. Beyond a few volumes it makes one request per kind.
func (b *Backend) ReadAll(ctx context.Context, handles ...string) (map[string]State, error) {
	states, err := b.read(ctx, handles)
	if errors.Is(err, errNotInstalled) {
		states, err = map[string]State{}, nil
		for _, handle := range handles {
			states[handle] = State{Namespace: b.namespace, Name: handle, Presence: NotInstalled}
		}
	}
	return states, err
}
