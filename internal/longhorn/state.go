package longhorn

import (
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

const (
	// Driver is the name of Longhorn's CSI driver.
	Driver = lh.Driver
	// DefaultNamespace is where Longhorn is conventionally installed.
	DefaultNamespace = kube.DefaultLonghornNamespace
	// TicketCSI is the type of the tickets that Kubernetes' attachments make.
	// Only they steer a migration, and only they are ever removed.
	TicketCSI = "csi-attacher"
)

// Presence says whether there was a volume to read.
type Presence int

// The answers that are not errors.
const (
	// Present: the Volume exists.
	Present Presence = iota
	// NoSuchVolume: Longhorn runs in this namespace, and has no Volume of that
	// name. Its tickets, engines or replicas may linger.
	NoSuchVolume
	// NotInstalled: the cluster does not have Longhorn's CRDs. Every check passes.
	NotInstalled
)

// State is a snapshot of one Longhorn volume.
type State struct {
	// Name is the PersistentVolume's volumeHandle.
	Namespace, Name string
	Presence        Presence
	Deleting        bool
	// Shared means that the volume is exported over NFS (ReadWriteMany but not
	// migratable), so that tickets on many nodes are normal.
	Shared bool
	// StrictLocal means that its one replica is on the node that it is attached to,
	// and that Longhorn attaches it to no other.
	StrictLocal bool

	// Phase is status.state: "attached", "attaching", "detached" and so on.
	Phase string
	// Robustness is "healthy", "degraded", "faulted" or "unknown".
	Robustness string
	// Node and MigrationNode are spec.nodeID and spec.migrationNodeID.
	Node, MigrationNode string
	// CurrentNode and CurrentMigrationNode are their counterparts in the status.
	CurrentNode, CurrentMigrationNode string
	// EngineNode is status.currentEngineNodeID: a v2 engine can run on another node
	// than the volume is attached to. Switchover is not empty while it moves.
	EngineNode, Switchover string

	Tickets  []Ticket
	Engines  []Engine
	Replicas []Replica
	// HasFrontends means that the block device is an object of its own, as that of
	// a v2 volume is from Longhorn 1.12.
	HasFrontends bool
	Frontends    []Frontend

	// Owner is the node whose manager reconciles the volume and its tickets.
	Owner string
	// ManagersDown says, by node, why the manager there is known not to run.
	ManagersDown map[string]string

	// LastLocked is the node whose ticket belay last removed. A process that died
	// just then has left its lock there: see [Backend.Unlock].
	LastLocked string

	// The versions that were read, which guard writes.
	volumeRead, ticketsRead version
}

// Ticket is one request to attach the volume.
type Ticket struct {
	ID string
	// Type and Node are empty if Withdrawn.
	Type, Node string
	// Withdrawn means that the ticket has left the spec, and that Longhorn has
	// yet to drop it from the status.
	Withdrawn bool
	Satisfied bool
	// Why is Longhorn's explanation of an unsatisfied ticket.
	Why string
	// FrontendDisabled asks for maintenance mode, with no block device.
	FrontendDisabled bool
}

// Engine is the process that serves the volume on one node.
type Engine struct {
	Name, Node string
	// Active is false for the engine of a migration's target.
	Active   bool
	Deleting bool
	// Phase is status.currentState: "running", "stopped", "unknown" and so on.
	Phase string

	read version
}

// Frontend is a v2 volume's block device on one node.
type Frontend struct {
	Name, Node string
	// Engine is spec.engineName.
	Engine           string
	Active, Deleting bool
	// Phase is status.currentState, and Endpoint the device's path.
	Phase, Endpoint string
}

// Replica is a copy of the data or, if not Active, a migration's second process
// on the same copy.
type Replica struct {
	Name, Node string
	// Engine and MigrationEngine are spec.engineName and spec.migrationEngineName.
	Engine, MigrationEngine string
	Active, Deleting        bool
	// Rebuilding means that an engine only writes to it, while it is filled.
	Rebuilding bool
}

// version identifies an object as it was read.
type version struct {
	uid             types.UID
	resourceVersion string
}

func versionOf(obj metav1.Object) version { return version{obj.GetUID(), obj.GetResourceVersion()} }

func (v version) object(namespace, name string) metav1.Object {
	return &metav1.ObjectMeta{Namespace: namespace, Name: name, UID: v.uid, ResourceVersion: v.resourceVersion}
}

// TicketID returns the ID of the CSI ticket for a volume on a node. It is also
// the name of Kubernetes' VolumeAttachment.
func TicketID(handle, node string) string {
	return kube.AttachmentName(Driver, handle, node)
}

// Ref names the Volume.
func (s State) Ref() belay.Ref { return lh.Volumes.Ref(s.Namespace, s.Name) }

func (s State) ticketsRef() belay.Ref { return lh.Attachments.Ref(s.Namespace, s.Name) }

// Migrating reports whether either migration field is set.
func (s State) Migrating() bool { return s.MigrationNode != "" || s.CurrentMigrationNode != "" }

// Nodes returns, sorted, the nodes that a ticket, an engine, a frontend or the Volume names.
func (s State) Nodes() []string {
	nodes := []string{s.Node, s.CurrentNode, s.MigrationNode, s.CurrentMigrationNode}
	for _, t := range s.Tickets {
		nodes = append(nodes, t.Node)
	}
	for _, e := range s.Engines {
		nodes = append(nodes, e.Node)
	}
	for _, f := range s.Frontends {
		nodes = append(nodes, f.Node)
	}
	return distinct(nodes)
}

// Published returns, sorted, the nodes that have the CSI driver's ticket in the spec.
// Tickets that outlive their Volume publish nothing, and Longhorn refuses to edit them.
func (s State) Published() []string {
	if s.Presence == NoSuchVolume {
		return nil
	}
	return s.ticketNodes(func(t Ticket) bool { return !s.isForeign(t) })
}

func (s State) ticketNodes(counts func(Ticket) bool) []string {
	var nodes []string
	for _, t := range s.Tickets {
		if counts(t) {
			nodes = append(nodes, t.Node)
		}
	}
	return distinct(nodes)
}

// isForeign reports whether someone other than the CSI driver made the ticket.
// Any client can use the driver's type, so the ID must be the driver's too.
func (s State) isForeign(t Ticket) bool {
	return !t.isCSI() || !t.Withdrawn && t.ID != "" && t.ID != TicketID(s.Name, t.Node)
}

// distinct returns the names sorted, without repeated or empty ones.
func distinct(names []string) []string {
	names = slices.Clone(names)
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == "" })
}

// HasTicket reports whether the node has a CSI ticket in the spec.
func (s State) HasTicket(node string) bool { return len(s.ticketsOn(node)) > 0 }

func (s State) ticketsOn(node string) []Ticket {
	var found []Ticket
	for _, t := range s.Tickets {
		if t.Type == TicketCSI && !t.Withdrawn && t.Node == node {
			found = append(found, t)
		}
	}
	return found
}

// isCSI also judges a withdrawn ticket, of which only the ID is left.
func (t Ticket) isCSI() bool {
	return t.Type == TicketCSI || t.Withdrawn && strings.HasPrefix(t.ID, "csi-")
}
