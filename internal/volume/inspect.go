package volume

import (
	"context"
	"errors"
	"fmt"
	"slices"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
)

var csiNodes = kube.Resource[storagev1.CSINode]{GVR: storagev1.SchemeGroupVersion.WithResource("csinodes"), Kind: "CSINode"}

// InspectOptions configure an [Inspector].
type InspectOptions struct {
	// Backends are the storage systems to ask, at most one for each driver.
	Backends []Backend
	// Evidence says which nodes are fenced. Without it, none is.
	Evidence fencing.Reader
}

// Inspector reports on volumes, and writes nothing.
//
// It needs get and list on pods, nodes, persistentvolumeclaims,
// persistentvolumes, volumeattachments and csinodes; list on
// virtualmachineinstances if any VM runs; and what its backends need.
type Inspector struct {
	reader   Reader
	backends map[string]Backend
	evidence fencing.Reader
}

// NewInspector returns an Inspector. It does no I/O.
func NewInspector(host belay.Host, opts InspectOptions) (*Inspector, error) {
	reader, err := NewReader(host)
	if err != nil {
		return nil, err
	}
	backends := map[string]Backend{}
	for _, backend := range opts.Backends {
		if backend == nil {
			return nil, errors.New("a volume backend is nil")
		}
		if backends[backend.Driver()] != nil {
			return nil, fmt.Errorf("two volume backends serve driver %s", backend.Driver())
		}
		backends[backend.Driver()] = backend
	}
	return &Inspector{reader: *reader, backends: backends, evidence: opts.Evidence}, nil
}

// All reports on every CSI volume and every VolumeAttachment in the cluster. It
// makes requests per kind of object, not per volume.
func (i *Inspector) All(ctx context.Context) ([]Report, error) {
	c, err := i.listAll(ctx, "")
	if err != nil {
		return nil, err
	}
	if c.claims, err = kube.Claims.List(ctx, i.reader.client, "", kube.All); err != nil {
		return nil, err
	}
	return i.finish(ctx, c.reports(), func(a Attachment) bool { return !a.NodeReady })
}

// Claims reports on the named claims, in the order given. It reads each claim and
// its PersistentVolume by name, so for many use All.
func (i *Inspector) Claims(ctx context.Context, namespace string, names ...string) ([]Report, error) {
	if namespace == "" {
		return nil, errors.New("inspect claims: the namespace is empty")
	}
	claims, err := i.reader.Claims(ctx, namespace, names...)
	if err != nil || len(claims) == 0 {
		return nil, err
	}
	c := &cluster{backends: map[string]map[string]BackendState{}}
	for driver, handles := range handlesByDriver(Bound(claims)) {
		if err := i.observe(ctx, c, driver, handles...); err != nil {
			return nil, err
		}
	}
	if err := i.readKubernetes(ctx, c, namespace, ""); err != nil {
		return nil, err
	}
	return i.finish(ctx, c.reportsOf(claims), func(Attachment) bool { return true })
}

// listAll reads every volume. Given a node, it reads only that node's pods, and
// so can speak of no other.
func (i *Inspector) listAll(ctx context.Context, node string) (*cluster, error) {
	c := &cluster{only: node, backends: map[string]map[string]BackendState{}}
	for driver := range i.backends {
		if err := i.observe(ctx, c, driver); err != nil {
			return nil, err
		}
	}
	if err := i.readKubernetes(ctx, c, "", node); err != nil {
		return nil, err
	}
	var err error
	c.pvs, err = kube.Volumes.List(ctx, i.reader.client, "", kube.All)
	return c, err
}

// observe records a backend's volumes, if the driver has one that is installed.
func (i *Inspector) observe(ctx context.Context, c *cluster, driver string, handles ...string) error {
	backend := i.backends[driver]
	if backend == nil {
		return nil
	}
	states, err := backend.Observe(ctx, handles...)
	if errors.Is(err, ErrBackendAbsent) {
		return nil
	}
	c.backends[driver] = states
	return err
}

