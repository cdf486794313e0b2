package testbed_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// stranded is a one-pod StatefulSet with a ReadWriteOnce volume, on a node that
// has just lost power.
type stranded struct {
	*testbed.Cell
	pod   *corev1.Pod
	claim testbed.Claim
	node  string
}

func strand(t *testing.T) stranded {
	cell := testbed.NewCell(t, testbed.CellOptions{})
	claim := cell.CreateClaim(testbed.Claim{Name: "data"})
	template := testbed.AsGuest(cell.NewPod("", "", claim.Name))
	template.Labels = map[string]string{"app": "db"}
	_, err := cell.Kube.AppsV1().StatefulSets(cell.Namespace).Create(t.Context(), &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: "db"},
		Spec: appsv1.StatefulSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: template.Labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: template.ObjectMeta, Spec: template.Spec},
		},
	}, metav1.CreateOptions{})
	cell.Must(err)
	pod := cell.AwaitPod(cell.Namespace, "db-0", corev1.PodRunning)
	cell.Machine(pod.Spec.NodeName).PowerOff()
	return stranded{cell, pod, claim, pod.Spec.NodeName}
}

func (s stranded) taint(key string, effect corev1.TaintEffect) {
	nodes := s.Kube.CoreV1().Nodes()
	s.Must(retry.RetryOnConflict(retry.DefaultRetry, func() error {
		node, err := nodes.Get(s.Context(), s.node, metav1.GetOptions{})
		if err == nil {
			node.Spec.Taints = append(node.Spec.Taints, corev1.Taint{Key: key, Effect: effect})
			_, err = nodes.Update(s.Context(), node, metav1.UpdateOptions{})
		}
		return err
	}))
}

func (s stranded) patchStatus(patch string) {
	_, err := s.Kube.CoreV1().Nodes().PatchStatus(s.Context(), s.node, []byte(patch))
	s.Must(err)
}

func (s stranded) forceDelete() {
	s.awaitClosed()
	deletePod(s.Cell, s.pod.Name, force)
}

// awaitClosed lets the scheduler see that the node is closed, which it shows by
// refusing a pod that wants to run there.
func (s stranded) awaitClosed() {
	probe := s.NewPod("probe", "")
	probe.Spec.NodeSelector = map[string]string{corev1.LabelHostname: s.node}
	for i := 0; ; i++ {
		probe.Name = fmt.Sprint("probe-", i)
		_, err := s.Kube.CoreV1().Pods(s.Namespace).Create(s.Context(), probe, metav1.CreateOptions{})
		s.Must(err)
		verdict := s.Await("the scheduler", func(e testbed.Entry) bool { return e.Is(standin.Pods, probe.Name) && e.Old != nil })
		if verdict.Object.(*corev1.Pod).Spec.NodeName == "" {
			return
		}
	}
}

func (s stranded) awaitMove(limit time.Duration) {
	s.Within(limit, "the guest to run elsewhere, and its volume only there", func() error {
		guests, served := s.Truth.Guests(), s.Truth.Served(s.claim.Handle)
		if len(guests) != 1 || guests[0].Node == s.node || len(served) != 1 {
			return fmt.Errorf("guests are %v, and the volume is served on %v", guests, served)
		}
		return nil
	})
}

// These sequences were measured to move a volume in about a second. Without
// one, Kubernetes takes at least six minutes.
func TestSequencesThatFreeADeadNodesVolume(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	sequences := map[string]func(stranded){
		"NoSchedule, force-delete": func(s stranded) {
			s.taint(corev1.TaintNodeOutOfService, corev1.TaintEffectNoSchedule)
			s.forceDelete()
		},
		"Ready=False, NoSchedule, force-delete": func(s stranded) {
			s.patchStatus(`{"status":{"conditions":[{"type":"Ready","status":"False"}]}}`)
			s.taint(corev1.TaintNodeOutOfService, corev1.TaintEffectNoSchedule)
			s.forceDelete()
		},
		"NoExecute, eviction, force-delete": func(s stranded) {
			s.taint(corev1.TaintNodeOutOfService, corev1.TaintEffectNoExecute)
			s.Await("the eviction", func(e testbed.Entry) bool { return e.Is(standin.Pods, s.pod.Name) && e.Deleting() })
			s.awaitClosed()
			s.Must(ignoreStale(s.Kube.CoreV1().Pods(s.Namespace).Delete(s.Context(), s.pod.Name, metav1.DeleteOptions{
				GracePeriodSeconds: force.GracePeriodSeconds, Preconditions: metav1.NewUIDPreconditions(string(s.pod.UID)),
			})))
		},
		"another taint, force-delete, NoExecute": func(s stranded) {
			s.taint("example.com/closed", corev1.TaintEffectNoSchedule)
			s.forceDelete()
			s.awaitMultiAttachError()
			s.taint(corev1.TaintNodeOutOfService, corev1.TaintEffectNoExecute)
		},
		"force-delete, clear volumesInUse": func(s stranded) {
			s.taint("example.com/closed", corev1.TaintEffectNoSchedule)
			s.forceDelete()
			s.awaitMultiAttachError()
			s.patchStatus(`{"status":{"volumesInUse":null}}`)
		},
	}
	for name, sequence := range sequences {
		for _, when := range []string{"at death", "once Unknown"} {
			t.Run(name+" "+when, func(t *testing.T) {
				t.Parallel()
				s := strand(t)
				if when == "once Unknown" {
					s.MarkUnknown(s.node)
				}
				sequence(s)
				s.awaitMove(testbed.Patience)
			})
		}
	}
}

// The pod garbage collector may have finished the deletion first.
func ignoreStale(err error) error {
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return nil
	}
	return err
}

// awaitMultiAttachError shows that a force-delete alone frees nothing.
func (s stranded) awaitMultiAttachError() {
	s.Eventually("the replacement to be refused its volume", func() error {
		events, err := s.Kube.CoreV1().Events(s.Namespace).List(s.Context(), metav1.ListOptions{FieldSelector: "reason=FailedAttachVolume"})
		if err == nil && (len(events.Items) == 0 || !strings.Contains(events.Items[0].Message, "Multi-Attach")) {
			err = fmt.Errorf("the events are %v", events.Items)
		}
		return err
	})
}

func TestKubernetesNoticesADeadNodeByItself(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	s := strand(t)
	s.taint(corev1.TaintNodeOutOfService, corev1.TaintEffectNoExecute)
	s.awaitMove(3 * time.Minute)
	inOrder(t, s.Cell, [2]string{s.node, "status.conditions.Ready.status=Unknown"}, [2]string{s.pod.Name, "GONE"})
}
