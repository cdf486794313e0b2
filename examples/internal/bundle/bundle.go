// Package bundle reads a support bundle of rancher/support-bundle-kit, which Harvester
// and Longhorn use, as if it were a cluster. It unpacks nothing, and writes nothing.
package bundle

import (
	"archive/zip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/yaml"
)

// The most YAML that is read: from one file, and from all. Logs are never opened.
const (
	maxFile  = 256 << 20
	maxTotal = 1 << 30
)

// Bundle is a read-only dynamic.Interface.
type Bundle struct {
	// Time is when its collection began.
	Time time.Time
	// Omitted are the cluster's namespaces that it leaves out.
	Omitted []string

	io.Closer
	path     string
	files    fs.FS
	included []string
	// failed holds the API paths that the collector could not list.
	failed map[string]bool

	mu     sync.Mutex
	budget int64
	lists  map[string][]unstructured.Unstructured
}

// Open reads the bundle's outline. The path is a zip file, its unpacked folder, or the
// folder that holds just that.
func Open(at string) (*Bundle, error) {
	b := &Bundle{path: at, budget: maxTotal, failed: map[string]bool{}, lists: map[string][]unstructured.Unstructured{}}
	info, err := os.Stat(at)
	if err != nil {
		return nil, fmt.Errorf("open the support bundle: %w", err)
	}
	if info.IsDir() {
		root, err := os.OpenRoot(at) // It follows no link out of the folder.
		if err != nil {
			return nil, b.fail(err)
		}
		b.files, b.Closer = root.FS(), root
	} else {
		archive, err := zip.OpenReader(at)
		if errors.Is(err, zip.ErrFormat) {
			return nil, b.fail(errors.New("it is cut short, is one part of several, or is no zip file"))
		} else if err != nil {
			return nil, b.fail(err)
		}
		b.files, b.Closer = archive, archive
	}
	if err := b.outline(); err != nil {
		return nil, errors.Join(err, b.Close())
	}
	return b, nil
}

func (b *Bundle) fail(err error) error { return fmt.Errorf("support bundle %s: %w", b.path, err) }

var failedList = regexp.MustCompile(`(?m)^Failed to (?:get|parse objects received from) (/\S+): `)

func (b *Bundle) outline() error {
	found, _ := fs.Glob(b.files, "metadata.yaml")
	if len(found) == 0 {
		found, _ = fs.Glob(b.files, "*/metadata.yaml")
	}
	if len(found) != 1 {
		return b.fail(fmt.Errorf("it should hold one metadata.yaml, beside a folder yamls, and holds %d", len(found)))
	}
	var err error
	if b.files, err = fs.Sub(b.files, path.Dir(found[0])); err != nil {
		return b.fail(err)
	}
	text, err := b.read("metadata.yaml")
	if err != nil {
		return err
	}
	var metadata struct{ BundleCreatedAt time.Time }
	if err := yaml.Unmarshal(text, &metadata); err != nil || metadata.BundleCreatedAt.IsZero() {
		return b.fail(errors.New("its metadata.yaml has no time in bundlecreatedat"))
	}
	b.Time = metadata.BundleCreatedAt

	if text, err = b.read("bundleGenerationError.log"); err != nil {
		return err
	}
	for _, match := range failedList.FindAllSubmatch(text, -1) {
		b.failed[string(match[1])] = true
	}
	for _, resource := range []string{"nodes", "namespaces"} {
		if items, err := b.items("", schema.GroupVersionResource{Version: "v1", Resource: resource}); err != nil {
			return err
		} else if len(items) == 0 {
			return b.fail(fmt.Errorf("it is cut short: it has no yamls/cluster/v1/%s.yaml", resource))
		}
	}
	namespaces, _ := b.items("", schema.GroupVersionResource{Version: "v1", Resource: "namespaces"})
	for _, namespace := range namespaces {
		// Harvester adds Secrets from a namespace that is otherwise left out.
		files, _ := fs.Glob(b.files, path.Join("yamls/namespaced", namespace.GetName(), "*/*"))
		if slices.ContainsFunc(files, func(name string) bool { return !strings.HasSuffix(name, "/v1/secrets.yaml") }) {
			b.included = append(b.included, namespace.GetName())
		} else {
			b.Omitted = append(b.Omitted, namespace.GetName())
		}
	}
	if len(b.included) == 0 {
		return b.fail(errors.New("it is cut short: yamls/namespaced has no namespace"))
	}
	return nil
}

// read returns nil for a file that does not exist. A zip's reader holds a file to its stated size.
func (b *Bundle) read(name string) ([]byte, error) {
	info, err := fs.Stat(b.files, name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, b.fail(err)
	case !info.Mode().IsRegular():
		return nil, b.fail(fmt.Errorf("%s is not a plain file", name))
	case info.Size() < 0 || info.Size() > maxFile:
		return nil, b.fail(fmt.Errorf("%s is over the limit of %d MiB for one file", name, maxFile>>20))
	}
	if b.budget -= info.Size(); b.budget < 0 {
		return nil, b.fail(fmt.Errorf("its objects are over the limit of %d MiB", maxTotal>>20))
	}
	text, err := fs.ReadFile(b.files, name)
	if err != nil {
		return nil, b.fail(fmt.Errorf("%s is damaged: %w", name, err))
	}
	return text, nil
}

// items returns one file's objects. The collector writes no file for an empty list.
func (b *Bundle) items(namespace string, resource schema.GroupVersionResource) ([]unstructured.Unstructured, error) {
	folder := "yamls/cluster"
	if namespace != "" {
		folder = "yamls/namespaced/" + namespace
	}
	name := path.Join(folder, resource.GroupVersion().String(), resource.Resource+".yaml")
	b.mu.Lock()
	defer b.mu.Unlock()
	if items, read := b.lists[name]; read {
		return items, nil
	}
	text, err := b.read(name)
	if text == nil || err != nil {
		return nil, err
	}
	items, err := decode(text)
	if err != nil {
		return nil, b.fail(fmt.Errorf("%s is cut short or damaged: %w", name, err))
	}
	b.lists[name] = items
	return items, nil
}

func decode(text []byte) ([]unstructured.Unstructured, error) {
	text, err := yaml.YAMLToJSON(text)
	if err != nil {
		// The parser's own words can quote the file.
		return nil, errors.New("it is not YAML")
	}
	// The collector sorts its keys, so a list's kind comes after its items.
	var list unstructured.UnstructuredList
	if err := list.UnmarshalJSON(text); err != nil || list.GetKind() != "List" {
		return nil, errors.New("it does not end as a List")
	}
	for _, item := range list.Items {
		restore(item.Object, false)
	}
	return list.Items, nil
}

// restore undoes the collector's rewriting of every null and every empty string as "null",
// which also hits a string that ends in a quotation mark, and JSON inside a string.
func restore(value any, keepKeys bool) any {
	switch value := value.(type) {
	case map[string]any:
		for key, child := range value {
			if child == "null" && !keepKeys {
				delete(value, key)
			} else {
				value[key] = restore(child, slices.Contains([]string{"labels", "annotations", "matchLabels", "data"}, key))
			}
		}
	case []any:
		for i, child := range value {
			value[i] = restore(child, false)
		}
	case string:
		if value == "null" || strings.HasSuffix(value, `"null`) {
			value = strings.TrimSuffix(value, "null")
		}
		return strings.ReplaceAll(value, `":"null",`, `":null,`)
	}
	return value
}
