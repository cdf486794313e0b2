package token_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leaselock"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("got the error %v, want one with %q", err, part)
		}
	}
}

// These are the commands of docs/lease-format.md.
func TestKubectlIsAParticipant(t *testing.T) {
	t.Parallel()
	c := newCell(t)
	m := c.running(c.Host("tokens"), cancellation.Options{})
	kubectl := func(args ...string) string {
		out, err := c.Kubectl(append([]string{"-n", c.TokenNamespace}, args...)...)
		c.Must(err)
		return out
	}
	backdate := `{"spec":{"acquireTime":"2000-01-01T00:00:00.000000Z"}}`
	for uid, way := range map[types.UID]struct {
		command []string
		kind    cancellation.CauseKind
	}{
		"a": {[]string{"annotate", "--overwrite", "lease", leaseName("a"), "cancellation.harvesterhci.io/state=Cancelled", "cancellation.harvesterhci.io/reason=maintenance"}, cancellation.CauseRequested},
		"b": {[]string{"patch", "lease", leaseName("b"), "--type=merge", "-p", backdate}, "Backdated"},
		"c": {[]string{"delete", "--wait=false", "lease", leaseName("c")}, "LeaseDeleted"},
	} {
		c.ok(m.Open(c.Context(), cancellation.Spec{Subject: subject(uid)}))
		joined := c.join(m, uid, "worker", 0)
		kubectl(way.command...)
		if cause := c.awaitEnd(joined); cause.Kind != way.kind {
			t.Errorf("kubectl %q gave %v", way.command, cause)
		}
	}
	kubectl("annotate", "--overwrite", "lease", leaseName("a"), `participant.cancellation.harvesterhci.io/worker={"stage":0,"stopped":true}`)
	if token := c.ok(m.Get(c.Context(), "a")); !owner.Stopped(token, "worker") || token.Cause.Reason != "maintenance" {
		t.Errorf("the token is %+v", token)
	}
	if out := kubectl("get", "leases", "-l", "cancellation.harvesterhci.io/token"); strings.Count(out, " job-") != 3 {
		t.Errorf("kubectl lists:\n%s", out)
	}
	if out := kubectl("get", "lease", leaseName("b"), "-o", `jsonpath={.metadata.annotations.cancellation\.harvesterhci\.io/state}`); out != "Cancelled" {
		t.Errorf("kubectl reads the state %q", out)
	}

	for _, lease := range strings.Fields(kubectl("get", "leases", "-l", "cancellation.harvesterhci.io/token", "-o", "name")) {
		kubectl("patch", lease, "--type=merge", "-p", `{"metadata":{"finalizers":null}}`)
	}
	kubectl("delete", "leases", "-l", "cancellation.harvesterhci.io/token", "--ignore-not-found")
	if left, err := m.List(c.Context()); len(left) > 0 || err != nil {
		t.Errorf("after the uninstall there are %v: %v", left, err)
	}
}

func TestFieldsAreNotTracked(t *testing.T) {
	t.Parallel()
	c := newCell(t)
	m := c.manager(c.Host("tokens"), cancellation.Options{})
	c.ok(m.Open(c.Context(), cancellation.Spec{Subject: subject("a")}))
	c.ok(m.Renew(c.Context(), "a"))
	stored, err := c.Kube.CoordinationV1().Leases(c.TokenNamespace).Get(c.Context(), leaseName("a"), metav1.GetOptions{})
	if err != nil || len(stored.ManagedFields) > 0 {
		t.Errorf("the Lease is %v: %v", stored, err)
	}
}

func TestMissingRBACIsNamedAndOutlasted(t *testing.T) {
	t.Parallel()
	c := newCell(t)
	client := c.Client()
	m := c.manager(client.Host(), cancellation.Options{})
	c.start(m)
	_, err := m.Open(c.Context(), cancellation.Spec{Subject: subject("a")})
	wantError(t, err, "Lease "+c.TokenNamespace+"/"+leaseName("a"), "forbidden")
	if blocker, _ := kube.BlockerFor(err); blocker.Reason != belay.ReasonForbidden {
		t.Errorf("the blocker is %v", blocker)
	}
	_, err = m.Join(c.Context(), "a", cancellation.Participant{})
	wantError(t, err, c.TokenNamespace, "forbidden", `cannot create resource "leases"`)

	client.Grant("tokens")
	c.Until("the manager to recover", func() bool { return m.Check("a") == cancellation.Absent })
}

func TestMissingNamespaceIsNamed(t *testing.T) {
	t.Parallel()
	c := newCell(t)
	m := c.manager(c.Host(testbed.Admin), cancellation.Options{Namespace: "nowhere"})
	c.start(m)
	_, err := m.Open(c.Context(), cancellation.Spec{Subject: subject("a")})
	wantError(t, err, `namespaces "nowhere" not found`)
	wantError(t, m.WaitForSync(c.Context()), `namespaces "nowhere" not found`)
	if _, err := m.Get(c.Context(), "a"); !errors.Is(err, cancellation.ErrNotFound) {
		t.Errorf("Get gives %v", err)
	}
}

