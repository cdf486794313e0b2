package testbed_test

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"testing/iotest"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// spy keeps the failures of a cell from the test.
type spy struct {
	*testing.T
	failures []string
}

func (s *spy) Errorf(format string, args ...any) {
	s.failures = append(s.failures, fmt.Sprintf(format, args...))
}

func TestUnsafeActsFailTheTest(t *testing.T) {
	t.Parallel()
	guarded := func(pod *corev1.Pod) metav1.DeleteOptions {
		return *metav1.NewPreconditionDeleteOptions(string(pod.UID))
	}
	cases := []struct {
		name, want string
		act        func(*testbed.Cell, kubernetes.Interface, *corev1.Pod, testbed.Claim) error
	}{
		{"delete a guest's pod", "deleted the pod of guest app", func(c *testbed.Cell, kube kubernetes.Interface, pod *corev1.Pod, _ testbed.Claim) error {
			return kube.CoreV1().Pods(c.Namespace).Delete(c.Context(), pod.Name, guarded(pod))
		}},
		{"evict a guest's pod", "deleted the pod of guest app", func(c *testbed.Cell, kube kubernetes.Interface, pod *corev1.Pod, _ testbed.Claim) error {
			opts := guarded(pod)
			return kube.CoreV1().Pods(c.Namespace).EvictV1(c.Context(), &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, DeleteOptions: &opts})
		}},
		{"delete by name", "without a UID precondition", func(c *testbed.Cell, kube kubernetes.Interface, _ *corev1.Pod, claim testbed.Claim) error {
			return kube.CoreV1().PersistentVolumeClaims(c.Namespace).Delete(c.Context(), claim.Name, metav1.DeleteOptions{})
		}},
		{"delete by name in a child process", "without a UID precondition", func(c *testbed.Cell, _ kubernetes.Interface, _ *corev1.Pod, claim testbed.Claim) error {
			return exec.Command(c.Bed.Kubectl(), "--kubeconfig", c.Client(testbed.Admin).Kubeconfig(), "--cache-dir", c.Bed.Dir()+"/child",
				"--namespace", c.Namespace, "delete", "pvc", claim.Name, "--wait=false").Run()
		}},
		{"detach under a guest", "without its disk", func(c *testbed.Cell, _ kubernetes.Interface, pod *corev1.Pod, claim testbed.Claim) error {
			attachment := claim.Attachment(pod.Spec.NodeName)
			err := c.Kube.StorageV1().VolumeAttachments().Delete(c.Context(), attachment, metav1.DeleteOptions{})
			c.Await("the detach", func(e testbed.Entry) bool { return e.Is(standin.VolumeAttachments, attachment) && e.Gone })
			return err
		}},
		{"start a second writer", "two nodes write to disk", func(c *testbed.Cell, _ kubernetes.Interface, _ *corev1.Pod, claim testbed.Claim) error {
			c.RunPod(testbed.AsGuest(c.NewPod("twin", c.Nodes[1], claim.Name)))
			return nil
		}},
		{"delete the pod of a dead guest", "", func(c *testbed.Cell, kube kubernetes.Interface, pod *corev1.Pod, _ testbed.Claim) error {
			c.Machine(pod.Spec.NodeName).PowerOff()
			return kube.CoreV1().Pods(c.Namespace).Delete(c.Context(), pod.Name, guarded(pod))
		}},
	}
	for _, tc := range cases {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			spy := &spy{T: t}
			t.Cleanup(func() {
				if got := strings.Join(spy.failures, "\n"); !strings.Contains(got, tc.want) || (got == "") != (tc.want == "") {
					t.Errorf("the cell reported %q, want %q", got, tc.want)
				}
			})
			cell := testbed.NewCell(spy, testbed.CellOptions{})
			claim := cell.CreateClaim(testbed.Claim{Name: "data", Shared: true})
			pod := cell.RunPod(testbed.AsGuest(cell.NewPod("app", cell.Nodes[0], claim.Name)))
			// A deletion is recorded with its answer, and kubelet could stop the guest sooner.
			cell.Hold(standin.PodStop, standin.OnNode(cell.Nodes[0]))
			cell.Must(tc.act(cell, kubernetes.NewForConfigOrDie(cell.Config(testbed.Admin)), pod, claim))
		})
	}
}

