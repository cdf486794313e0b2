package migration

import (
	"bytes"
	"context"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"

	"github.com/belay-k8s/belay/internal/testsupport/sim"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// careless says that some writes were made, and never sends them.
type careless struct {
	dynamic.Interface
	dynamic.NamespaceableResourceInterface
	skipsLock, skipsOutdating bool
}

func (c careless) Resource(resource schema.GroupVersionResource) dynamic.NamespaceableResourceInterface {
	c.NamespaceableResourceInterface = c.Interface.Resource(resource)
	return c
}

func (c careless) Namespace(namespace string) dynamic.ResourceInterface {
	c.NamespaceableResourceInterface = c.NamespaceableResourceInterface.Namespace(namespace).(dynamic.NamespaceableResourceInterface)
	return c
}

func (c careless) Create(ctx context.Context, obj *unstructured.Unstructured, opts metav1.CreateOptions, _ ...string) (*unstructured.Unstructured, error) {
	if c.skipsLock {
		return obj, nil
	}
	return c.NamespaceableResourceInterface.Create(ctx, obj, opts)
}

func (c careless) Patch(ctx context.Context, name string, kind types.PatchType, body []byte, opts metav1.PatchOptions, _ ...string) (*unstructured.Unstructured, error) {
	if c.skipsOutdating && bytes.Contains(body, []byte(lh.AnnotationLastLock)) && !bytes.Contains(body, []byte(`"spec"`)) {
		return &unstructured.Unstructured{Object: map[string]any{}}, nil
	}
	return c.NamespaceableResourceInterface.Patch(ctx, name, kind, body, opts)
}

func TestTheSimulationCatchesAReusedTicket(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		client careless
		mishap sim.Mishap
	}{
		"with no lock":                     {careless{skipsLock: true}, sim.OvertakenInFlight},
		"if a holder in doubt just let go": {careless{skipsOutdating: true}, sim.TimesOut},
		"if a lock is just broken":         {careless{skipsOutdating: true}, sim.SenderPauses},
	} {
		program := func(env sim.Environment) func(context.Context, sim.Look) error {
			client := tc.client
			client.Interface, env.Host.Client = env.Host.Client, &client
			return simulated(env)
		}
		caught := false
		for seed := uint64(0); seed < 1000 && !caught; seed++ {
			schedule := sim.Generate(seed)
			schedule.Setup.Mishap = tc.mishap
			result := sim.Run(schedule, program)
			if caught = strings.HasPrefix(result.Violation, "belay removed the ticket"); caught {
				t.Logf("%s, seed %d: %s", name, seed, result.Violation)
				if violation := sim.Run(schedule, simulated).Violation; violation != "" {
					t.Errorf("seed %d fails with every write made too: %s", seed, violation)
				}
			}
		}
		if !caught {
			t.Errorf("%s, no successor lost its disk", name)
		}
	}
}
