package failover_test

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

func (r *rig) createPod(pod *corev1.Pod) error {
	_, err := r.Kube.CoreV1().Pods(r.Namespace).Create(r.ctx, pod, metav1.CreateOptions{})
	return err
}

func (r *rig) awaitInstanceManagerDeleted() {
	r.t.Helper()
	r.change(standin.Pods, longhorn.InstanceManagerPod(r.victim), "GONE")
}

// In JSON each of these characters takes six bytes, and a ConfigMap holds 1 MiB.
func TestAHugePodHoldsUpNothing(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withStatefulSet()
	r.Machine(r.victim).PowerOff()
	r.Must(r.createPod(r.NewPod("huge", r.victim, strings.Repeat("<", 180_000))))
	r.run(readOnly)
	r.awaitMoved()
	r.awaitVerified()
}

func TestAPodsFinalizerHoldsUpNeitherThePowerOnNorTheReturn(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withStatefulSet()
	held := r.NewPod("held", r.victim)
	held.Finalizers = []string{"example.com/uninstalled"}
	r.RunPod(held)
	r.run(recycle)
	r.awaitHeartbeats(r.victim, 2)
	r.cutOff(r.victim)
	r.awaitMoved()
	r.awaitBackInService()
	must(r.Kube.CoreV1().Pods(r.Namespace).Patch(r.ctx, held.Name, types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{}))(r)
}

// Before each of belay's writes to a pod, the tenant edits that pod and makes another.
func TestAStreamOfPodsAndEditsHoldsUpNothing(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withVM(kubevirt.V1_7)
	r.RunPod(r.NewPod("edited", r.victim))
	tolerant := r.NewPod("tolerant", r.victim)
	tolerant.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
	r.RunPod(tolerant)
	p := r.process(readOnly)
	var serial atomic.Int64
	p.client.Before(func(w testbed.Write) error {
		if w.Resource != standin.Pods || w.Namespace != r.Namespace {
			return nil
		}
		n := serial.Add(1)
		// The pod may have gone.
		_, _ = r.Kube.CoreV1().Pods(r.Namespace).Patch(r.ctx, w.Name, types.MergePatchType, fmt.Appendf(nil, `{"metadata":{"labels":{"edit":"%d"}}}`, n), metav1.PatchOptions{})
		return r.createPod(r.NewPod(fmt.Sprint("new-", n), r.victim))
	})
	p.start()
	r.awaitHeartbeats(r.victim, 2)
	r.Machine(r.victim).PowerOff()
	r.awaitInstanceManagerDeleted()
	r.awaitMoved()
	r.awaitVerified()
}

func TestAPodThatAPolicyProtectsHoldsUpNothing(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withVM(kubevirt.V1_7)
	protected := r.NewPod("protected", r.victim)
	r.RunPod(protected)
	r.refuseDeletionOf(protected)
	p := r.run(readOnly)
	r.Machine(r.victim).PowerOff()
	r.awaitInstanceManagerDeleted()
	r.awaitMoved()
	r.awaitVerified()
	expectText(r, p.awaitBlocker(belay.ReasonWebhookDenied), "it is protected")
}

func TestAPodWhoseDeletionFailsHoldsUpNothing(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withVM(kubevirt.V1_7)
	r.RunPod(r.NewPod("padded", r.victim))
	p := r.process(readOnly)
	p.client.Before(func(w testbed.Write) error {
		if w.Name == "padded" {
			return errors.New("etcdserver: request is too large")
		}
		return nil
	})
	p.start()
	r.Machine(r.victim).PowerOff()
	r.awaitInstanceManagerDeleted()
	r.awaitMoved()
	expectText(r, p.awaitBlocker(failover.ReasonPodRemains), "too large")
}

