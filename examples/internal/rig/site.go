package rig

import (
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/disks"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// Site is a cell with KubeVirt, Longhorn and one VM on its first node.
type Site struct {
	*testbed.Cell
	KubeVirt *kubevirt.KubeVirt
	Longhorn *longhorn.Longhorn
	VM       *kubevirt.VM
	Disk     longhorn.Disk
}

// NewSite returns once the VM runs, and Longhorn reports that it serves the disk.
func NewSite(cell *testbed.Cell) *Site {
	s := &Site{Cell: cell}
	var err error
	s.Longhorn, err = longhorn.Start(cell.World, longhorn.Options{EngineStart: time.Second, InstanceDelete: 500 * time.Millisecond})
	s.Must(err)
	s.KubeVirt, err = kubevirt.Start(cell.World, kubevirt.Options{})
	s.Must(err)
	s.Disk, err = s.Longhorn.CreateVolume(cell.Context(), "root", longhorn.VolumeOptions{})
	s.Must(err)
	s.VM, err = s.KubeVirt.CreateVM(cell.Context(), kubevirt.VMOptions{Claims: []string{s.Disk.Claim}})
	s.Must(err)
	s.Must(s.Longhorn.AwaitRolledBack(cell.Context(), s.Disk.Handle, s.Nodes[0]))
	return s
}

// Migrate starts a migration, and holds it at a point if one is given.
// Release it before the next one, even after an abort: the hold is on the VM.
func (s *Site) Migrate(name, to string, holdAt kubevirt.Point) *kubevirt.Migration {
	migration, err := s.VM.Migrate(s.Context(), kubevirt.MigrateOptions{Name: name, To: to, HoldAt: holdAt})
	s.Must(err)
	return migration
}

// Abort annotates a migration with the real kubectl.
func (s *Site) Abort(migration *kubevirt.Migration, reason string) {
	_, err := s.Kubectl("--namespace", s.Namespace, "annotate", "vmim", migration.Name, cancellation.AnnotationAbort+"="+reason)
	s.Must(err)
}

// AwaitOutcome returns a subject's token once it is settled.
func (s *Site) AwaitOutcome(subject types.UID) cancellation.Token {
	return s.AwaitToken(subject, "has its outcome", cancellation.Token.Settled)
}

// AwaitToken returns a subject's token once it exists and is as described.
func (s *Site) AwaitToken(subject types.UID, what string, holds func(cancellation.Token) bool) (token cancellation.Token) {
	tokens, err := cancellation.NewManager(belay.Host{Client: s.Dynamic}, cancellation.Options{Namespace: s.TokenNamespace})
	s.Must(err)
	s.Eventually("a token that "+what, func() (err error) {
		if token, err = tokens.Get(s.Context(), subject); err == nil && !holds(token) {
			err = fmt.Errorf("it is %s, and waits for %v", token.State, token.Blockers)
		}
		return err
	})
	return token
}

// CheckSettledOn fails unless the guest really runs on the node, and Longhorn
// serves its disk there alone with no migration left.
func (s *Site) CheckSettledOn(node string) {
	if actual := s.VM.RunsOn(); actual != node {
		s.Must(fmt.Errorf("the guest runs on %q, not on %s", actual, node))
	}
	s.Must(s.Longhorn.RolledBack(s.Context(), s.Disk.Handle, node))
}

// CreateImage asks for an image's download, which nothing carries out.
func CreateImage(cell *testbed.Cell, name string) types.UID {
	image, err := cell.Dynamic.Resource(disks.Images).Namespace(cell.Namespace).Create(cell.Context(), &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": disks.Images.GroupVersion().String(), "kind": "VirtualMachineImage", "metadata": map[string]any{"name": name},
		"spec": map[string]any{"displayName": name, "backend": "backingimage", "sourceType": "download"},
	}}, metav1.CreateOptions{})
	cell.Must(err)
	return image.GetUID()
}
