package bundle

import (
	"archive/zip"
	"bytes"
	"cmp"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const podsFile = "b/yamls/namespaced/default/v1/pods.yaml"

func listOf(kind string, names ...string) string {
	text := "apiVersion: v1\nitems:\n"
	for _, name := range names {
		text += "- {apiVersion: v1, kind: " + kind + ", metadata: {name: " + name + "}}\n"
	}
	return text + "kind: List\n"
}

func sound() map[string]string {
	return map[string]string{
		"b/metadata.yaml":                          "bundlecreatedat: \"2025-03-04T05:06:07Z\"\n",
		"b/yamls/cluster/v1/nodes.yaml":            listOf("Node", "a"),
		"b/yamls/cluster/v1/namespaces.yaml":       listOf("Namespace", "default", "tenant", "fleet"),
		"b/yamls/namespaced/fleet/v1/secrets.yaml": listOf("Secret", "plan"),
		podsFile: listOf("Pod", `p, creationTimestamp: "null", labels: {empty: "null"}, annotations: {quote: 'say "a"null'}`),
	}
}

func archive(t *testing.T, files map[string]string, raw ...*zip.FileHeader) []byte {
	var data bytes.Buffer
	w := zip.NewWriter(&data)
	for name, text := range files {
		file, _ := w.CreateHeader(&zip.FileHeader{Name: name})
		_, _ = file.Write([]byte(text))
	}
	for _, header := range raw {
		_, _ = w.CreateRaw(header)
	}
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	return data.Bytes()
}

func open(t *testing.T, data []byte) (*Bundle, error) {
	path := filepath.Join(t.TempDir(), "bundle.zip")
	if err := os.WriteFile(path, data, 0o600); err != nil {
		t.Fatal(err)
	}
	b, err := Open(path)
	if err == nil {
		t.Cleanup(func() { _ = b.Close() })
	}
	if entries, _ := os.ReadDir(filepath.Dir(path)); len(entries) != 1 {
		t.Errorf("beside the bundle lie %v", entries)
	}
	return b, err
}

var pods = corev1.SchemeGroupVersion.WithResource("pods")

func TestABundleReadsAsItsClusterDid(t *testing.T) {
	files := sound()
	files["b/bundleGenerationError.log"] = "Failed to get /api/v1/namespaces/default/events: timed out\n"
	files["../outside"], files["__MACOSX/b/._metadata.yaml"] = "x", "x"
	// As it is after a stay on Windows.
	files[podsFile] = "\ufeff" + strings.ReplaceAll(files[podsFile], "\n", "\r\n")
	b, err := open(t, archive(t, files))
	if err != nil {
		t.Fatal(err)
	}
	if !b.Time.Equal(time.Date(2025, 3, 4, 5, 6, 7, 0, time.UTC)) || !slices.Equal(b.Omitted, []string{"tenant", "fleet"}) {
		t.Errorf("it is of %s, and omits %v", b.Time, b.Omitted)
	}
	pod, err := b.Resource(pods).Namespace("default").Get(t.Context(), "p", metav1.GetOptions{})
	if err != nil || !maps.Equal(pod.GetLabels(), map[string]string{"empty": ""}) || pod.GetAnnotations()["quote"] != `say "a"` || len(pod.Object["metadata"].(map[string]any)) != 3 {
		t.Errorf("got %v and %v", pod, err)
	}
	if err := b.Resource(pods).Namespace("default").Delete(t.Context(), "p", metav1.DeleteOptions{}); err == nil || !strings.Contains(err.Error(), "can only be read") {
		t.Errorf("a write gave %v", err)
	}
	_, omitted := b.Resource(pods).Namespace("tenant").List(t.Context(), metav1.ListOptions{})
	_, failed := b.Resource(corev1.SchemeGroupVersion.WithResource("events")).List(t.Context(), metav1.ListOptions{})
	if !apierrors.IsForbidden(omitted) || !apierrors.IsForbidden(failed) {
		t.Errorf("what is unknown gave %v and %v", omitted, failed)
	}
}

func TestABadBundleIsRefusedWithItsCause(t *testing.T) {
	with := func(name, text string, raw ...*zip.FileHeader) []byte {
		files := sound()
		if files[name] = text; text == "" {
			delete(files, name)
		}
		return archive(t, files, raw...)
	}
	whole := archive(t, sound())
	for _, test := range []struct {
		data []byte
		want string
	}{
		{whole[:len(whole)/2], "it is cut short"},
		{nil, "no zip file"},
		{with("b/metadata.yaml", ""), "one metadata.yaml"},
		{with("b/metadata.yaml", "bundlecreatedat: soon"), "no time"},
		{with("b/yamls/cluster/v1/nodes.yaml", ""), "no yamls/cluster/v1/nodes.yaml"},
		{with(podsFile, ""), "has no namespace"},
		{with(podsFile, strings.TrimSuffix(listOf("Pod", "p"), "kind: List\n")), "pods.yaml is cut short"},
		{with(podsFile, "items: [{"), "pods.yaml is cut short"},
		{with(podsFile, "", &zip.FileHeader{Name: podsFile}), "pods.yaml is cut short"},
		{with(podsFile, "", &zip.FileHeader{Name: podsFile, UncompressedSize64: maxFile + 1}), "over the limit of 256 MiB"},
		{bytes.Replace(whole, []byte("say"), []byte("pay"), 1), "pods.yaml is damaged"},
	} {
		b, err := open(t, test.data)
		if err == nil {
			_, err = b.Resource(pods).List(t.Context(), metav1.ListOptions{})
		}
		if !strings.Contains(cmp.Or(err, os.ErrExist).Error(), test.want) {
			t.Errorf("got %v, want %q", err, test.want)
		}
	}
	b, _ := open(t, whole)
	b.budget = 10
	if _, err := b.Resource(pods).List(t.Context(), metav1.ListOptions{}); err == nil || !strings.Contains(err.Error(), "over the limit of 1024 MiB") {
		t.Errorf("past the limit for all files: %v", err)
	}
}
