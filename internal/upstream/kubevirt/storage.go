package kubevirt

import (
	"cmp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
)

// ClaimsByVolume returns the claim of each volume that a storage migration can copy.
func (s *VMISpec) ClaimsByVolume() map[string]string {
	claims := map[string]string{}
	for _, v := range s.Volumes {
		if claim := cmp.Or(v.PersistentVolumeClaim.ClaimName, v.DataVolume.Name); claim != "" {
			claims[v.Name] = claim
		}
	}
	return claims
}

// Has reports whether the conditions include one of that type and status.
func Has(conditions []Condition, conditionType, status string) bool {
	return slices.ContainsFunc(conditions, func(c Condition) bool { return c.Type == conditionType && c.Status == status })
}

// A hold is a migration whose target pod fits no node. KubeVirt admits no other
// migration beside an unfinished one, and makes no target pod while a VMI has two
// launchers, so a VMI whose hold has its pod cannot move.
const (
	holdPrefix = "belay-hold-"
	// LabelNoSuchNode is what a hold asks of a node. The policy belay-migration-gate names it too.
	LabelNoSuchNode = "cancellation.harvesterhci.io/no-such-node"
)

// AnnotationNoUpdates on a VMI has the workload updater make no migration for it, unless its
// launcher is outdated, and delete any that it has made. KubeVirt has had it since 1.3, for its
// own tests, so no guest's safety may rest on it.
const AnnotationNoUpdates = "kubevirt.io/testWorkloadUpdateMigrationAbortion"

// HoldName returns the name of a VMI's hold.
func HoldName(vmi types.UID) string { return holdPrefix + string(vmi) }

// IsHold reports whether the migration is a hold.
func (m *Migration) IsHold() bool { return strings.HasPrefix(m.Name, holdPrefix) }

// NewHold returns a VMI's hold. KubeVirt knows addedNodeSelector from 1.6, so create it
// with strict field validation: without that field, it would move the guest.
func NewHold(vmi *VMI) *unstructured.Unstructured {
	const tenYears = "315360000"
	return &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": GroupVersion.String(), "kind": Migrations.Kind,
		"metadata": map[string]any{
			"namespace": vmi.Namespace, "name": HoldName(vmi.UID),
			// KubeVirt would give the pod up after five minutes, whether or not that is safe by then.
			"annotations": map[string]any{
				"kubevirt.io/migrationUnschedulablePodTimeoutSeconds": tenYears,
				"kubevirt.io/migrationPendingPodTimeoutSeconds":       tenYears,
			},
		},
		"spec": map[string]any{"vmiName": vmi.Name, "addedNodeSelector": map[string]any{LabelNoSuchNode: "true"}},
	}}
}