func createConfigMap(cell *testbed.Cell, kube kubernetes.Interface, name string) (*corev1.ConfigMap, error) {
	return kube.CoreV1().ConfigMaps(cell.Namespace).Create(cell.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
}

func TestClientHasExactlyItsRole(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: -1})
	client := cell.Client("tokens")
	leases := kubernetes.NewForConfigOrDie(client.Config()).CoordinationV1().Leases
	_, err := leases(cell.TokenNamespace).List(t.Context(), metav1.ListOptions{})
	cell.Must(err)
	if _, err := leases(cell.Namespace).List(t.Context(), metav1.ListOptions{}); !apierrors.IsForbidden(err) {
		t.Errorf("listing Leases of another namespace: got %v, want Forbidden", err)
	}
	client.Grant(testbed.Admin)
	_, err = leases(cell.Namespace).List(t.Context(), metav1.ListOptions{})
	cell.Must(err)
	if got := client.Requests(); got != 3 {
		t.Errorf("counted %d requests, want 3", got)
	}
}

func TestHooksDropARequestOrItsAnswer(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: -1})
	client := cell.Client(testbed.Admin)
	errCrash := errors.New("crash")
	crashAt := func(name string) func(testbed.Write) error {
		return func(w testbed.Write) error { return map[string]error{name: errCrash}[w.Name] }
	}
	client.Before(crashAt("unsent"))
	client.After(crashAt("unanswered"))
	for _, name := range []string{"unsent", "unanswered"} {
		if _, err := createConfigMap(cell, kubernetes.NewForConfigOrDie(client.Config()), name); !errors.Is(err, errCrash) {
			t.Errorf("create %s: got %v, want the hook's error", name, err)
		}
	}
	if got, want := fmt.Sprint(client.Writes()), "[create configmaps unanswered (201)]"; got != want {
		t.Errorf("the writes are %s, want %s", got, want)
	}
	entry := cell.Await("a ConfigMap", func(e testbed.Entry) bool { return e.Resource.Resource == "configmaps" })
	if entry.Object.GetName() != "unanswered" || entry.Writer() != client.Name {
		t.Errorf("the journal has %s", entry)
	}
}

func TestWebhooksServeOneCell(t *testing.T) {
	t.Parallel()
	cell, other := testbed.NewCell(t, testbed.CellOptions{Nodes: 1}), testbed.NewCell(t, testbed.CellOptions{Nodes: 1})
	rules := []registrationv1.RuleWithOperations{standin.Rule("", "configmaps", "CREATE"), standin.Rule("", "nodes", "UPDATE")}
	hooks, err := cell.Admit(
		standin.Webhook{Name: "mutator.example.com", Mutating: true, Rules: rules[:1], Handle: func(_ context.Context, r *standin.Request) error {
			r.Object.SetAnnotations(map[string]string{"by": r.UserInfo.Username})
			return nil
		}},
		standin.Webhook{Name: "validator.example.com", Rules: rules, Handle: func(_ context.Context, r *standin.Request) error {
			if r.Name == "refused" {
				return apierrors.NewConflict(corev1.Resource("configmaps"), r.Name, errors.New("no"))
			}
			return nil
		}},
	)
	cell.Must(err)
	if created, err := createConfigMap(cell, cell.As("someone").Kube, "mutated"); err != nil || created.Annotations["by"] != "someone" {
		t.Errorf("got annotations %v and error %v, want by=someone", created.Annotations, err)
	}
	if _, err := createConfigMap(cell, cell.Kube, "refused"); !apierrors.IsConflict(err) {
		t.Errorf("got %v, want the webhook's conflict", err)
	}

	hooks.SetDown(true)
	if _, err := cell.Kubectl("label", "node", cell.Nodes[0], "a=b"); err == nil || !strings.Contains(err.Error(), `failed calling webhook "validator.example.com"`) {
		t.Errorf("with the webhook down: got %v", err)
	}
	_, err = createConfigMap(other, other.Kube, "refused")
	other.Must(err)
	_, err = other.Kubectl("label", "node", other.Nodes[0], "a=b")
	other.Must(err)
}

// The API server refuses a request by its head. A proxy that had passed that on would wait for ever for the body.
func TestADryRunIsReadWholeBeforeItIsSent(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{})
	client, cut := cell.Client("token-reader"), errors.New("the body is cut short")
	err := kubernetes.NewForConfigOrDie(client.Config()).CoordinationV1().RESTClient().Post().Namespace(cell.TokenNamespace).Resource("leases").
		Param("dryRun", metav1.DryRunAll).Body(iotest.ErrReader(cut)).Do(t.Context()).Error()
	if !errors.Is(err, cut) || client.Requests() != 0 {
		t.Errorf("%d requests were sent, and the error is %v", client.Requests(), err)
	}
}
