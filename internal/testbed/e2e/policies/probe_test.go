// Package policies_test holds the admission policies to what they refuse and let pass.
package policies_test

import (
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
)

var apiServer = testbed.Options{CRDs: []string{"kubevirt"}, APIServerOnly: true}

func TestMain(m *testing.M) { testbed.Main(m, apiServer) }

// enforcing returns a cell under the policies.
func enforcing(t testing.TB, bed *testbed.Bed, opts testbed.CellOptions, policies ...policy.Policy) *testbed.Cell {
	cell := bed.NewCell(t, opts)
	if !cell.ServesPolicies() {
		t.Skip("admission policies need Kubernetes 1.30")
	}
	cell.Enforce(policies...)
	return cell
}

func newCell(t *testing.T, policies ...policy.Policy) *testbed.Cell {
	t.Parallel()
	return enforcing(t, testbed.Shared(t), testbed.CellOptions{}, policies...)
}

// expect wants a write to pass, or else to be refused by the policy with each of the words.
func expect(t *testing.T, what string, err error, by policy.Policy, refused bool, words ...string) {
	t.Helper()
	if !refused {
		if err != nil {
			t.Errorf("%s: %v", what, err)
		}
		return
	}
	for _, word := range append(words, "'"+by.Name+"'") {
		if err == nil || !strings.Contains(err.Error(), word) || strings.Contains(err.Error(), "resulted in error") {
			t.Errorf("%s: want a refusal with %q, got %v", what, word, err)
		}
	}
}

func expectStates(t *testing.T, statuses []policy.Status, want policy.State) {
	t.Helper()
	if len(statuses) != len(policy.All) {
		t.Errorf("got %d statuses", len(statuses))
	}
	for _, got := range statuses {
		if got.State != want {
			t.Errorf("%s is %s, want %s. %s", got.Name, got.State, want, got.Detail)
		}
	}
}

func TestAProbeFindsOnlyAPolicyThatDenies(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{})
	client := cell.Client("tokens")
	probe := func() []policy.Status { return policy.Probe(t.Context(), client.Host(), cell.TokenNamespace) }
	expectStates(t, probe(), policy.Off)
	expectStates(t, policy.Probe(t.Context(), cell.Host("controller"), cell.TokenNamespace), policy.Unknown)
	if !cell.ServesPolicies() {
		return
	}
	// Another cell keeps the API server's watch of Leases going: see the next test.
	testbed.NewCell(t, testbed.CellOptions{}).Enforce(policy.Gate)
	cell.Enforce(policy.All...)
	expectStates(t, probe(), policy.InForce)
	for i, p := range policy.All {
		if i%2 == 1 { // Not the bar, whose binding other tests share.
			cell.OnlyWarn(p)
		} else {
			cell.Unbind(p)
		}
		if i+1 < len(policy.All) && probe()[i+1].State != policy.InForce {
			t.Errorf("%s went with %s", policy.All[i+1].Name, p.Name)
		}
	}
	if writes := client.Writes(); len(writes) > 0 {
		t.Errorf("a probe wrote %v", writes)
	}
}

// Whether the API server reads tokens again depends on its release. The probe must say which.
func TestAfterAReinstallTheGateWorksOrIsSaidNotTo(t *testing.T) {
	testbed.Long(t)
	bed, err := testbed.Start(t.Context(), apiServer)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(bed.Stop)
	cell := enforcing(t, bed, testbed.CellOptions{}, policy.Gate)
	cell.Unbind(policy.Gate)
	cell.Must(cell.Kube.CoordinationV1().Leases(cell.TokenNamespace).Delete(t.Context(), policy.Gate.Name, metav1.DeleteOptions{}))
	cell.Install(policy.Gate)
	var state policy.State
	cell.Until("the gate to answer", func() bool {
		state = policy.Probe(t.Context(), belay.Host{Client: cell.Dynamic}, cell.TokenNamespace)[slices.IndexFunc(policy.All, isGate)].State
		return state != policy.Off
	})
	t.Logf("the gate is %s", state)
	if state == policy.InForce {
		open(cell, newManager(cell), migrationKind, cell.Namespace, "vm")
		_ = awaitRefusal(cell, "earlier", func() error { return migrate(cell, "vm") })
	} else if state != policy.Stale {
		t.Errorf("the gate is %s", state)
	}
}

func isGate(p policy.Policy) bool { return p.Name == policy.Gate.Name }
