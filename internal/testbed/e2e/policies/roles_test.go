package policies_test

import (
	"context"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/leaselock"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
)

func as(cell *testbed.Cell, roles ...string) kubernetes.Interface {
	return kubernetes.NewForConfigOrDie(cell.Config(roles...))
}

func TestTheRoleTokensWritesOnlyTokens(t *testing.T) {
	cell := newCell(t, policy.RoleTokens, policy.RoleAttest)
	ctx := t.Context()
	election := must(cell.Kube.CoordinationV1().Leases(cell.TokenNamespace).Create(ctx,
		&coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "virt-controller"}}, metav1.CreateOptions{}))(cell)
	election.Labels = map[string]string{"cancellation.harvesterhci.io/token": "true"}
	for roles, refused := range map[string]bool{"tokens": true, "failover": true, "tokens " + testbed.Admin: false} {
		leases := as(cell, strings.Fields(roles)...).CoordinationV1().Leases(cell.TokenNamespace)
		_, err := leases.Update(ctx, election, metav1.UpdateOptions{DryRun: dryRun})
		expect(t, roles+" updates an election", err, policy.RoleTokens, refused, "only cancellation tokens")
		err = leases.Delete(ctx, election.Name, metav1.DeleteOptions{DryRun: dryRun})
		expect(t, roles+" deletes an election", err, policy.RoleTokens, refused)
		_, err = leases.Create(ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "virt-operator", Labels: election.Labels}}, metav1.CreateOptions{DryRun: dryRun})
		expect(t, roles+" takes an election's name", err, policy.RoleTokens, refused)
	}

	host := cell.Host("tokens")
	for _, prefix := range []string{"", "mine-"} {
		tokens := must(cancellation.NewManager(host, cancellation.Options{Namespace: cell.TokenNamespace, NamePrefix: prefix}))(cell)
		token := open(cell, tokens, "Export", "", "vm")
		must(tokens.Settle(ctx, token.Subject.UID, cancellation.Completed, ""))(cell)
		cell.Must(as(cell, "tokens").CoordinationV1().Leases(cell.TokenNamespace).Delete(ctx, token.Lease.Name,
			*metav1.NewPreconditionDeleteOptions(string(must(cell.Kube.CoordinationV1().Leases(cell.TokenNamespace).Get(ctx, token.Lease.Name, metav1.GetOptions{}))(cell).UID))))
	}
	leader := must(leaselock.New(host, cell.TokenNamespace, "belay-controller-migration", leaselock.Options{}))(cell)
	cell.Must(leader.Run(ctx, func(context.Context, leaselock.Grant) error { return nil }))
}

func TestTheRoleAttestWritesOnlyAttestations(t *testing.T) {
	cell := newCell(t, policy.RoleAttest)
	ctx, node := t.Context(), cell.Unique("silent")
	must(cell.Kube.CoreV1().Nodes().Create(ctx, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}}, metav1.CreateOptions{}))(cell)
	host := cell.Host("attest", "evidence-reader", "tokens")
	store := must(fencing.NewStore(host, fencing.StoreOptions{Namespace: cell.EvidenceNamespace}))(cell)
	admin, person := cell.Kube.CoreV1().ConfigMaps(cell.EvidenceNamespace), as(cell, "attest").CoreV1().ConfigMaps(cell.EvidenceNamespace)

	word := fencing.Attestation{By: `a "person"`, Reason: `I saw it \ off <é>","strength":"Observed` + "\n"}
	must(store.Attest(ctx, node, word))(cell)
	attestation := must(admin.Get(ctx, node, metav1.GetOptions{}))(cell)
	cell.Must(store.Revoke(ctx, node))
	observed := func(record string) string { return strings.Replace(record, "Attested", "Observed", 1) }
	for what, forge := range map[string]func(*corev1.ConfigMap){
		"an observation": func(c *corev1.ConfigMap) { c.Data["evidence"] = observed(c.Data["evidence"]) },
		"a repeated key": func(c *corev1.ConfigMap) {
			c.Data["evidence"] = strings.TrimSuffix(c.Data["evidence"], "}") + `,"strength":"Observed"}`
		},
		"an instance that is gone": func(c *corev1.ConfigMap) { c.Data["evidence"] = strings.Replace(c.Data["evidence"], "Off", "Gone", 1) },
		"a failover's notes":       func(c *corev1.ConfigMap) { c.Name = "failover." + node },
		"anything else":            func(c *corev1.ConfigMap) { c.Labels, c.Data = nil, nil },
	} {
		forged := attestation.DeepCopy()
		forged.ResourceVersion = ""
		forge(forged)
		_, err := person.Create(ctx, forged, metav1.CreateOptions{DryRun: dryRun})
		expect(t, what, err, policy.RoleAttest, true, "only attesting")
	}

	notes := must(admin.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "failover." + node}}, metav1.CreateOptions{}))(cell)
	for roles, refused := range map[string]bool{"attest": true, "attest failover": false} {
		api := as(cell, strings.Fields(roles)...).CoreV1().ConfigMaps(cell.EvidenceNamespace)
		_, err := api.Patch(ctx, notes.Name, types.MergePatchType, []byte(`{"data":{"a":"b"}}`), metav1.PatchOptions{DryRun: dryRun})
		expect(t, roles+" edits the notes", err, policy.RoleAttest, refused)
		expect(t, roles+" deletes the notes", api.Delete(ctx, notes.Name, metav1.DeleteOptions{DryRun: dryRun}), policy.RoleAttest, refused)
	}

	operator := as(cell, "../../../internal/testbed/testdata/every-verb").CoreV1().ConfigMaps(cell.EvidenceNamespace)
	_, err := operator.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "settings"}}, metav1.CreateOptions{DryRun: dryRun})
	expect(t, "an unrelated operator's ConfigMap", err, policy.RoleAttest, false)

	must(admin.Create(ctx, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: "power-sources." + node, Labels: map[string]string{"fencing.harvesterhci.io/power-sources": "true"}},
		Data:       map[string]string{"version": "1", "sources": `{"node":"` + node + `","sources":{"redfish":{"distrust":"it lied"}}}`},
	}, metav1.CreateOptions{}))(cell)
	cell.Must(cell.PowerSources(host).ClearDistrust(ctx, node))

	// The role's other half is in a namespace that all cells share.
	must(cell.Kube.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().Patch(ctx, cell.Unique(policy.RoleAttest.Name), types.MergePatchType,
		[]byte(`{"spec":{"matchResources":{"namespaceSelector":{"matchLabels":null,"matchExpressions":[{"key":"kubernetes.io/metadata.name","operator":"In","values":["kube-node-lease","`+
			cell.EvidenceNamespace+`"]}]}}}}`), metav1.PatchOptions{}))(cell)
	leases := as(cell, "attest").CoordinationV1().Leases(corev1.NamespaceNodeLease)
	_ = awaitRefusal(cell, policy.RoleAttest.Name, func() error {
		_, err := leases.Create(ctx, &coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{Name: node}, Spec: coordinationv1.LeaseSpec{HolderIdentity: &node, RenewTime: &metav1.MicroTime{Time: time.Now()}},
		}, metav1.CreateOptions{DryRun: dryRun})
		return err
	})
	word.NodeDeleted = true
	must(store.Attest(ctx, cell.Unique("deleted"), word))(cell)
}