func (i *Inspector) readKubernetes(ctx context.Context, c *cluster, namespace, node string) (err error) {
	client := i.reader.client
	if c.attachments, err = kube.Attachments.List(ctx, client, "", kube.All); err != nil {
		return err
	}
	filter := kube.All
	if node != "" {
		filter = kube.OnNode(node)
	}
	if c.pods, err = kube.Pods.List(ctx, client, namespace, filter); err != nil {
		return err
	}
	if c.unmounted, err = addHotplugged(ctx, client, namespace, c.pods); err != nil {
		return err
	}
	if c.nodes, err = kube.Nodes.List(ctx, client, "", kube.All); err != nil {
		return err
	}
	c.csiNodes, err = csiNodes.List(ctx, client, "", kube.All)
	return err
}

func (i *Inspector) finish(ctx context.Context, reports []Report, mayBeFenced func(Attachment) bool) ([]Report, error) {
	if err := i.recheck(ctx, reports); err != nil {
		return nil, err
	}
	if err := i.markFenced(ctx, reports, mayBeFenced); err != nil {
		return nil, err
	}
	return reports, nil
}

// recheck asks the backends again wherever they disagree with Kubernetes. An
// attach or a detach that finished between the two reads looks the same.
func (i *Inspector) recheck(ctx context.Context, reports []Report) error {
	var suspects []Volume
	for _, r := range reports {
		if slices.ContainsFunc(r.Attachments, r.disagrees) {
			suspects = append(suspects, r.Volume)
		}
	}
	later := &cluster{backends: map[string]map[string]BackendState{}}
	for driver, handles := range handlesByDriver(suspects) {
		if err := i.observe(ctx, later, driver, handles...); err != nil {
			return err
		}
	}
	for n, r := range reports {
		now := r
		now.Backend = later.backends[r.Volume.Driver][r.Volume.Handle]
		if slices.ContainsFunc(r.Attachments, func(a Attachment) bool { return r.disagrees(a) && !now.disagrees(a) }) {
			reports[n] = now
		}
	}
	return nil
}

// markFenced asks for evidence once for each node.
func (i *Inspector) markFenced(ctx context.Context, reports []Report, mayBeFenced func(Attachment) bool) error {
	if i.evidence == nil {
		return nil
	}
	fenced := map[string]*fencing.Evidence{}
	for _, r := range reports {
		for n, a := range r.Attachments {
			if _, asked := fenced[a.Node]; !asked && mayBeFenced(a) {
				evidence, err := i.evidence.Evidence(ctx, a.Node)
				if err != nil {
					return err
				}
				fenced[a.Node] = evidence
			}
			r.Attachments[n].SetEvidence(fenced[a.Node])
		}
	}
	return nil
}

// Reread returns a live report on one volume, for a write to be decided on. It covers the
// nodes, and those that could take the volume over from them. It lists nothing across the
// cluster, so it has no Claim and no Users.
func (i *Inspector) Reread(ctx context.Context, v Volume, nodes ...string) (Report, error) {
	c := &cluster{backends: map[string]map[string]BackendState{}}
	if err := i.observe(ctx, c, v.Driver, v.Handle); err != nil {
		return Report{}, err
	}
	r, covered := c.withBackend(Report{Volume: v}), sets.New(nodes...)
	for _, node := range nodes {
		if r.Backend != nil {
			covered.Insert(r.Backend.HandsOverTo(node)...)
		}
	}
	found, err := kube.Each(sets.List(covered), func(node string) ([]Attachment, error) { return i.reader.Attachments(ctx, node, v) })
	if err != nil {
		return Report{}, err
	}
	r.Attachments = slices.Concat(found...)
	return r, i.markFenced(ctx, []Report{r}, func(Attachment) bool { return true })
}

func handlesByDriver(volumes []Volume) map[string][]string {
	handles := map[string][]string{}
	for _, v := range volumes {
		handles[v.Driver] = append(handles[v.Driver], v.Handle)
	}
	return handles
}
