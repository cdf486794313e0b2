package disks

import (
	"context"
	"encoding/json"
	"reflect"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// Harvester's annotations of a VM.
const (
	AnnotationClaims  = "harvesterhci.io/volumeClaimTemplates"
	AnnotationWaiting = "harvesterhci.io/waitingStorageMigration"
)

// SwapTargets plays Harvester's VM controller, which keeps each targetVolume in the VM's
// template for as long as the annotation names it. The tidying after a success is not played.
func SwapTargets(w *standin.World) error {
	vms := w.As("harvester").Dynamic.Resource(kubevirt.VMs).Namespace(w.Namespace)
	runner := w.NewRunner("harvester", func(ctx context.Context, name string) (time.Duration, error) {
		vm, err := vms.Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return 0, err
		}
		swapped := vm.DeepCopy()
		if err := swap(swapped); err != nil || reflect.DeepEqual(vm, swapped) {
			return 0, err
		}
		swapped.SetAnnotations(labels.Merge(vm.GetAnnotations(), labels.Set{AnnotationWaiting: "true"}))
		_, err = vms.Update(ctx, swapped, metav1.UpdateOptions{})
		return 0, err
	})
	_, err := w.Watch(kubevirt.VMs, func(event standin.Event) {
		if event.Object.GetAnnotations()[AnnotationClaims] != "" && !event.Gone {
			runner.Add(event.Object.GetName())
		}
	})
	return err
}

func swap(vm *unstructured.Unstructured) error {
	var entries []struct {
		Metadata     metav1.ObjectMeta `json:"metadata"`
		TargetVolume string            `json:"targetVolume"`
	}
	if err := json.Unmarshal([]byte(vm.GetAnnotations()[AnnotationClaims]), &entries); err != nil {
		return err
	}
	field, _, _ := unstructured.NestedFieldNoCopy(vm.Object, "spec", "template", "spec", "volumes")
	for _, entry := range entries {
		if entry.TargetVolume == "" {
			continue
		}
		for _, volume := range field.([]any) {
			if claim, ok := volume.(map[string]any)["persistentVolumeClaim"].(map[string]any); ok && claim["claimName"] == entry.Metadata.Name {
				claim["claimName"] = entry.TargetVolume
			}
		}
		if err := unstructured.SetNestedField(vm.Object, "Migration", "spec", "updateVolumesStrategy"); err != nil {
			return err
		}
	}
	return nil
}
