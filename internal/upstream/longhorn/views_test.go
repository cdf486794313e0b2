package longhorn_test

import (
	"reflect"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// A misspelt field would read as empty, and so as "no migration".
func TestEveryFieldIsInLonghornsCRDs(t *testing.T) {
	views := map[string]any{
		longhorn.Volumes.GVR.Resource:     longhorn.Volume{},
		longhorn.Attachments.GVR.Resource: longhorn.Attachment{},
		longhorn.Engines.GVR.Resource:     longhorn.Engine{},
		longhorn.Replicas.GVR.Resource:    longhorn.Replica{},
		longhorn.Nodes.GVR.Resource:       longhorn.Node{},
	}
	// These came with the v2 data engine: in Longhorn 1.6, 1.8 and 1.12.
	later := map[string]bool{
		"longhorn-v1.5.5 volumes.spec.dataEngine":           true,
		"longhorn-v1.5.5 replicas.spec.migrationEngineName": true,
		"volumes.status.currentEngineNodeID":                true,
		"volumes.status.switchoverState":                    true,
	}
	for _, release := range []string{"longhorn-v1.5.5", "longhorn-v1.11.3"} {
		for resource, view := range views {
			crd := volumetest.Recorded(t, "crds/"+release+"/"+resource+".yaml")[0]
			versions, _, _ := unstructured.NestedSlice(crd.Object, "spec", "versions")
			schema := field(versions[0].(map[string]any), "schema", "openAPIV3Schema")
			for _, path := range missing(release+" "+resource, reflect.TypeOf(view), schema) {
				// A kube.Condition also has other projects' name for its time.
				if !later[path] && !later[strings.TrimPrefix(path, release+" ")] && !strings.HasSuffix(path, ".conditions[].lastUpdateTime") {
					t.Errorf("%s is not in the CRD, or has another type there", path)
				}
			}
		}
	}
}

func field(obj map[string]any, path ...string) map[string]any {
	found, _, _ := unstructured.NestedMap(obj, path...)
	return found
}

func missing(path string, view reflect.Type, schema map[string]any) (paths []string) {
	types := map[reflect.Kind]string{
		reflect.String: "string", reflect.Bool: "boolean", reflect.Int64: "integer",
		reflect.Slice: "array", reflect.Map: "object", reflect.Struct: "object",
	}
	if schema["type"] != types[view.Kind()] {
		return []string{path}
	}
	switch view.Kind() {
	case reflect.Slice:
		return missing(path+"[]", view.Elem(), field(schema, "items"))
	case reflect.Map:
		return missing(path+"[]", view.Elem(), field(schema, "additionalProperties"))
	case reflect.Struct:
		for i := range view.NumField() {
			if name := view.Field(i).Tag.Get("json"); name != "metadata" {
				paths = append(paths, missing(path+"."+name, view.Field(i).Type, field(schema, "properties", name))...)
			}
		}
	}
	return paths
}
