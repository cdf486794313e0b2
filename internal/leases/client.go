package leases

import (
	"context"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
)

// Client reaches the Leases of one namespace. client-go's
// clientset.CoordinationV1().Leases(namespace) is one.
type Client interface {
	Get(ctx context.Context, name string, opts metav1.GetOptions) (*coordinationv1.Lease, error)
	List(ctx context.Context, opts metav1.ListOptions) (*coordinationv1.LeaseList, error)
	Watch(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error)
	Create(ctx context.Context, lease *coordinationv1.Lease, opts metav1.CreateOptions) (*coordinationv1.Lease, error)
	Update(ctx context.Context, lease *coordinationv1.Lease, opts metav1.UpdateOptions) (*coordinationv1.Lease, error)
	Delete(ctx context.Context, name string, opts metav1.DeleteOptions) error
}

// dynamicClient is a Client over the host's dynamic client. Its watch yields
// unstructured objects, which eventLease converts.
type dynamicClient struct{ leases dynamic.ResourceInterface }

func (c dynamicClient) Get(ctx context.Context, name string, opts metav1.GetOptions) (*coordinationv1.Lease, error) {
	return typed(c.leases.Get(ctx, name, opts))
}

func (c dynamicClient) List(ctx context.Context, opts metav1.ListOptions) (*coordinationv1.LeaseList, error) {
	found, err := c.leases.List(ctx, opts)
	if err != nil {
		return nil, err
	}
	list := &coordinationv1.LeaseList{
		ListMeta: metav1.ListMeta{ResourceVersion: found.GetResourceVersion(), Continue: found.GetContinue()},
		Items:    make([]coordinationv1.Lease, len(found.Items)),
	}
	for i := range found.Items {
		item, err := typed(&found.Items[i], nil)
		if err != nil {
			return nil, err
		}
		list.Items[i] = *item
	}
	return list, nil
}

func (c dynamicClient) Watch(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
	return c.leases.Watch(ctx, opts)
}

func (c dynamicClient) Create(ctx context.Context, lease *coordinationv1.Lease, opts metav1.CreateOptions) (*coordinationv1.Lease, error) {
	obj, err := untyped(lease)
	if err != nil {
		return nil, err
	}
	return typed(c.leases.Create(ctx, obj, opts))
}

func (c dynamicClient) Update(ctx context.Context, lease *coordinationv1.Lease, opts metav1.UpdateOptions) (*coordinationv1.Lease, error) {
	obj, err := untyped(lease)
	if err != nil {
		return nil, err
	}
	return typed(c.leases.Update(ctx, obj, opts))
}

func (c dynamicClient) Delete(ctx context.Context, name string, opts metav1.DeleteOptions) error {
	return c.leases.Delete(ctx, name, opts)
}

func eventLease(event watch.Event) (*coordinationv1.Lease, error) {
	if event.Type != watch.Error {
		switch obj := event.Object.(type) {
		case *coordinationv1.Lease:
			return obj, nil
		case *unstructured.Unstructured:
			return typed(obj, nil)
		}
	}
	return nil, apierrors.FromObject(event.Object)
}
