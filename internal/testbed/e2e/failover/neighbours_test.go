package failover_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	backend "github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/crash"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
	"github.com/belay-k8s/belay/internal/testbed/standin/nodedown"
)

// Harvester's timers start when belay writes Ready=Unknown. Cut to nothing, they
// make the two race.
func TestBesideHarvestersNodeDownController(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		opts    nodedown.Options
		release kubevirt.Release
		long    bool
	}{
		"1.7, racing":   {opts: nodedown.Options{Period: 1, MigrationTimeout: 1}, release: kubevirt.V1_7},
		"1.3, racing":   {opts: nodedown.Options{Generation: nodedown.Deleting, Period: 1}, release: kubevirt.V1_1, long: true},
		"1.7, default":  {release: kubevirt.V1_7, long: true},
		"1.3, default":  {opts: nodedown.Options{Generation: nodedown.Deleting}, release: kubevirt.V1_1, long: true},
		"1.7, disabled": {opts: nodedown.Options{Disabled: true}, release: kubevirt.V1_7, long: true},
	} {
		t.Run(name, func(t *testing.T) {
			if tc.long {
				testbed.Long(t)
			}
			r := newRig(t).withVM(tc.release)
			r.Must(nodedown.Start(r.World, tc.opts))
			byHarvester := func(e testbed.Entry) bool { return e.Writer() == nodedown.Author }
			p := r.process(readOnly)
			// However late Harvester is, KubeVirt's heartbeat is left for it to backdate.
			p.client.Before(func(w testbed.Write) error {
				if tc.opts.Period == 0 || w.Resource != standin.Nodes || !says(w, kubevirt.AnnotationHeartbeat) {
					return nil
				}
				if _, acted := r.Journal.First(byHarvester); !acted {
					return errors.New("it is Harvester's turn")
				}
				return nil
			})
			p.start()

			r.Machine(r.victim).PowerOff()
			r.awaitMoved()
			r.awaitVerified()
			if tc.opts.Period != 0 {
				r.Await("Harvester to act too", byHarvester)
			}
			r.Must(r.revive())
			r.awaitBackInService()
		})
	}
}

// The setting is the cluster's, so other tests' controllers warn of it too.
func TestHarvestersOwnTimerIsWarnedOf(t *testing.T) {
	r := newRig(t)
	settings := r.Dynamic.Resource(schema.GroupVersionResource{Group: "harvesterhci.io", Version: "v1beta1", Resource: "settings"})
	const name = "vm-force-reset-policy"
	must(settings.Create(r.ctx, &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "harvesterhci.io/v1beta1", "kind": "Setting", "metadata": map[string]any{"name": name},
		"default": `{"enable":true,"period":15,"vmMigrationTimeout":180}`,
	}}, metav1.CreateOptions{}))(r)
	t.Cleanup(func() { r.Must(settings.Delete(r.ctx, name, metav1.DeleteOptions{})) })
	r.cutOff(r.victim)

	expectText(r, r.run(readOnly).awaitBlocker(failover.ReasonUnfencedRelease), "3m15s after it falls silent")
	expectText(r, r.Journal.String(), "Warning: Unless it is upgrading, Harvester releases")

	if !r.ServesPolicies() {
		return
	}
	for i, guard := range []policy.Policy{policy.TaintGuard, policy.LauncherGuard} {
		r.Enforce(guard)
		progress := must(must(r.build(r.Host("failover"), readOnly))(r).Step(r.ctx, r.victim))(r)
		if text := fmt.Sprint(progress.Blockers); strings.Contains(text, string(failover.ReasonUnfencedRelease)) != (i == 0) || len(progress.Blockers) == 0 {
			t.Errorf("with %d guards, the blockers are %s", i+1, text)
		}
	}
}

func TestAWebhookOnNodesIsDown(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withVM(kubevirt.V1_7)
	p := r.run(readOnly)
	const name = "nodes.example.test"
	webhook := must(r.Admit(standin.Webhook{Name: name, Rules: []registrationv1.RuleWithOperations{standin.Rule("", "nodes", registrationv1.Update)}}))(r)
	webhook.SetDown(true)
	r.Machine(r.victim).PowerOff()

	expectText(r, p.awaitBlocker(belay.ReasonWebhookUnavailable), name)
	r.expectNo("pod deleted from a node without the taint", func(w testbed.Write) bool { return w.Resource == standin.Pods })
	webhook.SetDown(false)
	r.awaitMoved()
	r.awaitVerified()
}

