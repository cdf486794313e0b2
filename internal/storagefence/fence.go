// Package storagefence holds storage evidence: the record that a backend no longer takes
// one node's writes to the volumes that it names.
//
// The machine may still run, so the record is kept apart from the evidence of package
// fencing. No fencing.Reader returns it, and no release takes it for a node that is off.
package storagefence

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

// Label is "true" on every ConfigMap that holds a Fence.
const Label = "fencing.harvesterhci.io/storage-fence"

const (
	version = "1"
	key     = "fence"
)

// ReasonRebootRequired is the blocker of a node that is back on the boot that was fenced.
const ReasonRebootRequired belay.Reason = "RebootRequired"

// Fence is about one boot of one node. Each part is stored before the act that it describes.
type Fence struct {
	Node      string     `json:"node"`
	BootID    string     `json:"bootID"`
	Workloads []Workload `json:"workloads"`
	// Machine tells the node from a replacement that takes its name.
	Machine string `json:"machine,omitempty"`
}

// Workload is pods that share volumes, and so are fenced together or not at all.
type Workload struct {
	// Outage is the silence in which it was admitted. Its fence begins in no other.
	Outage  string      `json:"outage"`
	Pods    []types.UID `json:"pods"`
	Volumes []Volume    `json:"volumes"`
	// Released means that the pods and their attachments have left the node.
	Released bool `json:"released,omitempty"`
}

// Volume is one that is being fenced. It is evidence only once it is Proven.
type Volume struct {
	PV     string `json:"pv"`
	Driver string `json:"driver"`
	Handle string `json:"handle"`
	// ID names what the driver leaves in the backend. Each outage has its own.
	ID       string `json:"id"`
	Proven   bool   `json:"proven,omitempty"`
	Unfenced bool   `json:"unfenced,omitempty"`

	// Survivors are a Longhorn volume's healthy replicas on other nodes, as they were.
	Survivors []Replica `json:"survivors,omitempty"`
	// Class and CIDRs are those of a NetworkFence.
	Class string   `json:"class,omitempty"`
	CIDRs []string `json:"cidrs,omitempty"`
}

// Replica is a process that the node's engine could write to.
type Replica struct {
	Name            string `json:"name"`
	UUID            string `json:"uuid"`
	InstanceManager string `json:"instanceManager"`
	// HealthyAt changes when the replica is rebuilt.
	HealthyAt string `json:"healthyAt"`
}

// New returns an empty fence for the node's present boot.
func New(node *corev1.Node) Fence {
	return Fence{Node: node.Name, BootID: node.Status.NodeInfo.BootID, Machine: machine(node)}
}

func machine(node *corev1.Node) string {
	return cmp.Or(node.Status.NodeInfo.SystemUUID, node.Status.NodeInfo.MachineID)
}

// Replaced reports whether another machine has the node's name. The fenced one may still run.
func (f *Fence) Replaced(node *corev1.Node) bool {
	return node != nil && f.Machine != "" && !strings.EqualFold(machine(node), f.Machine)
}

// Ended reports whether the node, which is nil while it is deleted, has booted since.
// Nothing else ends a fence.
func (f *Fence) Ended(node *corev1.Node) bool {
	return node != nil && node.Status.NodeInfo.BootID != "" && node.Status.NodeInfo.BootID != f.BootID && !f.Replaced(node)
}

// Covered returns the PersistentVolumes whose fence is proven, sorted.
func (f *Fence) Covered() (names []string) {
	for _, w := range f.Workloads {
		for _, v := range w.Volumes {
			if v.Proven {
				names = append(names, v.PV)
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// RebootRequired is what to do about a node that is back on the same boot.
func (f *Fence) RebootRequired() belay.Blocker {
	return belay.Blocker{
		Reason: ReasonRebootRequired, Object: kube.Nodes.Ref("", f.Node),
		Message: "The node was fenced at the storage, and that machine is not seen to have rebooted. Its old guests may still run, cut off from their disks.",
		Remedy: "Move any workload that is left on it, and reboot it. The fence and the taint then go by themselves. " +
			"If another machine has taken its name, stop the old one for good, set its NetworkFences to Unfenced, and then delete them and the ConfigMap " + name(f.Node) + ".",
	}
}

func name(node string) string { return kube.Shorten("storage-fence." + node) }

// Read returns the node's fence and the ConfigMap that holds it, or nils. It returns the
// ConfigMap even if that cannot be decoded.
func Read(ctx context.Context, client *kube.Client, namespace, node string) (*Fence, *corev1.ConfigMap, error) {
	stored, err := kube.ConfigMaps.Get(kube.Live(ctx), client, namespace, name(node))
	if stored == nil || stored.Labels[Label] == "" {
		return nil, nil, err
	}
	fence, err := Decode(stored)
	return fence, stored, err
}

// Decode reads a ConfigMap that has the Label.
func Decode(stored *corev1.ConfigMap) (*Fence, error) {
	f := &Fence{}
	err := json.Unmarshal([]byte(stored.Data[key]), f)
	switch found := stored.Data["version"]; {
	case found != version:
		err = fmt.Errorf("its version is %q, and this release reads %q", found, version)
	case err != nil:
	case name(f.Node) != stored.Name:
		err = errors.New("it is about another node")
	case f.BootID == "":
		err = errors.New("it names no boot")
	}
	if err != nil {
		return nil, kube.InvalidWithRemedy(kube.ConfigMaps.RefTo(stored), err, "Run the release that wrote it. Or reboot the node, undo its fences by hand, and delete it.")
	}
	return f, nil
}

// Save replaces the ConfigMap as it was read, which is nil if there was none. A fence
// with no workload is deleted.
func (f *Fence) Save(ctx context.Context, client *kube.Client, namespace string, seen *corev1.ConfigMap) error {
	if len(f.Workloads) == 0 {
		return kube.ConfigMaps.Delete(ctx, client, seen)
	}
	text, err := json.Marshal(f)
	if err != nil {
		return err
	}
	data := map[string]string{"version": version, key: string(text)}
	if seen != nil {
		_, err = kube.ConfigMaps.Patch(ctx, client, seen, kube.Fields{"data": data})
		return err
	}
	_, err = kube.ConfigMaps.Create(ctx, client, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name(f.Node), Labels: map[string]string{Label: "true"}},
		Data:       data,
	})
	return err
}
