package bundle

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
)

// Include says how to have the next bundle hold a namespace.
const Include = "To include a namespace, add it to Harvester's setting support-bundle-namespaces, and make another bundle."

// Resource implements dynamic.Interface, whose every other verb than Get and List fails.
func (b *Bundle) Resource(resource schema.GroupVersionResource) dynamic.NamespaceableResourceInterface {
	return client{ResourceInterface: nowhere.Resource(resource), bundle: b, resource: resource}
}

var nowhere = dynamic.NewForConfigOrDie(&rest.Config{Transport: refusal{}})

type refusal struct{}

func (refusal) RoundTrip(*http.Request) (*http.Response, error) {
	return nil, errors.New("a support bundle can only be read")
}

type client struct {
	dynamic.ResourceInterface
	bundle    *Bundle
	resource  schema.GroupVersionResource
	namespace string
}

func (c client) Namespace(namespace string) dynamic.ResourceInterface {
	c.namespace = namespace
	return c
}

// unknown is Forbidden, which readers already tell from empty.
func (c client) unknown(format string, args ...any) error {
	err := apierrors.NewForbidden(c.resource.GroupResource(), "", errors.New("it is not in the support bundle"))
	err.ErrStatus.Message = fmt.Sprintf(format, args...)
	return err
}

func (c client) items() (all []unstructured.Unstructured, err error) {
	b, namespaces := c.bundle, []string{c.namespace}
	if slices.Contains(b.Omitted, c.namespace) {
		return nil, c.unknown("the support bundle leaves out namespace %s", c.namespace)
	}
	if c.namespace == "" {
		namespaces = append(namespaces, b.included...)
	}
	for _, namespace := range namespaces {
		url := "/apis/" + c.resource.GroupVersion().String()
		if c.resource.Group == "" {
			url = "/api/v1"
		}
		if namespace != "" {
			url = path.Join(url, "namespaces", namespace)
		}
		if b.failed[path.Join(url, c.resource.Resource)] {
			return nil, c.unknown("the support bundle's collector failed to list %s: see its bundleGenerationError.log", c.resource.GroupResource())
		}
		items, err := b.items(namespace, c.resource)
		if err != nil {
			return nil, err
		}
		all = append(all, items...)
	}
	return all, nil
}

func (c client) Get(_ context.Context, name string, _ metav1.GetOptions, _ ...string) (*unstructured.Unstructured, error) {
	items, err := c.items()
	if err != nil {
		return nil, err
	}
	for _, item := range items {
		if item.GetName() == name {
			return item.DeepCopy(), nil
		}
	}
	return nil, apierrors.NewNotFound(c.resource.GroupResource(), name)
}

func (c client) List(_ context.Context, opts metav1.ListOptions) (*unstructured.UnstructuredList, error) {
	items, err := c.items()
	byLabel, badLabel := labels.Parse(opts.LabelSelector)
	byField, badField := fields.ParseSelector(opts.FieldSelector)
	if err != nil {
		return nil, err
	} else if err := errors.Join(badLabel, badField); err != nil {
		return nil, err
	}
	list := &unstructured.UnstructuredList{}
	for _, item := range items {
		node, _, _ := unstructured.NestedString(item.Object, "spec", "nodeName")
		if byLabel.Matches(labels.Set(item.GetLabels())) && byField.Matches(fields.Set{"spec.nodeName": node}) {
			list.Items = append(list.Items, *item.DeepCopy())
		}
	}
	return list, nil
}