// migrating holds the VM's migration to the second node in its transfer, under
// a controller with all three roles.
func (r *rig) migrating() *kubevirt.Migration {
	host := r.Host("tokens", "evidence-reader", "migration-owner", "migration-compute", "migration-storage")
	tokens := must(cancellation.NewManager(host, cancellation.Options{Namespace: r.TokenNamespace}))(r)
	controller := must(migration.New(host, tokens, migration.Options{
		Evidence:  must(fencing.NewStore(host, fencing.StoreOptions{Namespace: r.EvidenceNamespace}))(r),
		Namespace: r.Namespace, KubeVirtNamespace: r.TokenNamespace, LonghornNamespace: r.LonghornNamespace,
	}))(r)
	r.background(func(ctx context.Context) error { return crash.RunAll(ctx, tokens.Run, controller.Run) })
	m := must(r.vm.Migrate(r.ctx, kubevirt.MigrateOptions{To: r.Nodes[1], HoldAt: kubevirt.Transfer}))(r)
	r.migrationToken(m, "exists", func(cancellation.Token) bool { return true })
	return m
}

func (r *rig) migrationToken(m *kubevirt.Migration, what string, holds func(cancellation.Token) bool) (token cancellation.Token) {
	r.t.Helper()
	r.Eventually("a migration's token that "+what, func() (err error) {
		if token, err = r.tokens.Get(r.ctx, m.UID); err == nil && !holds(token) {
			err = fmt.Errorf("it is %s, with the blockers %v", token.State, token.Blockers)
		}
		return err
	})
	return token
}

func TestAnAbortWhoseTargetIsDeadSettlesOnEvidence(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withVM(kubevirt.V1_7)
	source, guest := r.victim, r.Truth.Guests()[0]
	m := r.migrating()
	r.victim = r.Nodes[1]
	r.Machine(r.victim).PowerOff()
	r.MarkUnknown(r.victim)
	must(r.tokens.Cancel(r.ctx, m.UID, cancellation.CauseRequested, "the target is gone"))(r)
	r.migrationToken(m, "needs fencing", blockedBy(belay.ReasonFencingRequired))

	r.run(readOnly)
	if token := r.migrationToken(m, "is settled", cancellation.Token.Settled); token.Outcome != cancellation.Aborted {
		t.Errorf("the outcome is %s", token.Outcome)
	}
	r.awaitVerified()
	r.awaitMoved()
	if now, alive := r.Truth.Guest(guest.ID); !alive || now.Node != source {
		t.Errorf("the guest was disturbed: %s", r.vm)
	}
}

func TestAMigrationThatTouchesADeadNodeIsCancelled(t *testing.T) {
	t.Parallel()
	for side, name := range []string{"source", "target"} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t).withVM(kubevirt.V1_7)
			m := r.migrating()
			r.victim = r.Nodes[side]
			// KubeVirt would race the failover to be the token's cause.
			start := r.kv.StopController()
			r.run(readOnly)
			r.Machine(r.victim).PowerOff()
			r.migrationToken(m, "is cancelled", func(token cancellation.Token) bool { return token.State == cancellation.Cancelled })
			start()
			r.awaitVerified()
			// A source learns that its target has lost power only from its progress timeout.
			r.kv.Skip(151 * time.Second)

			token := r.migrationToken(m, "is settled", cancellation.Token.Settled)
			if want := []cancellation.Outcome{cancellation.Lost, cancellation.Aborted}[side]; token.State != cancellation.Cancelled || token.Outcome != want {
				t.Errorf("the token is %s and %s, want %s", token.State, token.Outcome, want)
			}
			expectText(r, token.Cause.Reason, r.victim+" is fenced")
			r.awaitMoved()
		})
	}
}

// The guest has left, but Longhorn still counts the volume as the source's. Failing
// that node's instance manager now would take the disk from the guest.
func TestTheOldSourceDiesBeforeLonghornConfirms(t *testing.T) {
	testbed.Long(t)
	r := newRig(t).withVM(kubevirt.V1_7)
	m := must(r.vm.Migrate(r.ctx, kubevirt.MigrateOptions{To: r.Nodes[1], HoldAt: kubevirt.Transfer}))(r)
	r.lh.HangManagers()
	m.Release()
	r.Must(r.vm.AwaitRunning(r.ctx, r.Nodes[1]))
	r.Machine(r.victim).PowerOff()

	r.run(readOnly).awaitBlocker(backend.ReasonMigrating)
	r.expectNo("deletion of the instance manager", func(w testbed.Write) bool {
		return w.Verb == "delete" && w.Name == longhorn.InstanceManagerPod(r.victim)
	})
	r.Must(r.lh.StartManagers(r.ctx))
	r.awaitVerified()
	r.awaitMoved()
}
