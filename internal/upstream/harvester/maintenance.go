package harvester

import (
	"encoding/json"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// What maintenance mode writes on a Node, from Harvester 1.3.
const (
	// AnnotationDrainRequested stands until the drain has succeeded, and so does
	// AnnotationDrainForced, which has Harvester stop the VMs that cannot migrate.
	AnnotationDrainRequested = "harvesterhci.io/drain-requested"
	AnnotationDrainForced    = "harvesterhci.io/drain-forced"
	// AnnotationMaintainStatus replaces them. It is "running" until no VM is left.
	AnnotationMaintainStatus = "harvesterhci.io/maintain-status"
)

// AnnotationStoppedFor names the node on a VM that Harvester means to start again, from
// 1.4. A VM with the strategy Shutdown gets none, nor does one that a forced drain stops.
const AnnotationStoppedFor = "harvesterhci.io/maintain-mode-strategy-node-name"

// DrainTimeout is how long one attempt at the drain goes on evicting, every five
// seconds. It does not look at the Node meanwhile.
const DrainTimeout = 240 * time.Second

// DrainRequested reports whether Harvester is to drain the node for a maintenance.
func DrainRequested(node *corev1.Node) bool {
	_, asked := node.Annotations[AnnotationDrainRequested]
	return asked
}

// EnteringMaintenance reports whether maintenance mode was asked for, and is not yet reached.
func EnteringMaintenance(node *corev1.Node) bool {
	return DrainRequested(node) || node.Annotations[AnnotationMaintainStatus] == "running"
}

// InMaintenance reports whether maintenance mode is reached.
func InMaintenance(node *corev1.Node) bool {
	return node.Annotations[AnnotationMaintainStatus] == "completed"
}

// StopsForMaintenance reports whether the VM is labelled to be stopped and not migrated.
func StopsForMaintenance(vm metav1.Object) bool {
	return strings.HasPrefix(vm.GetLabels()["harvesterhci.io/maintain-mode-strategy"], "Shutdown")
}

// OverQuota reports whether Harvester has halted the VM because its namespace's quota is used up.
func OverQuota(vm metav1.Object) bool {
	return vm.GetAnnotations()["harvesterhci.io/insufficient-resource-quota"] != ""
}

// RunStrategy returns the strategy that Harvester gives a halted VM when it is started.
func RunStrategy(vm metav1.Object) string {
	if stored := vm.GetAnnotations()["harvesterhci.io/vmRunStrategy"]; slices.Contains([]string{"Always", "Manual", "Once"}, stored) {
		return stored
	}
	return "RerunOnFailure"
}

// Authorship is who gave a field its value. It is zero if the object does not say, as
// none in a view does.
type Authorship struct {
	Harvester, Other bool
	// At is when that writer last changed anything in the object.
	At time.Time
}

// AuthorOf reads the object's managed fields. Harvester sets no user agent, so the API
// server knows it by the name of its program. A VM's Stop button writes as virt-api.
func AuthorOf(object metav1.Object, path ...string) (a Authorship) {
	keys := make([]string, len(path))
	for i, name := range path {
		keys[i] = "f:" + name
	}
	for _, entry := range object.GetManagedFields() {
		var fields map[string]any
		if entry.FieldsV1 == nil || entry.Time == nil || json.Unmarshal(entry.FieldsV1.Raw, &fields) != nil {
			continue
		}
		if _, owns, _ := unstructured.NestedFieldNoCopy(fields, keys...); owns {
			a.Other = a.Other || entry.Manager != "harvester"
			a.Harvester, a.At = !a.Other, entry.Time.Time
		}
	}
	return a
}
