package policies_test

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func newManager(cell *testbed.Cell) *cancellation.Manager {
	return must(cancellation.NewManager(cell.Host("tokens"), cancellation.Options{Namespace: cell.TokenNamespace}))(cell)
}

func open(cell *testbed.Cell, tokens *cancellation.Manager, kind, namespace, vm string) cancellation.Token {
	return must(tokens.Open(cell.Context(), cancellation.Spec{
		Subject: cancellation.Subject{APIVersion: "kubevirt.io/v1", Kind: kind, Namespace: namespace, Name: "earlier", UID: uuid.NewUUID()},
		Facts:   map[string]string{"vm": vm},
	}))(cell)
}

const migrationKind = "VirtualMachineInstanceMigration"

func migrate(cell *testbed.Cell, vm string) error {
	_, err := cell.Dynamic.Resource(kubevirt.VMIMs).Namespace(cell.Namespace).Create(cell.Context(), newMigration("next", vm), metav1.CreateOptions{DryRun: dryRun})
	return err
}

func awaitRefusal(cell *testbed.Cell, words string, write func() error) (refusal error) {
	cell.Eventually("a refusal with "+words, func() error {
		if refusal = write(); refusal == nil || !strings.Contains(refusal.Error(), words) {
			return errors.Join(errors.New("got"), refusal)
		}
		return nil
	})
	return refusal
}

func TestTheGateAndMayMigrateAgree(t *testing.T) {
	cell := newCell(t, policy.Gate)
	tokens := newManager(cell)
	controller := must(migration.New(cell.Host("tokens"), tokens, migration.Options{}))(cell)
	may := func(vm string) error {
		return controller.MayMigrate(t.Context(), types.NamespacedName{Namespace: cell.Namespace, Name: vm})
	}
	open(cell, tokens, migrationKind, "elsewhere", "free")
	open(cell, tokens, "VirtualMachineBackup", cell.Namespace, "free")

	commands := regexp.MustCompile(`"kubectl (-n \S+ annotate [^"]+)"`)
	runNamed := func(refusal error) {
		must(cell.Kubectl(strings.Fields(commands.FindStringSubmatch(refusal.Error())[1])...))(cell)
	}
	for i, wayOut := range []func(cancellation.Token, string){
		func(token cancellation.Token, _ string) {
			must(tokens.Settle(t.Context(), token.Subject.UID, cancellation.Aborted, ""))(cell)
		},
		func(_ cancellation.Token, vm string) { runNamed(migrate(cell, vm)) },
		func(_ cancellation.Token, vm string) { runNamed(may(vm)) },
	} {
		vm := fmt.Sprint("vm", i)
		token := open(cell, tokens, migrationKind, cell.Namespace, vm)
		_ = awaitRefusal(cell, "the end of that migration", func() error { return migrate(cell, vm) })
		blockers := []belay.Blocker{{Reason: "PodRunning", Message: `"reason":"Quoted"`}, {Reason: "PodRunning"}, {Reason: "FencingRequired"}}
		must(tokens.Update(t.Context(), token.Subject.UID, cancellation.Change{Report: &cancellation.Report{Participant: cancellation.Participant{Name: "owner"}, Blockers: blockers}}))(cell)
		refusal := awaitRefusal(cell, "It awaits: PodRunning, FencingRequired.", func() error { return migrate(cell, vm) })
		expect(t, vm, refusal, policy.Gate, true, "earlier", "kubectl delete validatingadmissionpolicybinding belay-migration-gate")
		if err := may(vm); !apierrors.IsConflict(err) || !strings.Contains(err.Error(), "awaits PodRunning, FencingRequired.") {
			t.Errorf("MayMigrate says %v", err)
		}
		cell.Must(errors.Join(migrate(cell, "free"), may("free")))

		wayOut(token, vm)
		cell.Must(may(vm))
		cell.Eventually("the gate to open", func() error { return migrate(cell, vm) })
	}

	open(cell, tokens, migrationKind, cell.Namespace, "left")
	_ = awaitRefusal(cell, "earlier", func() error { return migrate(cell, "left") })
	cell.Must(tokens.DropFinalizers(t.Context()))
	cell.Must(may("left"))
	cell.Eventually("an uninstall to open the gate", func() error { return migrate(cell, "left") })
}

func TestAStampedObjectIsRefusedOnceItsTokenIsCancelled(t *testing.T) {
	cell := newCell(t, policy.Stamps)
	tokens, api := newManager(cell), cell.Kube.CoreV1().ConfigMaps(cell.Namespace)
	stamped := func(token cancellation.Token) *corev1.ConfigMap {
		object := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "part-", Labels: map[string]string{"app": "export"}}}
		token.Stamp(object)
		return object
	}
	create := func(object *corev1.ConfigMap) error {
		_, err := api.Create(t.Context(), object, metav1.CreateOptions{})
		return err
	}
	cancelled, active, committed := open(cell, tokens, "Export", "", "a"), open(cell, tokens, "Export", "", "b"), open(cell, tokens, "Export", "", "c")
	earlier := must(api.Create(t.Context(), stamped(cancelled), metav1.CreateOptions{}))(cell)
	must(tokens.Commit(t.Context(), committed.Subject.UID, ""))(cell)
	must(tokens.Cancel(t.Context(), cancelled.Subject.UID, cancellation.CauseRequested, ""))(cell)

	expect(t, "a stamp", awaitRefusal(cell, "was cancelled", func() error { return create(stamped(cancelled)) }), policy.Stamps, true, cancelled.Lease.Name)
	cell.Must(errors.Join(create(stamped(active)), create(stamped(committed)), create(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "plain"}})))
	if earlier.Data = map[string]string{"undone": "yes"}; earlier.Labels["app"] != "export" {
		t.Errorf("the stamp replaced the labels: %v", earlier.Labels)
	}
	must(api.Update(t.Context(), earlier, metav1.UpdateOptions{}))(cell)
	cell.Must(api.Delete(t.Context(), earlier.Name, metav1.DeleteOptions{}))
}
