package harvester

import (
	"encoding/json"
	"maps"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Annotations of a VM.
const (
	// AnnotationClaims lists its claims. From 1.8 an entry's targetVolume asks for a storage
	// migration, and Harvester keeps that claim in the VM's template for as long as it does.
	AnnotationClaims = "harvesterhci.io/volumeClaimTemplates"
	// AnnotationAwaitsMigration is set until that migration runs.
	AnnotationAwaitsMigration = "harvesterhci.io/waitingStorageMigration"
)

// TargetVolumes returns the claim to which each of a VM's claims is to be copied. Harvester
// does nothing for an annotation that cannot be read, so that names none.
func TargetVolumes(vm metav1.Object) map[string]string {
	var entries []struct {
		Metadata     struct{ Name string }
		TargetVolume string
	}
	targets := map[string]string{}
	if json.Unmarshal([]byte(vm.GetAnnotations()[AnnotationClaims]), &entries) == nil {
		for _, entry := range entries {
			if entry.TargetVolume != "" {
				targets[entry.Metadata.Name] = entry.TargetVolume
			}
		}
	}
	return targets
}

// WithoutTargets returns the VM's AnnotationClaims with no storage migration asked for.
func WithoutTargets(vm metav1.Object) (string, error) {
	var entries []map[string]json.RawMessage
	if err := json.Unmarshal([]byte(vm.GetAnnotations()[AnnotationClaims]), &entries); err != nil {
		return "", err
	}
	for _, entry := range entries {
		// Decoding JSON matches a key in any case.
		maps.DeleteFunc(entry, func(key string, _ json.RawMessage) bool { return strings.EqualFold(key, "targetVolume") })
	}
	text, err := json.Marshal(entries)
	return string(text), err
}
