// Package crds installs the custom resources of upstream projects. Each YAML
// file here holds one project's, written for belay's tests and no larger than
// they need.
package crds

import (
	"bytes"
	"cmp"
	"context"
	"embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/dynamic"
)

//go:embed *.yaml
var own embed.FS

var definitions = schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"}

// Upstream returns $BELAY_UPSTREAM: a folder with upstream's real CRDs under
// crds/ and recordings under observed/, or "".
func Upstream() string { return os.Getenv("BELAY_UPSTREAM") }

// LonghornVersion returns $BELAY_LONGHORN, which picks among Upstream's CRDs.
func LonghornVersion() string { return cmp.Or(os.Getenv("BELAY_LONGHORN"), "v1.11.3") }

// Install creates the CRDs of projects, named as the files here without
// ".yaml", and returns their resources once they are served. Upstream's real
// CRDs replace those of the same name.
func Install(ctx context.Context, client dynamic.Interface, projects ...string) ([]schema.GroupVersionResource, error) {
	var all []*unstructured.Unstructured
	for _, project := range projects {
		loaded, err := load(project)
		if err != nil {
			return nil, fmt.Errorf("CRDs of %s: %w", project, err)
		}
		all = append(all, loaded...)
	}
	resources := make([]schema.GroupVersionResource, len(all))
	group, ctx := errgroup.WithContext(ctx)
	for i, crd := range all {
		resources[i] = storedResource(crd)
		group.Go(func() error {
			if err := install(ctx, client, crd); err != nil {
				return fmt.Errorf("install CRD %s: %w", crd.GetName(), err)
			}
			return nil
		})
	}
	return resources, group.Wait()
}

func install(ctx context.Context, client dynamic.Interface, crd *unstructured.Unstructured) error {
	if _, err := client.Resource(definitions).Create(ctx, crd, metav1.CreateOptions{}); err != nil {
		return err
	}
	return wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, 2*time.Minute, true, func(ctx context.Context) (bool, error) {
		_, err := client.Resource(storedResource(crd)).List(ctx, metav1.ListOptions{})
		if apierrors.IsNotFound(err) || apierrors.IsTooManyRequests(err) {
			return false, nil
		}
		return true, err
	})
}

func storedResource(crd *unstructured.Unstructured) schema.GroupVersionResource {
	plural, group, _ := strings.Cut(crd.GetName(), ".")
	resource := schema.GroupVersionResource{Group: group, Resource: plural}
	field, _, _ := unstructured.NestedFieldNoCopy(crd.Object, "spec", "versions")
	versions, _ := field.([]any)
	for _, entry := range versions {
		if version, ok := entry.(map[string]any); ok && version["storage"] == true {
			resource.Version, _ = version["name"].(string)
		}
	}
	return resource
}

func load(project string) ([]*unstructured.Unstructured, error) {
	crds, err := decodeFiles(own, project+".yaml")
	// One release's schemas would prune what another's virt-controller writes.
	if err != nil || Upstream() == "" || project == "kubevirt" && VirtController() != "" {
		return crds, err
	}
	folder := project + "*"
	if project == "longhorn" {
		folder = project + "-" + LonghornVersion()
	}
	upstream, err := decodeFiles(os.DirFS(filepath.Join(Upstream(), "crds")), folder+"/*.yaml")
	if errors.Is(err, fs.ErrNotExist) && !slices.Contains([]string{"kubevirt", "longhorn"}, project) {
		return crds, nil
	}
	if err != nil {
		return nil, fmt.Errorf("BELAY_UPSTREAM is %s: %w", Upstream(), err)
	}
	for i, crd := range crds {
		if j := slices.IndexFunc(upstream, func(u *unstructured.Unstructured) bool { return u.GetName() == crd.GetName() }); j >= 0 {
			crds[i] = upstream[j]
		}
	}
	return crds, nil
}

func decodeFiles(files fs.FS, pattern string) ([]*unstructured.Unstructured, error) {
	names, err := fs.Glob(files, pattern)
	if err != nil || len(names) == 0 {
		return nil, fmt.Errorf("%s: %w", pattern, cmp.Or(err, fs.ErrNotExist))
	}
	var objects []*unstructured.Unstructured
	for _, name := range names {
		text, err := fs.ReadFile(files, name)
		if err != nil {
			return nil, err
		}
		for decoder := yaml.NewYAMLToJSONDecoder(bytes.NewReader(text)); ; {
			object := &unstructured.Unstructured{}
			if err := decoder.Decode(&object.Object); errors.Is(err, io.EOF) {
				break
			} else if err != nil {
				return nil, fmt.Errorf("%s: %w", name, err)
			}
			if len(object.Object) > 0 {
				objects = append(objects, object)
			}
		}
	}
	return objects, nil
}
