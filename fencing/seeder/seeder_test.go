package seeder_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
	"github.com/belay-k8s/belay/fencing/seeder"
	"github.com/belay-k8s/belay/internal/evidence"
)

// inventory returns that of node-1, as an earlier shutdown has left it.
func inventory(local, node string) *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "metal.harvesterhci.io/v1alpha1", "kind": "Inventory",
		"metadata": map[string]any{
			"namespace": "harvester-system", "name": "node-1", "uid": "1", "resourceVersion": "1",
			"annotations": map[string]any{"metal.harvesterhci.io/local-inventory": local, "metal.harvesterhci.io/local-node-name": node},
		},
		"status": map[string]any{
			"status": "inventoryNodeReady", "machinePowerState": "off",
			"powerAction": map[string]any{"lastJobName": "node-1-shutdown-x7k2p", "actionStatus": "complete"},
		},
	}}
}

// An Inventory that says "off" is no evidence: nothing shows since when.
func Example() {
	host := belay.Host{Client: fake.NewSimpleDynamicClient(runtime.NewScheme(), inventory("true", "node-1"))}
	fencer, err := seeder.New(host, seeder.Options{})
	if err != nil {
		log.Fatal(err)
	}
	ctx, node := context.Background(), fixture.Target("node-1")

	reading, _ := fencer.Status(ctx, node)
	fmt.Printf("%s: %s\n", reading.State, reading.Detail)

	fmt.Println(fencer.PowerOff(ctx, node))
	reading, _ = fencer.Status(ctx, node)
	fmt.Printf("%s: %s\n", reading.State, reading.Detail)
	// Output:
	// Unknown: seeder has not been asked for a shutdown, and has no fresh reading
	// <nil>
	// Stopping: seeder has yet to start the shutdown
}

func TestOnlyTheNodesOwnInventoryIsWritten(t *testing.T) {
	for want, inv := range map[error]*unstructured.Unstructured{
		fencing.ErrNotManaged:    inventory("", "node-1"),
		evidence.ErrWrongMachine: inventory("true", "node-2"),
	} {
		client := fake.NewSimpleDynamicClient(runtime.NewScheme(), inv)
		fencer, _ := seeder.New(belay.Host{Client: client}, seeder.Options{})
		if err := fencer.PowerOff(context.Background(), fixture.Target("node-1")); !errors.Is(err, want) || len(client.Actions()) != 1 {
			t.Errorf("got %v after %v, want %q after one read", err, client.Actions(), want)
		}
	}
}

func TestSeederWhoseCRDPrunesTheRequest(t *testing.T) {
	client := fake.NewSimpleDynamicClient(runtime.NewScheme(), inventory("true", "node-1"))
	client.PrependReactor("patch", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
		return true, inventory("true", "node-1"), nil
	})
	fencer, _ := seeder.New(belay.Host{Client: client}, seeder.Options{})
	if err := fencer.PowerOff(context.Background(), fixture.Target("node-1")); err == nil || !strings.Contains(err.Error(), "too old") {
		t.Errorf("got %v", err)
	}
}
