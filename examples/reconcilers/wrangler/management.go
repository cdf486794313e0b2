package wrangler

import (
	"context"

	"github.com/rancher/wrangler/v3/pkg/generic"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
)

// This file stands for what Harvester has already, so leave it behind there.

// In Harvester these are the types of kubevirt.io/api.
type (
	// Migration is a VirtualMachineInstanceMigration.
	Migration = unstructured.Unstructured
	// VMI is a VirtualMachineInstance.
	VMI = unstructured.Unstructured
)

// Options is the part of Harvester's config.Options that Register needs.
type Options struct {
	// Namespace holds the tokens.
	Namespace         string
	LonghornNamespace string
}

// Management is the part of Harvester's config.Management that Register needs.
// There, the controllers come from VirtFactory and CoreFactory, and the recorder
// from NewRecorder.
type Management struct {
	RestConfig *rest.Config
	Recorder   record.EventRecorder
	Migrations generic.ControllerInterface[*Migration, *unstructured.UnstructuredList]
	VMIs       generic.ControllerInterface[*VMI, *unstructured.UnstructuredList]
	Pods       generic.ControllerMeta

	factory *generic.Factory
}

// NewManagement makes the controllers. The config should have no rate limit, as
// Harvester's has none.
func NewManagement(config *rest.Config, recorder record.EventRecorder) (*Management, error) {
	factory, err := generic.NewFactoryFromConfigWithOptions(config, nil)
	if err != nil {
		return nil, err
	}
	controller := func(group, kind, resource string) *generic.Controller[*unstructured.Unstructured, *unstructured.UnstructuredList] {
		gvk := schema.GroupVersionKind{Group: group, Version: "v1", Kind: kind}
		return generic.NewController[*unstructured.Unstructured, *unstructured.UnstructuredList](gvk, resource, true, factory.ControllerFactory())
	}
	return &Management{
		RestConfig: config, Recorder: recorder, factory: factory,
		Migrations: controller("kubevirt.io", "VirtualMachineInstanceMigration", "virtualmachineinstancemigrations"),
		VMIs:       controller("kubevirt.io", "VirtualMachineInstance", "virtualmachineinstances"),
		Pods:       controller("", "Pod", "pods"),
	}, nil
}

// Start syncs the caches and starts the workers, which run until ctx ends.
func (m *Management) Start(ctx context.Context, workers int) error {
	return m.factory.Start(ctx, workers)
}
