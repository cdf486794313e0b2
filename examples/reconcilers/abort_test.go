package reconcilers_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sirupsen/logrus"
	logtest "github.com/sirupsen/logrus/hooks/test"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/client"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/backup"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/examples/reconcilers/wrangler"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func (s *site) awaitAborted(m *kubevirt.Migration, cause cancellation.CauseKind) cancellation.Token {
	s.t.Helper()
	token := s.AwaitOutcome(m.UID)
	if token.Outcome != cancellation.Aborted || token.Cause.Kind != cause {
		s.t.Fatalf("the outcome is %s, for the cause %v", token.Outcome, token.Cause)
	}
	s.CheckSettledOn(s.Nodes[0])
	return token
}

func wrote(account *testbed.Client, verb, resource string) bool {
	return slices.ContainsFunc(account.Writes(), func(w testbed.Write) bool { return w.OK() && w.Verb == verb && w.Resource.Resource == resource })
}

func TestThreeHostsShareOneToken(t *testing.T) {
	s := newSite(t)
	logs, events := logtest.NewGlobal(), record.NewFakeRecorder(1000)
	owner, compute, storage := s.startOwner(events), s.startWorkqueue(migration.Compute), s.startControllerRuntime(migration.Storage)

	m := s.Migrate("move", s.Nodes[1], kubevirt.Transfer)
	// Longhorn waits, so that the outcome cannot overtake either report.
	resume := s.Longhorn.HoldDeletions()
	s.Abort(m, "wrong target")
	s.Until("compute and storage to report", func() bool { return wrote(compute, "update", "leases") && wrote(storage, "update", "leases") })
	resume()
	token := s.awaitAborted(m, cancellation.CauseAnnotation)

	leases, err := s.Kube.CoordinationV1().Leases(s.TokenNamespace).List(s.Context(), metav1.ListOptions{LabelSelector: "harvesterhci.io/migration-uid"})
	s.Must(err)
	if len(leases.Items) != 1 || token.Cause.By != "belay-harvester" {
		t.Errorf("there are %d tokens, and %q cancelled", len(leases.Items), token.Cause.By)
	}
	if !wrote(owner, "create", "leases") || !wrote(compute, "delete", kubevirt.VMIMs.Resource) {
		t.Errorf("a host has not done its part: %v", s.Writes())
	}
	s.Until("an Event with the reason", func() bool { return len(events.Events) > 0 && strings.Contains(<-events.Events, "wrong target") })
	if !slices.ContainsFunc(logs.AllEntries(), func(e *logrus.Entry) bool { return strings.Contains(fmt.Sprint(e.Message, e.Data), m.Name) }) {
		t.Error("logrus has heard nothing of the migration")
	}

	m.Release()
	next := s.Migrate("next", s.Nodes[2], "")
	if outcome := s.AwaitOutcome(next.UID).Outcome; outcome != cancellation.Migrated {
		t.Errorf("a migration that nobody aborts ends as %s", outcome)
	}
	s.CheckSettledOn(s.Nodes[2])
}

// Only its target pod still leads to a migration that was deleted before any host ran.
func TestHostsThatStartLateFinishTheJob(t *testing.T) {
	s := newSite(t)
	m := s.Migrate("move", s.Nodes[1], kubevirt.BeforeHandoff)
	s.VM.Hold(kubevirt.Unattended)
	s.Must(m.Delete(s.Context()))
	_, err := s.Dynamic.Resource(kubevirt.VMIMs).Namespace(s.Namespace).
		Patch(s.Context(), m.Name, types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
	s.Must(client.IgnoreNotFound(err))
	if m.TargetPod() == nil {
		t.Fatal("nothing is left to clean up")
	}
	s.startWorkqueue(migration.Owner, migration.Storage)
	s.startControllerRuntime(migration.Compute)
	if outcome := s.AwaitOutcome(m.UID).Outcome; outcome != cancellation.Aborted {
		t.Errorf("the outcome is %s", outcome)
	}
	s.CheckSettledOn(s.Nodes[0])
}

func TestHarvesterAlone(t *testing.T) {
	s := newSite(t)
	ctx, vm := s.Context(), s.VM.Name
	_, leader := s.startWrangler(wrangler.Config{Backups: &backup.Options{Namespace: s.Namespace}})
	m := s.Migrate("move", s.Nodes[1], kubevirt.Transfer)
	s.AwaitToken(m.UID, "is open", func(cancellation.Token) bool { return true })
	replica, follower := s.startWrangler(wrangler.Config{})
	webhook, err := wrangler.Connect(ctx, wrangler.Config{RestConfig: s.Config("tokens"), Tokens: cancellation.Options{Namespace: s.TokenNamespace}})
	s.Must(err)

	resume := s.Longhorn.HoldDeletions()
	s.Must(replica.Abort(ctx, s.Namespace, m.Name, "the dashboard's button"))
	s.Must(m.AwaitGone(ctx))
	for _, asked := range []*wrangler.Belay{replica, webhook} {
		if err := asked.MayMigrate(ctx, s.Namespace, vm); !apierrors.IsConflict(err) {
			t.Errorf("while Longhorn rolls back, the answer is %v", err)
		}
	}
	resume()
	s.awaitAborted(m, cancellation.CauseRequested)
	s.Eventually("the VM to be free again", func() error { return webhook.MayMigrate(ctx, s.Namespace, vm) })
	s.Until("the VM to show the outcome", func() bool {
		shown, err := s.Dynamic.Resource(kubevirt.VMs).Namespace(s.Namespace).Get(ctx, vm, metav1.GetOptions{})
		return err == nil && strings.Contains(shown.GetAnnotations()["cancellation.harvesterhci.io/last-migration"], `"Aborted"`)
	})
	if !wrote(leader, "delete", kubevirt.VMIMs.Resource) || wrote(follower, "delete", kubevirt.VMIMs.Resource) {
		t.Errorf("the leader should have done the work: %v", s.Writes())
	}
}

func TestControllerRuntimeAlone(t *testing.T) {
	s := newSite(t)
	s.startControllerRuntime(migration.Owner, migration.Compute, migration.Storage)
	m := s.Migrate("move", s.Nodes[1], kubevirt.Transfer)
	s.Abort(m, "")
	s.awaitAborted(m, cancellation.CauseAnnotation)
}

func TestLentCachesServeTheStepsThatOnlyWait(t *testing.T) {
	s := newSite(t)
	s.startOwner(nil)
	compute := s.startWorkqueue(migration.Compute)
	// Every step reads the nodes, which are not lent. A live one lists pods too.
	var cachedReads atomic.Int64
	compute.Intercept(func(r *http.Request) error {
		switch {
		case strings.HasSuffix(r.URL.Path, "/pods"):
			cachedReads.Store(0)
		case strings.Contains(r.URL.Path, "/nodes/"):
			cachedReads.Add(1)
		}
		return nil
	})
	m := s.Migrate("move", s.Nodes[1], kubevirt.Transfer)
	restore := s.KubeVirt.SilenceHandler(s.Nodes[0])
	s.Abort(m, "")
	s.Until("the migration's deletion", func() bool { return wrote(compute, "delete", kubevirt.VMIMs.Resource) })
	cachedReads.Store(0)
	s.Until("a few steps in a row that list no pods", func() bool { return cachedReads.Load() > 5 })
	restore()
	s.awaitAborted(m, cancellation.CauseAnnotation)
}
