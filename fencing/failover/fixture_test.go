package failover

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

var epoch = time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)

// label is all of a fencer that a decision may use.
type label struct {
	fencing.Fencer
	name     string
	strength fencing.Strength
}

func (l label) Name() string               { return l.name }
func (l label) Strength() fencing.Strength { return l.strength }

func stagesNamed(names ...string) (stages []Stage) {
	for _, name := range names {
		stages = append(stages, Stage{Fencer: label{name: name, strength: fencing.Observed}})
	}
	return stages
}

func policyOf(opts Options) policy {
	return policy{Options: opts.withDefaults("test"), selector: labels.Everything()}
}

func newNode(name string, ready corev1.ConditionStatus) *corev1.Node {
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID("uid-" + name), Labels: map[string]string{}, Annotations: map[string]string{}},
		Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready}}},
	}
}

// newPod runs, and has a claim of its own name.
func newPod(name, ownerKind string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "default", Name: name,
			OwnerReferences: []metav1.OwnerReference{{Kind: ownerKind, Name: name, Controller: ptr.To(true)}},
		},
		Spec: corev1.PodSpec{Volumes: []corev1.Volume{{VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: name},
		}}}},
		Status: corev1.PodStatus{Phase: corev1.PodRunning, Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}},
	}
}

func newInstanceManager() *corev1.Pod {
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
		Namespace: longhorn.DefaultNamespace, Name: "instance-manager", Labels: map[string]string{"longhorn.io/component": "instance-manager"},
	}}
}

func newAttachment(name string) volume.Attachment {
	return volume.Attachment{Object: &storagev1.VolumeAttachment{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: storagev1.VolumeAttachmentSpec{Attacher: longhorn.Driver},
	}}
}

func (p plan) verbs() (verbs []verb) {
	for _, w := range p.writes {
		verbs = append(verbs, w.verb)
	}
	return verbs
}

func (p plan) reasons() (reasons []belay.Reason) {
	for _, blocker := range p.blockers {
		reasons = append(reasons, blocker.Reason)
	}
	return reasons
}

// malformed returns what breaks the contract of belay.Progress.
func (p plan) malformed() error {
	switch {
	case !p.done && p.wait <= 0 || p.wait < 0:
		return fmt.Errorf("done is %t, and the wait %s", p.done, p.wait)
	case p.done && len(p.blockers) > 0:
		return fmt.Errorf("done, with the blockers %v", p.blockers)
	case slices.ContainsFunc(p.blockers, func(b belay.Blocker) bool { return b.Message == "" || b.Remedy == "" || b.Object.Name == "" }):
		return fmt.Errorf("a blocker is incomplete: %+v", p.blockers)
	}
	return nil
}
