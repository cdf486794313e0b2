// Package seeder plays the power actions of Harvester's seeder, as its source has
// them behave. Inventories live in the namespace that plays harvester-system.
package seeder

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/client-go/dynamic"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// Inventories is seeder's resource.
var Inventories = schema.GroupVersionResource{Group: "metal.harvesterhci.io", Version: "v1alpha1", Resource: "inventories"}

const (
	author  = "seeder"
	jobTime = 5 * time.Second
)

// Machine is what a job switches.
type Machine interface {
	PowerOff()
	PowerOn()
}

// Seeder is the running controller. It never refreshes status.machinePowerState,
// which upstream lags by minutes.
type Seeder struct {
	world       *standin.World
	inventories dynamic.ResourceInterface
	machines    func(node string) Machine
	runner      *standin.Runner

	mu      sync.Mutex
	down    bool
	jobs    map[string]*job
	actions []string
}

type job struct{ result string }

// Start runs seeder. A job fails for a node whose machine is nil, as with a dead BMC.
func Start(w *standin.World, machines func(node string) Machine) (*Seeder, error) {
	s := &Seeder{world: w, machines: machines, jobs: map[string]*job{}}
	s.inventories = w.As(author).Dynamic.Resource(Inventories).Namespace(w.TokenNamespace)
	s.runner = w.NewRunner(author, s.reconcile)
	_, err := w.Watch(Inventories, func(event standin.Event) { s.runner.Add(event.Object.GetName()) })
	return s, err
}

// Enrol creates a node's Inventory as Harvester's dashboard does, and makes it ready.
func (s *Seeder) Enrol(node string) error {
	inv := &unstructured.Unstructured{Object: map[string]any{"spec": map[string]any{
		"primaryDisk": "", "managementInterfaceMacAddress": "", "events": map[string]any{"enabled": false},
		"baseboardSpec": map[string]any{"connection": map[string]any{
			"host": "127.0.0.1", "port": int64(623), "insecureTLS": false, "authSecretRef": map[string]any{"name": node},
		}},
	}}}
	inv.SetGroupVersionKind(Inventories.GroupVersion().WithKind("Inventory"))
	inv.SetName(node)
	inv.SetAnnotations(map[string]string{"metal.harvesterhci.io/local-inventory": "true", "metal.harvesterhci.io/local-node-name": node})
	inv, err := s.inventories.Create(s.world.Context(), inv, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	inv.Object["status"] = map[string]any{"status": "inventoryNodeReady", "machinePowerState": "on"}
	_, err = s.inventories.UpdateStatus(s.world.Context(), inv, metav1.UpdateOptions{})
	return err
}

// SetDown stops the controller, as when it ran on the dead node, or starts it again.
func (s *Seeder) SetDown(down bool) {
	s.mu.Lock()
	s.down = down
	s.mu.Unlock()
	s.runner.AddAll()
}

// Actions returns the action of each job that was created, in order.
func (s *Seeder) Actions() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.actions)
}

func (s *Seeder) reconcile(ctx context.Context, name string) (time.Duration, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	inv, err := s.inventories.Get(ctx, name, metav1.GetOptions{})
	if s.down || apierrors.IsNotFound(err) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	field := func(path ...string) string {
		value, _, _ := unstructured.NestedString(inv.Object, path...)
		return value
	}
	action, jobName := field("spec", "powerActionRequested"), field("status", "powerAction", "lastJobName")
	progress := map[string]any{}
	switch current := s.jobs[jobName]; {
	case jobName == "" && action != "" && field("status", "status") == "inventoryNodeReady":
		// The job exists before it is recorded, and runs even if that fails.
		jobName = fmt.Sprintf("%.58s%s", name+"-"+action+"-", rand.String(5))
		s.start(name, jobName, action)
	case current != nil && current.result != "" && field("status", "powerAction", "actionStatus") == "":
		progress["actionStatus"] = current.result
	default:
		return 0, nil
	}
	progress["lastJobName"] = jobName
	if err := unstructured.SetNestedMap(inv.Object, progress, "status", "powerAction"); err != nil {
		return 0, err
	}
	_, err = s.inventories.UpdateStatus(ctx, inv, metav1.UpdateOptions{})
	return 0, err
}

// start runs a job. It needs s.mu.
func (s *Seeder) start(node, name, action string) {
	started := &job{}
	s.jobs[name], s.actions = started, append(s.actions, action)
	s.world.Go(func(ctx context.Context) {
		if s.world.Sleep(ctx, jobTime) != nil {
			return
		}
		result := "complete"
		switch machine := s.machines(node); {
		case machine == nil:
			result = "failed"
		case action == "shutdown":
			machine.PowerOff()
		case action == "poweron":
			machine.PowerOn()
		default:
			s.world.Truth.Violate("seeder was asked to %s %s, which boots it from the network", action, node)
		}
		s.mu.Lock()
		started.result = result
		s.mu.Unlock()
		s.runner.Add(node)
	})
}
