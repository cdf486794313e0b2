// Package standin holds what the stand-ins for kubelet, the CSI attacher,
// KubeVirt and Longhorn share: clients, watches, time, machines, admission and
// the ground truth. Nothing here knows of belay.
package standin

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

// The built-in resources that stand-ins watch. Their events carry typed objects.
var (
	Pods              = schema.GroupVersionResource{Version: "v1", Resource: "pods"}
	Nodes             = schema.GroupVersionResource{Version: "v1", Resource: "nodes"}
	Claims            = schema.GroupVersionResource{Version: "v1", Resource: "persistentvolumeclaims"}
	PersistentVolumes = schema.GroupVersionResource{Version: "v1", Resource: "persistentvolumes"}
	VolumeAttachments = schema.GroupVersionResource{Group: "storage.k8s.io", Version: "v1", Resource: "volumeattachments"}
	Leases            = schema.GroupVersionResource{Group: "coordination.k8s.io", Version: "v1", Resource: "leases"}
)

// Clients act with full rights, and without a rate limit.
type Clients struct {
	Kube    kubernetes.Interface
	Dynamic dynamic.Interface
}

// Cluster is what all worlds on one control plane share.
type Cluster struct {
	// Authors knows who made each write that went through this process.
	Authors *Authors

	config    *rest.Config
	ctx       context.Context
	stop      context.CancelFunc
	typed     informers.SharedInformerFactory
	custom    dynamicinformer.DynamicSharedInformerFactory
	admission *admissionServer

	mu      sync.Mutex
	clients map[string]Clients
	watched map[schema.GroupVersionResource]informers.GenericInformer
}

// NewCluster connects with an administrator's configuration.
func NewCluster(config *rest.Config) (*Cluster, error) {
	kube, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	return &Cluster{
		Authors:   &Authors{},
		config:    config,
		ctx:       ctx,
		stop:      stop,
		typed:     informers.NewSharedInformerFactory(kube, 0),
		custom:    dynamicinformer.NewDynamicSharedInformerFactory(dynamic.NewForConfigOrDie(config), 0),
		admission: newAdmissionServer(),
		clients:   map[string]Clients{},
		watched:   map[schema.GroupVersionResource]informers.GenericInformer{},
	}, nil
}

// Close stops the watches and the admission server.
func (c *Cluster) Close() {
	c.stop()
	c.admission.Close()
}

// As returns clients that write as author, such as "virt-controller". That is
// the user whom webhooks see, the field manager, and the journal's writer.
func (c *Cluster) As(author string) Clients {
	c.mu.Lock()
	defer c.mu.Unlock()
	if clients, ok := c.clients[author]; ok {
		return clients
	}
	config := c.ConfigAs(author)
	c.clients[author] = Clients{kubernetes.NewForConfigOrDie(config), dynamic.NewForConfigOrDie(config)}
	return c.clients[author]
}

// ConfigAs is the configuration of the clients that As returns.
func (c *Cluster) ConfigAs(author string) *rest.Config {
	config := rest.CopyConfig(c.config)
	config.UserAgent = author
	config.ContentType = "application/json"
	config.Impersonate = rest.ImpersonationConfig{UserName: author, Groups: []string{"system:masters"}}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return c.Authors.Transport(author, next) })
	return config
}

// Informer returns the one informer of a resource, started and synced. It holds
// the objects of every world: typed if built in, otherwise unstructured.
func (c *Cluster) Informer(resource schema.GroupVersionResource) (informers.GenericInformer, error) {
	informer := c.startInformer(resource)
	deadline := time.Now().Add(time.Minute)
	for !informer.Informer().HasSynced() {
		if time.Now().After(deadline) || c.ctx.Err() != nil {
			return nil, fmt.Errorf("cannot list %s: is its CRD named in the testbed's options?", resource.GroupResource())
		}
		time.Sleep(5 * time.Millisecond)
	}
	return informer, nil
}

// Preload starts several informers at once, and waits for them.
func (c *Cluster) Preload(resources ...schema.GroupVersionResource) error {
	for _, resource := range resources {
		c.startInformer(resource)
	}
	for _, resource := range resources {
		if _, err := c.Informer(resource); err != nil {
			return err
		}
	}
	return nil
}

func (c *Cluster) startInformer(resource schema.GroupVersionResource) informers.GenericInformer {
	c.mu.Lock()
	defer c.mu.Unlock()
	if informer, ok := c.watched[resource]; ok {
		return informer
	}
	informer, err := c.typed.ForResource(resource)
	if err != nil {
		informer = c.custom.ForResource(resource)
	}
	// Tests stop the API server on purpose, and the reflector retries by itself.
	_ = informer.Informer().SetWatchErrorHandler(func(*cache.Reflector, error) {})
	c.typed.Start(c.ctx.Done())
	c.custom.Start(c.ctx.Done())
	c.watched[resource] = informer
	return informer
}

// Informers returns those that have been asked for so far.
func (c *Cluster) Informers() map[schema.GroupVersionResource]informers.GenericInformer {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.watched)
}
