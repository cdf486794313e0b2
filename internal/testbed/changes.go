package testbed

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// noise is the fields that change without telling a reader anything.
var noise = []string{
	"managedFields", "resourceVersion", "generation", "observedGeneration", "containerStatuses",
	"lastTransitionTime", "lastHeartbeatTime", "lastProbeTime", "lastPhaseTransitionTime", "startTime",
}

// Changes lists what changed, as "CREATED", "GONE" or sorted "path=value"
// items. A condition reads as "status.conditions.Ready.status=True", and a
// removed field has no value.
func (e Entry) Changes() []string {
	switch {
	case e.Gone:
		return []string{"GONE"}
	case e.Old == nil:
		return []string{"CREATED"}
	}
	before, after := flatten(e.Old), flatten(e.Object)
	for path := range before {
		if _, ok := after[path]; !ok {
			after[path] = ""
		}
	}
	var changes []string
	for _, path := range slices.Sorted(maps.Keys(after)) {
		if before[path] != after[path] {
			changes = append(changes, path+"="+after[path])
		}
	}
	return changes
}

func flatten(object metav1.Object) map[string]string {
	fields := map[string]string{}
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(object)
	if err != nil {
		return map[string]string{"error": err.Error()}
	}
	var walk func(path string, value any)
	walk = func(path string, value any) {
		switch value := value.(type) {
		case nil:
		case map[string]any:
			for key, child := range value {
				if !slices.Contains(noise, key) {
					walk(path+"."+key, child)
				}
			}
		case []any:
			if !strings.HasSuffix(path, ".conditions") {
				fields[path[1:]] = fmt.Sprint(value)
				return
			}
			for _, item := range value {
				condition, _ := item.(map[string]any)
				walk(fmt.Sprint(path, ".", condition["type"]), map[string]any{"status": condition["status"], "reason": condition["reason"]})
			}
		default:
			fields[path[1:]] = fmt.Sprint(value)
		}
	}
	walk("", content)
	return fields
}
