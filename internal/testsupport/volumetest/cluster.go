// Package volumetest turns a short description of nodes and disks into the
// objects of Kubernetes and Longhorn, for tests of what belay reads and decides.
// It imports none of the code that it tests.
package volumetest

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// The names that every cluster uses.
const (
	Driver    = "driver.longhorn.io"
	Namespace = "default"
	Longhorn  = "longhorn-system"
)

// Cluster is a snapshot. Nothing in it reacts.
type Cluster struct {
	Nodes []Node
	Disks []Disk
	// NoLonghorn leaves out Longhorn's CRDs.
	NoLonghorn bool
}

// Node is Ready, with its CSI plugin and Longhorn manager, unless told otherwise.
type Node struct {
	Name                            string
	NotReady, Gone, Fenced, Tainted bool
	NoPlugin, ManagerDown           bool
}

// Disk is a claim of that name, its PersistentVolume "pv-<name>" and its
// Longhorn volume "vol-<name>".
type Disk struct {
	Name  string
	Sides []Side
	// The Longhorn volume's fields. It is attached and healthy if Node is set.
	Node, CurrentNode, MigrationNode, CurrentMigrationNode string
	Engines                                                []Engine

	ClaimDeleting, NoPV, NoVolume, Rebuilding bool
}

// Side is a disk's state on one node.
type Side struct {
	Node            string
	Pod, Attachment Life
	InUse           bool
	// Ticket is the CSI driver's; Ending leaves it in the status alone.
	Ticket Life
	// OtherTicket is the type of a ticket that is not the driver's.
	OtherTicket string
}

// Life is how far an object has come.
type Life int

// The stages. Only a pod can have Ended.
const (
	Absent Life = iota
	Alive
	Ending
	Ended
)

// Engine has one replica, on the same node.
type Engine struct {
	Node   string
	Active bool
}

// Nodes returns healthy nodes.
func Nodes(names ...string) []Node {
	nodes := make([]Node, len(names))
	for i, name := range names {
		nodes[i].Name = name
	}
	return nodes
}

// Using is the side of a running workload.
func Using(node string) Side {
	return Side{Node: node, Pod: Alive, Attachment: Alive, InUse: true, Ticket: Alive}
}

// Attached returns a disk that is attached to the first side's node, and is
// migrating to the second's if there is one.
func Attached(name string, sides ...Side) Disk {
	source := sides[0].Node
	d := Disk{Name: name, Sides: sides, Node: source, CurrentNode: source, Engines: []Engine{{Node: source, Active: true}}}
	if len(sides) > 1 {
		d.MigrationNode, d.CurrentMigrationNode = sides[1].Node, sides[1].Node
		d.Engines = append(d.Engines, Engine{Node: sides[1].Node})
	}
	return d
}

// Handle is the name of the disk's Longhorn volume.
func (d Disk) Handle() string { return "vol-" + d.Name }

// AttachmentName names the disk's VolumeAttachment and ticket on a node.
func (d Disk) AttachmentName(node string) string {
	return fmt.Sprintf("csi-%x", sha256.Sum256([]byte(d.Handle()+Driver+node)))
}

// EngineName names one of the disk's engines.
func (d Disk) EngineName(i int) string { return fmt.Sprintf("%s-e-%d", d.Handle(), i) }

// Fields is the content of an object.
type Fields = map[string]any

// Object returns an object that looks as if it had been read from a cluster.
func Object(apiVersion, kind, namespace, name string, content Fields) *unstructured.Unstructured {
	obj := &unstructured.Unstructured{Object: content}
	obj.SetAPIVersion(apiVersion)
	obj.SetKind(kind)
	obj.SetNamespace(namespace)
	obj.SetName(name)
	_ = unstructured.SetNestedField(obj.Object, "uid-"+name, "metadata", "uid")
	obj.SetResourceVersion("1")
	return obj
}

// Deleting marks the object as deleted long ago, and held by the finalizers.
func Deleting(obj *unstructured.Unstructured, finalizers ...string) *unstructured.Unstructured {
	_ = unstructured.SetNestedField(obj.Object, "2026-01-01T00:00:00Z", "metadata", "deletionTimestamp")
	obj.SetFinalizers(finalizers)
	return obj
}

func ready(is bool) Fields {
	status := "Unknown"
	if is {
		status = "True"
	}
	return Fields{"conditions": []any{Fields{"type": "Ready", "status": status}}}
}

// Objects returns everything in the cluster.
func (c Cluster) Objects() []*unstructured.Unstructured {
	var all []*unstructured.Unstructured
	inUse := map[string][]any{}
	for _, d := range c.Disks {
		all = append(all, d.kubernetesObjects()...)
		if !d.NoVolume {
			all = append(all, d.longhornObjects()...)
		}
		for _, side := range d.Sides {
			if side.InUse {
				inUse[side.Node] = append(inUse[side.Node], "kubernetes.io/csi/"+Driver+"^"+d.Handle())
			}
		}
	}
	for _, n := range c.Nodes {
		all = append(all, n.objects(inUse[n.Name])...)
	}
	return all
}

