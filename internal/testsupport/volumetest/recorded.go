package volumetest

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"
)

// Recorded returns the objects in the files that match a pattern under the folder
// that BELAY_UPSTREAM names. Without that variable it skips the test.
func Recorded(t testing.TB, pattern string) []*unstructured.Unstructured {
	t.Helper()
	root := os.Getenv("BELAY_UPSTREAM")
	if root == "" {
		t.Skip("BELAY_UPSTREAM names no folder of upstream's CRDs and recordings")
	}
	files, err := filepath.Glob(filepath.Join(root, pattern))
	if err != nil || len(files) == 0 {
		t.Fatalf("no file matches %s in %s: %v", pattern, root, err)
	}
	var objects []*unstructured.Unstructured
	for _, file := range files {
		text, err := os.ReadFile(file)
		for decoder := yaml.NewYAMLToJSONDecoder(bytes.NewReader(text)); err == nil; {
			obj := &unstructured.Unstructured{}
			if err = decoder.Decode(obj); err == nil && obj.Object != nil {
				objects = append(objects, obj)
			}
		}
		if !errors.Is(err, io.EOF) {
			t.Fatalf("%s: %v", file, err)
		}
	}
	return objects
}