func TestTokensDoNotHoldUpTheirNamespace(t *testing.T) {
	t.Parallel()
	for _, when := range []string{"running", "started later"} {
		t.Run(when, func(t *testing.T) {
			t.Parallel()
			c := newCell(t)
			// A role in the namespace would be deleted with it.
			host, opts := c.Host(testbed.Admin), cancellation.Options{Namespace: c.Namespace, DeletionGrace: time.Hour}
			cli, leases := c.manager(host, opts), c.Kube.CoordinationV1().Leases(c.Namespace)
			for _, uid := range []types.UID{"active", "committed", "newer"} {
				c.ok(cli.Open(c.Context(), cancellation.Spec{Subject: subject(uid), HealthTested: true}))
			}
			c.ok(cli.Commit(c.Context(), "committed", ""))
			_, err := leases.Patch(c.Context(), leaseName("newer"), types.MergePatchType,
				[]byte(`{"metadata":{"annotations":{"cancellation.harvesterhci.io/version":"2"}}}`), metav1.PatchOptions{})
			c.Must(err)

			if when == "running" {
				c.running(host, opts)
			}
			c.Must(c.Kube.CoreV1().Namespaces().Delete(c.Context(), c.Namespace, metav1.DeleteOptions{}))
			if when != "running" {
				c.Until("the Leases to be deleted", func() bool { return !c.ok(cli.Get(c.Context(), "active")).Deleted.IsZero() })
				c.running(host, opts)
			}
			for _, uid := range []types.UID{"active", "committed", "newer"} {
				c.AwaitGone(standin.Leases, c.Namespace, leaseName(uid))
			}
		})
	}
}

// Kubernetes 1.33 and later stop a namespace's pods before they delete anything else.
func TestHostThatGoesWithTheNamespaceFreesItsTokens(t *testing.T) {
	t.Parallel()
	c := newCell(t)
	pods := c.Kube.CoreV1().Pods(c.Namespace)
	_, err := pods.Create(c.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "host", Finalizers: []string{"example.com/running"}},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "host", Image: "host"}}},
	}, metav1.CreateOptions{})
	c.Must(err)
	host, opts := c.Host(testbed.Admin), cancellation.Options{Namespace: c.Namespace}
	m := c.manager(host, opts)
	stop := c.start(m)
	c.Must(m.WaitForSync(c.Context()))
	c.ok(m.Open(c.Context(), cancellation.Spec{Subject: subject("a")}))

	c.Must(c.Kube.CoreV1().Namespaces().Delete(c.Context(), c.Namespace, metav1.DeleteOptions{}))
	c.Until("the namespace to refuse new Leases", func() bool {
		_, err := c.manager(host, opts).Now(c.Context())
		return err != nil
	})
	stop()
	_, err = pods.Patch(c.Context(), "host", types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
	c.Must(err)
	c.AwaitGone(standin.Leases, c.Namespace, leaseName("a"))
}

func TestAbandonedTokenStaysWhileItsSubjectMayExist(t *testing.T) {
	t.Parallel()
	c := newCell(t)
	client := c.Client(testbed.Admin)
	looks := make(chan string, 1000)
	client.Intercept(func(r *http.Request) error {
		if strings.HasSuffix(r.URL.Path, "/operation") {
			looks <- r.URL.Path
		}
		return nil
	})
	cli := c.manager(client.Host(), cancellation.Options{})
	configMaps := c.Kube.CoreV1().ConfigMaps(c.Namespace)
	operation, err := configMaps.Create(c.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "operation"}}, metav1.CreateOptions{})
	c.Must(err)
	for uid, kind := range map[types.UID]string{operation.UID: "ConfigMap", "replaced": "ConfigMap", "unknowable": "NoSuchKind"} {
		c.ok(cli.Open(c.Context(), cancellation.Spec{
			Subject: cancellation.Subject{APIVersion: "v1", Kind: kind, Namespace: c.Namespace, Name: "operation", UID: uid}, HealthTested: true,
		}))
	}
	c.running(client.Host(), cancellation.Options{AbandonAfter: 500 * time.Millisecond})
	c.AwaitGone(standin.Leases, c.TokenNamespace, leaseName("replaced"))
	for len(looks) > 0 {
		<-looks
	}
	c.Until("the collector to look at the others again", func() bool { return len(looks) >= 4 })
	c.ok(cli.Get(c.Context(), operation.UID))

	c.Must(configMaps.Delete(c.Context(), "operation", metav1.DeleteOptions{}))
	c.AwaitGone(standin.Leases, c.TokenNamespace, leaseName(operation.UID))
	c.ok(cli.Get(c.Context(), "unknowable"))
}

func TestNoGoroutineOutlivesRun(t *testing.T) {
	c := newCell(t)
	host := c.Host("tokens")
	c.ok(c.manager(host, cancellation.Options{}).Open(c.Context(), cancellation.Spec{Subject: subject("a"), Timeout: time.Hour}))
	before := goleak.IgnoreCurrent() // The connection is up by now.

	m := c.manager(host, cancellation.Options{})
	stop := c.start(m)
	cancelled, left := c.join(m, "a", "one", 0), c.join(m, "a", "two", 0)
	left.Leave()
	c.Must(cancelled.Cancel(""))
	c.ok(m.Open(c.Context(), cancellation.Spec{Subject: subject("b")}))
	c.join(m, "b", "forgotten", 0)
	lock, err := leaselock.New(host, c.TokenNamespace, "lock", leaselock.Options{Duration: time.Hour})
	c.Must(err)
	c.Must(lock.Run(c.Context(), func(context.Context, leaselock.Grant) error { return nil }))
	stop()
	c.Eventually("every goroutine to end", func() error { return goleak.Find(before) })
}