func (n Node) objects(inUse []any) []*unstructured.Unstructured {
	all := []*unstructured.Unstructured{longhornObject("Node", n.Name, "", Fields{"spec": Fields{"name": n.Name}, "status": ready(true)})}
	if n.Gone {
		return all
	}
	spec, status, drivers := Fields{}, ready(!n.NotReady), []any{}
	status["volumesInUse"] = inUse
	if n.Tainted {
		spec["taints"] = []any{Fields{"key": "node.kubernetes.io/out-of-service", "effect": "NoSchedule"}}
	}
	if !n.NoPlugin {
		drivers = append(drivers, Fields{"name": Driver, "nodeID": n.Name})
	}
	manager := pod(Longhorn, "longhorn-manager-"+n.Name, n.Name, nil, ready(!n.ManagerDown))
	manager.SetLabels(map[string]string{"app": "longhorn-manager"})
	return append(all, manager,
		Object("v1", "Node", "", n.Name, Fields{"spec": spec, "status": status}),
		Object("storage.k8s.io/v1", "CSINode", "", n.Name, Fields{"spec": Fields{"drivers": drivers}}))
}

func pod(namespace, name, node string, volumes []any, status Fields) *unstructured.Unstructured {
	spec := Fields{"nodeName": node, "volumes": volumes, "containers": []any{Fields{"name": "main", "image": "none"}}}
	return Object("v1", "Pod", namespace, name, Fields{"spec": spec, "status": status})
}

func (d Disk) kubernetesObjects() []*unstructured.Unstructured {
	pv, modes, size := "pv-"+d.Name, []any{"ReadWriteMany"}, Fields{"storage": "1Gi"}
	claim := Object("v1", "PersistentVolumeClaim", Namespace, d.Name, Fields{
		"spec":   Fields{"volumeName": pv, "accessModes": modes, "resources": Fields{"requests": size}},
		"status": Fields{"phase": "Bound", "accessModes": modes},
	})
	if d.ClaimDeleting {
		Deleting(claim, "kubernetes.io/pvc-protection")
	}
	all := []*unstructured.Unstructured{claim}
	if !d.NoPV {
		all = append(all, Object("v1", "PersistentVolume", "", pv, Fields{"spec": Fields{
			"accessModes": modes, "capacity": size, "claimRef": Fields{"namespace": Namespace, "name": d.Name},
			"csi": Fields{"driver": Driver, "volumeHandle": d.Handle()},
		}}))
	}
	for _, side := range d.Sides {
		if side.Pod != Absent {
			volumes := []any{Fields{"name": "disk", "persistentVolumeClaim": Fields{"claimName": d.Name}}}
			status := Fields{"phase": "Running"}
			if side.Pod == Ended {
				status["phase"] = "Succeeded"
			}
			all = append(all, ending(side.Pod, pod(Namespace, d.Name+"-on-"+side.Node, side.Node, volumes, status)))
		}
		if side.Attachment != Absent {
			all = append(all, ending(side.Attachment, Object("storage.k8s.io/v1", "VolumeAttachment", "", d.AttachmentName(side.Node), Fields{
				"spec":   Fields{"attacher": Driver, "nodeName": side.Node, "source": Fields{"persistentVolumeName": pv}},
				"status": Fields{"attached": true},
			}), "external-attacher/driver-longhorn-io"))
		}
	}
	return all
}

func ending(life Life, obj *unstructured.Unstructured, finalizers ...string) *unstructured.Unstructured {
	if life == Ending {
		return Deleting(obj, finalizers...)
	}
	return obj
}

func longhornObject(kind, name, volume string, content Fields) *unstructured.Unstructured {
	obj := Object("longhorn.io/v1beta2", kind, Longhorn, name, content)
	obj.SetLabels(map[string]string{"longhornvolume": volume})
	return obj
}

func (d Disk) longhornObjects() []*unstructured.Unstructured {
	name, state, robustness := d.Handle(), "attached", "healthy"
	if d.Node == "" {
		state, robustness = "detached", "unknown"
	}
	tickets, statuses := Fields{}, Fields{}
	for _, side := range d.Sides {
		id := d.AttachmentName(side.Node)
		if side.Ticket == Alive {
			tickets[id] = Fields{"id": id, "type": "csi-attacher", "nodeID": side.Node}
		}
		if side.Ticket != Absent {
			statuses[id] = Fields{"satisfied": d.Node != "" && (side.Node == d.CurrentNode || side.Node == d.CurrentMigrationNode)}
		}
		if id := "other-" + side.Node; side.OtherTicket != "" {
			tickets[id] = Fields{"id": id, "type": side.OtherTicket, "nodeID": side.Node}
		}
	}
	all := []*unstructured.Unstructured{
		longhornObject("Volume", name, name, Fields{
			"spec": Fields{"accessMode": "rwx", "migratable": true, "nodeID": d.Node, "migrationNodeID": d.MigrationNode},
			"status": Fields{
				"state": state, "robustness": robustness, "ownerID": d.CurrentNode,
				"currentNodeID": d.CurrentNode, "currentMigrationNodeID": d.CurrentMigrationNode,
			},
		}),
		longhornObject("VolumeAttachment", name, name, Fields{
			"spec": Fields{"volume": name, "attachmentTickets": tickets}, "status": Fields{"attachmentTicketStatuses": statuses},
		}),
	}
	for i, e := range d.Engines {
		engine, phase, mode := d.EngineName(i), "running", "RW"
		replica := strings.Replace(engine, "-e-", "-r-", 1)
		if e.Node == "" {
			phase = "stopped"
		}
		if d.Rebuilding {
			mode = "WO"
		}
		all = append(all,
			longhornObject("Engine", engine, name, Fields{
				"spec":   Fields{"volumeName": name, "nodeID": e.Node, "active": e.Active},
				"status": Fields{"currentState": phase, "replicaModeMap": Fields{replica: mode}},
			}),
			longhornObject("Replica", replica, name, Fields{"spec": Fields{"volumeName": name, "nodeID": e.Node, "active": e.Active, "engineName": engine}}))
	}
	return all
}
