package volume

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/kube"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// cluster is what an inspection read. Its methods join that into reports, in
// time that is linear in the number of objects.
type cluster struct {
	// only, if set, is the one node whose pods were read.
	only string

	backends    map[string]map[string]BackendState // by driver, then handle
	attachments []*storagev1.VolumeAttachment
	pods        []*corev1.Pod
	unmounted   map[claimOnNode]bool
	nodes       []*corev1.Node
	csiNodes    []*storagev1.CSINode
	pvs         []*corev1.PersistentVolume
	claims      []*corev1.PersistentVolumeClaim
}

// index finds a cluster's objects by what refers to them.
type index struct {
	*cluster
	node        map[string]*corev1.Node
	drivers     map[string][]storagev1.CSINodeDriver
	mountedOn   map[corev1.UniqueVolumeName][]string
	users       map[types.NamespacedName][]*corev1.Pod
	attachments map[string][]*storagev1.VolumeAttachment // by PersistentVolume
	attachment  map[string]*storagev1.VolumeAttachment   // by name
	lockedOn    map[Volume][]string                      // by driver and handle alone
}

func (c *cluster) index() index {
	x := index{
		cluster: c, node: map[string]*corev1.Node{}, drivers: map[string][]storagev1.CSINodeDriver{},
		mountedOn: map[corev1.UniqueVolumeName][]string{}, users: map[types.NamespacedName][]*corev1.Pod{},
		attachments: map[string][]*storagev1.VolumeAttachment{}, attachment: map[string]*storagev1.VolumeAttachment{},
		lockedOn: map[Volume][]string{},
	}
	for _, node := range c.nodes {
		x.node[node.Name] = node
		for _, name := range node.Status.VolumesInUse {
			x.mountedOn[name] = append(x.mountedOn[name], node.Name)
		}
	}
	for _, node := range c.csiNodes {
		x.drivers[node.Name] = node.Spec.Drivers
	}
	for _, pod := range c.pods {
		for _, name := range kube.PodClaims(pod) {
			claim := types.NamespacedName{Namespace: pod.Namespace, Name: name}
			if !slices.Contains(x.users[claim], pod) {
				x.users[claim] = append(x.users[claim], pod)
			}
		}
	}
	for _, object := range c.attachments {
		x.attachment[object.Name] = object
		if lock, locked := lh.LockIn(object); locked {
			v := Volume{Driver: lh.Driver, Handle: lock.Volume}
			x.lockedOn[v] = append(x.lockedOn[v], lock.Node)
		} else {
			x.attachments[kube.VolumeOf(object)] = append(x.attachments[kube.VolumeOf(object)], object)
		}
	}
	return x
}

// reportsOf returns a report for each claim.
func (c *cluster) reportsOf(claims []Claim) []Report {
	x := c.index()
	reports := make([]Report, len(claims))
	for n, claim := range claims {
		r := Report{Volume: claim.Volume, Claim: claim, PVMissing: claim.State == ClaimPVMissing}
		r.Shared = claim.Object != nil && isShared(claim.Object.Status.AccessModes)
		var objects []*storagev1.VolumeAttachment
		if claim.Volume.PV != "" {
			objects = x.attachments[claim.Volume.PV]
		}
		reports[n] = x.complete(r, objects, x.users[claim.NamespacedName])
	}
	return reports
}

// reports returns a report for each CSI volume, each VolumeAttachment that has
// none, and each volume that only a backend or a lock knows.
func (c *cluster) reports() []Report {
	x := c.index()
	claims := make(map[types.NamespacedName]*corev1.PersistentVolumeClaim, len(c.claims))
	for _, pvc := range c.claims {
		claims[types.NamespacedName{Namespace: pvc.Namespace, Name: pvc.Name}] = pvc
	}
	// Several PersistentVolumes can name one disk, and then share its attachments.
	users, pvs := map[corev1.UniqueVolumeName][]*corev1.Pod{}, map[string]bool{}
	for _, pv := range c.pvs {
		pvs[pv.Name] = true
		if v, isCSI := FromPV(pv); isCSI {
			users[v.uniqueName()] = append(users[v.uniqueName()], x.users[v.Claim]...)
		}
	}

	reports := make([]Report, 0, len(c.pvs))
	for _, pv := range c.pvs {
		v, isCSI := FromPV(pv)
		r, pods := Report{Volume: v, Shared: isShared(pv.Spec.AccessModes)}, users[v.uniqueName()]
		if pvc := claims[v.Claim]; pvc != nil && pvc.Spec.VolumeName == pv.Name {
			r.Claim = Follow(v.Claim, pvc, pv)
		}
		if !isCSI {
			pods = x.users[v.Claim]
		}
		if isCSI || len(x.attachments[pv.Name]) > 0 {
			reports = append(reports, x.complete(r, x.attachments[pv.Name], pods))
		}
	}
	for _, object := range c.attachments {
		_, locked := lh.LockIn(object)
		if name := kube.VolumeOf(object); !pvs[name] && !locked {
			r := Report{Volume: Volume{PV: name}, PVMissing: name != ""}
			reports = append(reports, x.complete(r, []*storagev1.VolumeAttachment{object}, nil))
		}
	}
	for driver, states := range c.backends {
		for handle := range states {
			v := Volume{Driver: driver, Handle: handle}
			if _, hasPV := users[v.uniqueName()]; !hasPV {
				reports = append(reports, x.complete(Report{Volume: v}, nil, nil))
			}
		}
	}
	for v := range x.lockedOn {
		if _, hasPV := users[v.uniqueName()]; !hasPV && c.backends[v.Driver][v.Handle] == nil {
			reports = append(reports, x.complete(Report{Volume: v}, nil, nil))
		}
	}
	slices.SortStableFunc(reports, func(a, b Report) int {
		return cmp.Or(cmp.Compare(a.Volume.PV, b.Volume.PV), cmp.Compare(a.Volume.Driver, b.Volume.Driver), cmp.Compare(a.Volume.Handle, b.Volume.Handle))
	})
	return reports
}

