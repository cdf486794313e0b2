package longhorn

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/volume"
)

// Options configure a [Backend].
type Options struct {
	// DryRun makes every write return its action unmade.
	DryRun bool
}

// Backend reads Longhorn's objects and makes guarded changes to them. It is a
// [volume.Backend], and safe for concurrent use. Keep it between steps: it
// remembers a refused write, and waits before trying it again.
//
// Reading needs, in Longhorn's namespace, get and list on volumes,
// volumeattachments, engines, replicas and nodes of longhorn.io, list on pods, and
// list on enginefrontends if any volume uses the v2 data engine.
type Backend struct {
	client    *kube.Client
	namespace string
	writer    *engine.Writer
}

// New returns a Backend. It does no I/O, and works without Longhorn's CRDs.
func New(host belay.Host, opts Options) (*Backend, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	return &Backend{client: client, namespace: client.LonghornNamespace, writer: engine.NewWriter(client, opts.DryRun)}, nil
}

// Driver returns [Driver].
func (*Backend) Driver() string { return Driver }

// Read returns the state of one volume. A missing volume and missing CRDs show
// in its Presence; an error means unknown.
func (b *Backend) Read(ctx context.Context, handle string) (State, error) {
	v := volume.Volume{Driver: Driver, Handle: handle}
	states, err := b.ReadVolumes(ctx, v)
	return states[v], err
}

// ReadVolumes returns the state of each volume. To another driver's, Longhorn is NotInstalled.
// Beyond a few volumes it makes one request per kind.
func (b *Backend) ReadVolumes(ctx context.Context, volumes ...volume.Volume) (states map[volume.Volume]State, err error) {
	var handles []string
	for _, v := range volumes {
		if v.Driver == Driver {
			handles = append(handles, v.Handle)
		}
	}
	var byHandle map[string]State
	if len(handles) > 0 {
		if byHandle, err = b.read(ctx, handles); err != nil && !errors.Is(err, errNotInstalled) {
			return nil, err
		}
	}
	states = make(map[volume.Volume]State, len(volumes))
	for _, v := range volumes {
		switch {
		case v.Driver != Driver:
			states[v] = State{Presence: NotInstalled}
		case errors.Is(err, errNotInstalled):
			states[v] = State{Namespace: b.namespace, Name: v.Handle, Presence: NotInstalled}
		default:
			states[v] = byHandle[v.Handle]
		}
	}
	return states, nil
}

// Observe implements [volume.Backend]. Each value is a [State].
func (b *Backend) Observe(ctx context.Context, handles ...string) (map[string]volume.BackendState, error) {
	states, err := b.read(ctx, handles)
	if err != nil {
		return nil, err
	}
	found := make(map[string]volume.BackendState, len(states))
	for handle, s := range states {
		if s.Presence == Present || len(s.Tickets)+len(s.Engines)+len(s.Frontends)+len(s.Replicas) > 0 {
			found[handle] = s
		}
	}
	return found, nil
}

// Unpublish implements [volume.Backend], whose caller has judged the effect: it
// is [Backend.RemoveTicket] with the intent [Commit].
func (b *Backend) Unpublish(ctx context.Context, seen volume.BackendState, node string) (belay.Progress, error) {
	state, ok := seen.(State)
	if !ok {
		return belay.Progress{}, fmt.Errorf("unpublish: a %T is not Longhorn's state", seen)
	}
	return b.RemoveTicket(ctx, state, node, Commit)
}

const pollInterval = time.Second

// write makes one guarded write, whose caller has just read all that it rests on.
func (b *Backend) write(ctx context.Context, obj *unstructured.Unstructured, action belay.Action, do func(context.Context) error) (belay.Progress, error) {
	return engine.Result(b.writer.Write(ctx, engine.Write{Action: action, Target: obj, Confirm: engine.ByPreconditions, Do: do}))
}

func waitFor(blockers []belay.Blocker) belay.Progress {
	if len(blockers) == 0 {
		return belay.Progress{Done: true}
	}
	return belay.Progress{Blockers: blockers, RequeueAfter: pollInterval}
}
