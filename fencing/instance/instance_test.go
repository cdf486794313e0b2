package instance_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/instance"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
)

// cloud is a provider with one answer.
type cloud struct {
	found instance.Instance
	err   error
	stops int
}

func (*cloud) Name() string { return "cloud" }

func (c *cloud) Lookup(context.Context, *corev1.Node) (instance.Instance, error) {
	return c.found, c.err
}

func (c *cloud) Stop(context.Context, *corev1.Node) error { c.stops++; return nil }

func (*cloud) Start(context.Context, *corev1.Node) error { return nil }

func guestNode() fencing.Target {
	target := fixture.Target("node-1")
	target.Node.Spec.ProviderID, target.Node.Status.NodeInfo.SystemUUID = "cloud://vm-1", "11111111-1111-1111-1111-111111111111"
	return target
}

func TestGoneOnlyWhenTheProviderSaysExactlyThat(t *testing.T) {
	for name, c := range map[string]struct {
		provider cloud
		want     fencing.State
		stops    int
	}{
		"running":          {cloud{found: instance.Instance{State: fencing.Running}}, fencing.Running, 1},
		"stopped":          {cloud{found: instance.Instance{State: fencing.Off}}, fencing.Off, 1},
		"not found":        {cloud{err: fmt.Errorf("get: %w", &instance.NotFoundError{ProviderID: "cloud://vm-1"})}, fencing.Gone, 0},
		"another missing":  {cloud{err: &instance.NotFoundError{ProviderID: "cloud://vm-2"}}, fencing.Unknown, 0},
		"any 404":          {cloud{err: apierrors.NewNotFound(corev1.Resource("vms"), "vm-1")}, fencing.Unknown, 0},
		"off with failure": {cloud{found: instance.Instance{State: fencing.Off}, err: errors.New("timeout")}, fencing.Unknown, 0},
		"bare gone":        {cloud{found: instance.Instance{State: fencing.Gone}}, fencing.Unknown, 0},
		"another machine":  {cloud{found: instance.Instance{State: fencing.Off, SystemUUID: "22222222-2222-2222-2222-222222222222"}}, fencing.Unknown, 0},
	} {
		fencer, _ := instance.New(&c.provider)
		got, err := fencer.Status(context.Background(), guestNode())
		_ = fencer.PowerOff(context.Background(), guestNode())
		if got.State != c.want || (err != nil) != (c.want == fencing.Unknown) || c.provider.stops != c.stops {
			t.Errorf("%s: got %+v, %v and %d stops; want %s and %d", name, got, err, c.provider.stops, c.want, c.stops)
		}
	}
}