func isShared(modes []corev1.PersistentVolumeAccessMode) bool {
	return slices.Contains(modes, corev1.ReadWriteMany) || slices.Contains(modes, corev1.ReadOnlyMany)
}

func (c *cluster) withBackend(r Report) Report {
	if states, asked := c.backends[r.Volume.Driver]; asked && r.Volume.Handle != "" {
		r.Backend = states[r.Volume.Handle]
		r.BackendMissing = r.Backend == nil
	}
	return r
}

// complete adds a volume's backend, users and attachments to its report.
func (x index) complete(r Report, objects []*storagev1.VolumeAttachment, pods []*corev1.Pod) Report {
	r = x.withBackend(r)
	nodes := slices.Concat(x.mountedOn[r.Volume.uniqueName()], x.lockedOn[Volume{Driver: r.Volume.Driver, Handle: r.Volume.Handle}])
	for _, object := range objects {
		r.Volume.Driver = cmp.Or(r.Volume.Driver, object.Spec.Attacher)
		nodes = append(nodes, object.Spec.NodeName)
	}
	for _, pod := range pods {
		r.Users = append(r.Users, User{Pod: kube.Pods.RefTo(pod), Node: pod.Spec.NodeName, Stopped: kube.PodStopped(pod)})
		if pod.Spec.NodeName != "" && !kube.PodStopped(pod) && r.Volume.Handle != "" {
			nodes = append(nodes, pod.Spec.NodeName)
		}
	}
	if r.Backend != nil {
		nodes = append(nodes, r.Backend.Nodes()...)
	}
	if x.only != "" {
		nodes = []string{x.only}
	}
	slices.Sort(nodes)
	for _, node := range slices.Compact(nodes) {
		var object *storagev1.VolumeAttachment
		if n := slices.IndexFunc(objects, func(o *storagev1.VolumeAttachment) bool { return o.Spec.NodeName == node }); n >= 0 {
			object = objects[n]
		} else if r.Volume.Handle != "" {
			object = x.attachment[r.Volume.attachmentName(node)]
		}
		r.Attachments = append(r.Attachments, x.attachmentOn(node, r.Volume, object, pods))
	}
	return r
}

// attachmentOn is the one join of a volume, its VolumeAttachment, which may be nil, its
// node and its pods.
func (x index) attachmentOn(node string, v Volume, object *storagev1.VolumeAttachment, pods []*corev1.Pod) Attachment {
	on := x.node[node]
	a := Attachment{
		Volume: v, Node: node, Object: object, InUse: kube.InUseOn(v.Driver, v.Handle, on), NodeReady: kube.NodeReady(on), NodeGone: on == nil,
		OutOfService: on != nil && slices.ContainsFunc(on.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == corev1.TaintNodeOutOfService }),
	}
	if _, a.Locked = lh.LockIn(object); a.Locked {
		a.Object = nil
	}
	for _, pod := range pods {
		if pod.Spec.NodeName == node && !kube.PodStopped(pod) {
			a.addPod(pod)
		}
	}
	a.unmounted = x.unmounted[claimOnNode{v.Claim, node}]
	if v.Handle == "" && object != nil {
		a.InUse = mounts(on, object)
	}
	if drivers, known := x.drivers[node]; known {
		a.PluginMissing = !slices.ContainsFunc(drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == v.Driver })
	}
	return a
}

// mounts reports whether the node uses the volume of a VolumeAttachment whose
// handle is not known. The attachment's name is a hash of it.
func mounts(node *corev1.Node, object *storagev1.VolumeAttachment) bool {
	prefix := string(Volume{Driver: object.Spec.Attacher}.uniqueName())
	return node != nil && slices.ContainsFunc(node.Status.VolumesInUse, func(name corev1.UniqueVolumeName) bool {
		handle, ok := strings.CutPrefix(string(name), prefix)
		return ok && Volume{Driver: object.Spec.Attacher, Handle: handle}.attachmentName(node.Name) == object.Name
	})
}