// refuseDeletionOf installs a ValidatingAdmissionPolicy, and waits until it is in force.
func (r *rig) refuseDeletionOf(pod *corev1.Pod) {
	r.t.Helper()
	admission, named := r.Kube.AdmissionregistrationV1(), metav1.ObjectMeta{Name: r.Name}
	_, err := admission.ValidatingAdmissionPolicies().Create(r.ctx, &admissionv1.ValidatingAdmissionPolicy{
		ObjectMeta: named,
		Spec: admissionv1.ValidatingAdmissionPolicySpec{
			MatchConstraints: &admissionv1.MatchResources{ResourceRules: []admissionv1.NamedRuleWithOperations{{
				ResourceNames: []string{pod.Name},
				RuleWithOperations: admissionv1.RuleWithOperations{
					Operations: []admissionv1.OperationType{admissionv1.Delete},
					Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods"}},
				},
			}}},
			Validations: []admissionv1.Validation{{Expression: "false", Message: "it is protected"}},
		},
	}, metav1.CreateOptions{})
	if apierrors.IsNotFound(err) {
		r.t.Skip("admission policies need Kubernetes 1.30")
	}
	r.Must(err)
	r.t.Cleanup(func() { r.Must(admission.ValidatingAdmissionPolicies().Delete(r.ctx, r.Name, metav1.DeleteOptions{})) })
	must(admission.ValidatingAdmissionPolicyBindings().Create(r.ctx, &admissionv1.ValidatingAdmissionPolicyBinding{
		ObjectMeta: named,
		Spec:       admissionv1.ValidatingAdmissionPolicyBindingSpec{PolicyName: r.Name, ValidationActions: []admissionv1.ValidationAction{admissionv1.Deny}},
	}, metav1.CreateOptions{}))(r)
	r.Until("the policy to be in force", func() bool {
		return apierrors.IsInvalid(r.Kube.CoreV1().Pods(r.Namespace).Delete(r.ctx, pod.Name, metav1.DeleteOptions{DryRun: []string{metav1.DryRunAll}}))
	})
}

func TestANodeThatLeavesTheSelectorIsStillBroughtBack(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withStatefulSet()
	const label = "example.com/fenced"
	r.Must(r.patchNode(r.victim, `{"metadata":{"labels":{"`+label+`":"true"}}}`))
	r.run(config{Options: failover.Options{NodeSelector: label}})
	r.awaitHeartbeats(r.victim, 2)
	r.Machine(r.victim).PowerOff()
	r.awaitVerified()
	r.Must(r.patchNode(r.victim, `{"metadata":{"labels":{"`+label+`":null}}}`))
	r.Must(r.revive())
	r.awaitBackInService()
}

func TestAVolumeThatCannotLeaveItsNodeEndsTheFailover(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withStatefulSet()
	affinity := fmt.Appendf(nil, `{"spec":{"nodeAffinity":{"required":{"nodeSelectorTerms":[{"matchExpressions":[{"key":%q,"operator":"In","values":[%q]}]}]}}}}`, corev1.LabelHostname, r.victim)
	must(r.Kube.CoreV1().PersistentVolumes().Patch(r.ctx, r.data.Volume, types.MergePatchType, affinity, metav1.PatchOptions{}))(r)
	p := r.run(readOnly)
	r.awaitHeartbeats(r.victim, 2)
	r.Machine(r.victim).PowerOff()
	r.awaitVerified()
	expectText(r, p.awaitBlocker("DataOnFencedNode"), r.data.Name)
}

func TestLonghornInAnotherNamespaceIsNotTakenForNoTickets(t *testing.T) {
	r := newRig(t).withVM(kubevirt.V1_7)
	// The account may read every namespace, so the wrong one reads as empty.
	host := r.Host(testbed.Admin)
	host.LonghornNamespace = r.TokenNamespace
	controller := must(r.build(host, readOnly))(r)
	r.Machine(r.victim).PowerOff()
	r.MarkUnknown(r.victim)
	r.attest()
	r.Eventually("a blocker that names the setting", func() error {
		progress, err := controller.Step(r.ctx, r.victim)
		if text := fmt.Sprint(progress.Blockers); !strings.Contains(text, "Host.LonghornNamespace") {
			return errors.Join(err, fmt.Errorf("the blockers are %s", text))
		}
		return nil
	})
	r.expectNo("deletion of the instance manager", func(w testbed.Write) bool {
		return w.Verb == "delete" && w.Name == longhorn.InstanceManagerPod(r.victim)
	})
}
