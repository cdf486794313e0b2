package migration_test

import (
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/deadline"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

var (
	harvesterSettings = schema.GroupVersionResource{Group: "harvesterhci.io", Version: "v1beta1", Resource: "settings"}
	policies          = schema.GroupVersionResource{Group: "migrations.kubevirt.io", Version: "v1alpha1", Resource: "migrationpolicies"}
)

// Policies and Harvester's settings are cluster-wide, so they get a control plane of
// their own. It has no CRD of Longhorn's.
func TestOnAnotherCluster(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	bed, err := testbed.Start(t.Context(), testbed.Options{CRDs: []string{"kubevirt", "harvester"}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(bed.Stop)
	t.Run("an abort needs no Longhorn", func(t *testing.T) {
		r := emptyRig(t, bed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{})
		r.CreateClaim(testbed.Claim{Name: "root", Shared: true, Driver: longhorn.Driver})
		r.withVM(kubevirt.VMOptions{Claims: []string{"root"}}).run(migration.Options{})
		m := r.migrate(kubevirt.Transfer)
		r.cancel(m)
		r.awaitAborted(m, cancellation.CauseRequested)
	})
	t.Run("each source of the window overrides the last", func(t *testing.T) {
		r := emptyRig(t, bed.NewCell(t, testbed.CellOptions{}), kubevirt.Options{Release: kubevirt.V1_1})
		checkSources(r.withVM(kubevirt.VMOptions{Memory: "8Gi", Labels: map[string]string{"size": "large"}}))
	})
}

func checkSources(r *rig) {
	read := func(role string) (deadline.Result, error) {
		reader := must(deadline.NewReader(r.Host(role), deadline.Options{KubeVirtNamespace: r.TokenNamespace}))(r)
		return reader.Read(r.ctx, types.NamespacedName{Namespace: r.Namespace, Name: r.vm.Name}, "")
	}
	expect := func(got struct {
		Timeout        time.Duration
		Source, Detail string
	}, seconds int, source string) {
		r.t.Helper()
		if got.Timeout != time.Duration(seconds)*time.Second || got.Source != source {
			r.t.Errorf("got %+v, want %d s from %s", got, seconds, source)
		}
	}
	window := func() deadline.Result { return must(read("migration-owner"))(r) }

	expect(window().Migration, 7200, "KubeVirtDefault")
	r.patch(kubevirt.Installations, r.TokenNamespace, "kubevirt", `{"status":{"observedKubeVirtVersion":"v1.4.1"}}`, "status")
	expect(window().Migration, 1350, "KubeVirtDefault")
	r.patch(kubevirt.Installations, r.TokenNamespace, "kubevirt", `{"spec":{"configuration":{"migrations":{"completionTimeoutPerGiB":100}}}}`)
	expect(window().Migration, 900, "KubeVirt")
	r.create(policies, "MigrationPolicy", "large", "spec", map[string]any{
		"completionTimeoutPerGiB": int64(50), "selectors": map[string]any{"virtualMachineInstanceSelector": map[string]any{"size": "large"}},
	})
	expect(window().Migration, 450, "MigrationPolicy")
	cached := must(r.Informer(policies))(r).Lister()
	r.Eventually("KubeVirt to see the policy", func() error { _, err := cached.Get("large"); return err })
	r.migrate(kubevirt.BeforePorts)
	r.patch(policies, "", "large", `{"spec":{"completionTimeoutPerGiB":10}}`)
	expect(window().Migration, 450, "VirtualMachineInstance")

	const reset = "vm-force-reset-policy"
	expect(window().NodeDown, 300, "Fallback")
	r.create(harvesterSettings, "Setting", reset, "default", `{"enable":true,"period":15,"vmMigrationTimeout":180}`)
	expect(window().NodeDown, 195, "HarvesterSetting")
	r.patch(harvesterSettings, "", reset, `{"value":"{\"enable\":false}"}`)
	if got := window(); got.NodeDown.Timeout != deadline.Unbounded || got.Window != 450*time.Second {
		r.t.Errorf("with the policy disabled: %s", got)
	}

	r.patch(harvesterSettings, "", reset, `{"value":"five minutes"}`)
	for role, problem := range map[string]string{"migration-owner": "not JSON", "tokens": "forbidden"} {
		got, err := read(role)
		if err == nil || !strings.Contains(err.Error(), reset) || !strings.Contains(err.Error(), problem) || got.Window != 300*time.Second {
			r.t.Errorf("as %s: got %s and %v, want the fallback and %q", role, got, err, problem)
		}
	}
}

func (r *rig) create(resource schema.GroupVersionResource, kind, name, field string, value any) {
	r.t.Helper()
	obj := &unstructured.Unstructured{Object: map[string]any{field: value}}
	obj.SetGroupVersionKind(resource.GroupVersion().WithKind(kind))
	obj.SetName(name)
	must(r.Dynamic.Resource(resource).Create(r.ctx, obj, metav1.CreateOptions{}))(r)
}
