package explain_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/yaml"
	clienttesting "k8s.io/client-go/testing"

	authorizationv1 "k8s.io/api/authorization/v1"

	"github.com/belay-k8s/belay/internal/kube"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
)

func sources(w *world, node, record string) {
	w.put("node "+node, `status: {nodeInfo: {bootID: now}, conditions: [{type: Ready, status: "True", lastTransitionTime: LONG}]}`)
	w.put("cm power-sources."+node, `metadata: {labels: {fencing.harvesterhci.io/power-sources: "true"}}`, `data: {version: "1", sources: '{"node":"`+node+`",`+record+`}'}`)
}

func TestFindingsComeWorstFirstWithTheirAge(t *testing.T) {
	w := newWorld(time.Hour)
	sources(w, "a", `"bootID":"now","sources":{"bmc":{"readOn":"1"}}`)
	sources(w, "b", `"bootID":"now","sources":{"bmc":{"distrust":"it read off"}}`)
	sources(w, "c", `"bootID":"before","sources":{"bmc":{"readOn":"1"}}`)
	overQuota(w)
	w.age = 10 * time.Minute
	paused("PausedIOError")(w)
	status := must(w.explainer().Status(ctx, ""))
	want := []string{"^PausedOnIOError vm1", "^OverQuota tight", "^PowerSourceDistrusted b: .*--clear-distrust", "^PowerSourceUnverified c"}
	if got := lines(status); !slices.EqualFunc(want, got, matches) {
		t.Fatalf("got\n%s", strings.Join(got, "\n"))
	}
	if first, second := status.Findings[0], status.Findings[1]; first.Severity != "Critical" || now.Sub(first.Since.Time) != 10*time.Minute || now.Sub(second.Since.Time) != time.Hour {
		t.Errorf("got %+v and %+v", first, second)
	}
	if *status.NodesWithoutFencer != 2 {
		t.Errorf("%d nodes lack a fencer, want 2", *status.NodesWithoutFencer)
	}
	if got := lines(must(w.explainer().Status(ctx, vt.Namespace))); !slices.EqualFunc(want[:2], got, matches) {
		t.Errorf("in the namespace, got %q", got)
	}
	if got := lines(must(w.explainer().Status(ctx, "other"))); len(got) > 0 {
		t.Errorf("in another namespace, got %q", got)
	}
}

func TestANodeThatIsBackOnAFencedBootIsToldToReboot(t *testing.T) {
	w := newWorld(time.Hour)
	for node, boot := range map[string]string{"a": "before", "b": "now"} {
		sources(w, node, `"bootID":"now","sources":{"bmc":{"readOn":"1"}}`)
		w.put("cm storage-fence."+node, `metadata: {labels: {fencing.harvesterhci.io/storage-fence: "true"}}`,
			`data: {version: "1", fence: '{"node":"`+node+`","bootID":"`+boot+`"}'}`)
	}
	if got := lines(must(w.explainer().Status(ctx, ""))); !slices.EqualFunc(one("^RebootRequired b: .*reboot it"), got, matches) {
		t.Errorf("got %q", got)
	}
}

func TestATokenThatNobodyFinishesIsFound(t *testing.T) {
	w := newWorld(time.Hour)
	for _, file := range []string{"cancelled", "settled"} {
		lease := &unstructured.Unstructured{}
		must(0, lease.UnmarshalJSON(must(yaml.ToJSON(must(os.ReadFile("../../cancellation/testdata/v1/"+file+".yaml"))))))
		w.objects = append(slices.DeleteFunc(w.objects, func(obj *unstructured.Unstructured) bool { return obj.GetName() == lease.GetName() }), lease)
		status := must(w.explainer().Status(ctx, ""))
		if open := map[string]int{"cancelled": 1}[file]; *status.OpenTokens != open || min(1, len(status.Findings)) != open {
			t.Errorf("%s: %d tokens are open, with %q", file, *status.OpenTokens, lines(status))
		}
	}
}

func TestADescribedOperationIsFoundByItsToken(t *testing.T) {
	for _, c := range []struct {
		kind, operation, state, reason string
		// after is how long it lasts before it is a finding, and zero for never.
		after time.Duration
	}{
		{"Node", "maintenance", "Cancelled", "EvacuationWillReturn", 5 * time.Minute},
		{"Node", "maintenance", "Active", "", 0},
		{"VirtualMachine", "storage-migration", "Active", "StorageAwaited", 5 * time.Minute},
		{"VirtualMachine", "storage-migration", "Active", "StaleClaims", time.Minute},
		{"PersistentVolumeClaim", "expansion", "Cancelled", "StorageAbortRefused", time.Minute},
		{"VirtualMachineImage", "import", "Active", "StorageFailing", time.Minute},
	} {
		for _, age := range []time.Duration{30 * time.Second, 2 * time.Minute, time.Hour} {
			lease, uid, at := &unstructured.Unstructured{}, "x.op."+c.operation+"-1", now.Add(-age).Format(metav1.RFC3339Micro)
			must(0, lease.UnmarshalJSON(must(yaml.ToJSON(must(os.ReadFile("../../cancellation/testdata/v1/cancelled.yaml"))))))
			notes := map[string]string{"version": "1", "health-tested": "true", "state": c.state, "opened": at, "subject": fmt.Sprintf(`{"kind":%q,"name":"x","uid":%q}`, c.kind, uid)}
			if c.state == "Cancelled" {
				notes["cause"], notes["cancelled-at"] = "Requested", at
			}
			if c.reason != "" {
				notes["blockers"] = fmt.Sprintf(`[{"reason":%q,"object":"Node x","message":"So.","remedy":"Act.","participant":"p"}]`, c.reason)
			}
			prefixed := map[string]string{}
			for key, value := range notes {
				prefixed["cancellation.harvesterhci.io/"+key] = value
			}
			lease.SetName("harvester-cancellation-" + uid)
			lease.SetAnnotations(prefixed)
			w := newWorld(time.Hour)
			w.objects = append(w.objects, lease)
			got := lines(must(w.explainer().Status(ctx, "")))
			if want := c.after > 0 && age >= c.after; want != (len(got) > 0) || want && !strings.HasPrefix(got[0], c.reason) {
				t.Errorf("%v after %s: got %q", c, age, got)
			}
		}
	}
}

func TestATenantGetsTheirPartAndIsToldTheRest(t *testing.T) {
	w := newWorld(time.Hour)
	w.roles = []string{"tenant"}
	if tree := w.ask("vm/vm1"); len(tree.AllBlockers()) > 0 || !strings.Contains(tree.String(), "PersistentVolumeClaim default/root") ||
		!slices.Contains(tree.Hidden, authorizationv1.ResourceAttributes{Resource: "persistentvolumes"}) || !slices.Contains(tree.Hidden, authorizationv1.ResourceAttributes{Resource: "nodes"}) {
		t.Errorf("with %v hidden, got\n%s", tree.Hidden, tree)
	}
	overQuota(w)
	if got := lines(must(w.explainer().Status(ctx, vt.Namespace))); !slices.EqualFunc(one("^OverQuota tight"), got, matches) {
		t.Errorf("got %q", got)
	}
	if status, err := w.explainer().Status(ctx, ""); err == nil {
		t.Errorf("a cluster that cannot be seen gave %+v", status)
	}
}

func TestAnOmittedNamespaceIsUnknownAndNotEmpty(t *testing.T) {
	w := newWorld(time.Hour)
	w.put("Volume vol-root", `status: {kubernetesStatus: {lastPodRefAt: LONG}}`)
	w.objects = slices.DeleteFunc(w.objects, func(obj *unstructured.Unstructured) bool { return obj.GetNamespace() == vt.Namespace })
	if got := lines(must(w.explainer().Status(ctx, ""))); len(got) == 0 {
		t.Fatal("an attachment with no pod is no finding, so this test shows nothing")
	}
	w.opts.Omitted = []string{vt.Namespace}
	status, tree := must(w.explainer().Status(ctx, "")), w.ask("node/a")
	if hidden := []authorizationv1.ResourceAttributes{{Namespace: vt.Namespace}}; len(status.Findings)+len(tree.AllBlockers()) > 0 || !slices.Equal(status.Hidden, hidden) || !slices.Equal(tree.Hidden, hidden) {
		t.Errorf("got %q with %v hidden, and\n%s", lines(status), status.Hidden, tree)
	}
}

func TestADetachThatEndsBetweenTwoListsIsNoOrphan(t *testing.T) {
	w := newWorld(time.Hour)
	w.disk(vt.Attached("data", vt.Side{Node: "b", Ticket: vt.Alive}))
	if got := lines(must(w.explainer().Status(ctx, ""))); !slices.EqualFunc(one("^OrphanedAttachment vol-data"), got, matches) {
		t.Errorf("got %q", got)
	}
	host := w.host()
	host.Client.(vt.Client).PrependReactor("get", "volumeattachments", func(clienttesting.Action) (bool, runtime.Object, error) {
		return true, vt.Object("longhorn.io/v1beta2", "VolumeAttachment", vt.Longhorn, "vol-data", vt.Fields{}), nil
	})
	if got := lines(must(w.explainerFor(host).Status(ctx, ""))); len(got) > 0 {
		t.Errorf("got %q", got)
	}
}

func TestAClaimThatIsBoundBetweenTwoListsHasNotLostItsVolume(t *testing.T) {
	w := newWorld(time.Hour)
	w.put("pvc new")
	host := w.host()
	client, listed := host.Client.(vt.Client), 0
	client.PrependReactor("list", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		if !strings.HasPrefix(action.GetResource().Resource, "persistentvolume") {
			return false, nil, nil
		}
		if listed++; listed == 2 {
			w.put("pv pv-new", `spec: {claimRef: {namespace: default, name: new}}`)
			w.put("pvc new", `spec: {volumeName: pv-new}`)
			must(0, client.Tracker().Add(w.object("pv pv-new")))
			must(0, client.Tracker().Update(kube.Claims.GVR, w.object("pvc new"), vt.Namespace))
		}
		return false, nil, nil
	})
	if got := lines(must(w.explainerFor(host).Status(ctx, ""))); len(got) > 0 || listed < 2 {
		t.Errorf("got %q after %d lists", got, listed)
	}
}

func TestHarvestersErrorTextIsNeverRepeated(t *testing.T) {
	w := newWorld(time.Hour)
	w.backup("InProgress")
	w.put("vmbackup nightly", `status: {volumeBackups: null, error: {message: "password: hunter2"}, conditions: [{type: Ready, status: "False", message: hunter2}]}`)
	text := string(must(json.Marshal([]any{must(w.explainer().Status(ctx, "")), w.ask("vmbackup/nightly")})))
	if strings.Contains(text, "hunter2") || strings.Count(text, "HarvesterRetrying") != 2 {
		t.Errorf("got %s", text)
	}
}

func TestAClaimThatNamesAnothersVolumeIsUnbound(t *testing.T) {
	w := newWorld(time.Hour)
	w.put("pvc pretender", `spec: {volumeName: pv-root}`)
	w.put("pod waits", `spec: {volumes: [{name: disk, persistentVolumeClaim: {claimName: pretender}}]}`,
		strings.Replace(unschedulable, "0/3 nodes match the affinity", "pod has unbound immediate PersistentVolumeClaims", 1))
	for _, namespace := range []string{"", vt.Namespace} {
		if got := lines(must(w.explainer().Status(ctx, namespace))); !slices.EqualFunc(one("^ClaimUnbound pretender"), got, matches) {
			t.Errorf("in namespace %q, got %q", namespace, got)
		}
	}
}

func TestAFaultOfALonghornVolumeIsFoundWithoutLonghornsCRDs(t *testing.T) {
	cluster := vt.Cluster{
		Nodes: []vt.Node{{Name: "gone", Gone: true}}, NoLonghorn: true,
		Disks: []vt.Disk{vt.Attached("disk", vt.Side{Node: "gone", Attachment: vt.Alive})},
	}
	status, err := explainer(cluster).Status(ctx, "")
	if err != nil {
		t.Fatal(err)
	}
	if got := strings.Join(lines(status), "\n"); !strings.Contains(got, "which no longer exists") {
		t.Errorf("got %q", got)
	}
}

func TestAnImpossibleNameInATenantsObjectFailsNoStatus(t *testing.T) {
	w := newWorld(time.Hour)
	w.put("vs snap", `metadata: {creationTimestamp: LONG, ownerReferences: [{name: a/b}]}`, `status: {error: {message: no class}}`)
	host := w.host()
	host.Client.(vt.Client).PrependReactor("get", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		return strings.Contains(action.(clienttesting.GetAction).GetName(), "/"), nil, errors.New("invalid resource name")
	})
	status, err := w.explainerFor(host).Status(ctx, "")
	if err != nil {
		t.Fatal(err)
	}
	if got := lines(status); !slices.EqualFunc(one("snap: .*no class"), got, matches) {
		t.Errorf("got %q", got)
	}
}

func TestAVMIThatAppearsBetweenTwoReadsIsLeftOut(t *testing.T) {
	w := newWorld(time.Hour)
	w.vm("vm2", "other", "b")
	w.remove("pod other-on-b")
	w.put("vmi vm2", `status: {phase: Pending, conditions: [{type: Synchronized, status: "False"}]}`)
	host := w.host()
	// The VMI is read by name first, and listed later for the hotplugged disks.
	host.Client.(vt.Client).PrependReactor("get", "virtualmachineinstances", func(action clienttesting.Action) (bool, runtime.Object, error) {
		return true, nil, apierrors.NewNotFound(action.GetResource().GroupResource(), "vm2")
	})
	if tree := must(w.explainerFor(host).VM(ctx, key("vm2"))); strings.Contains(tree.String(), "Synchronized") {
		t.Errorf("got\n%s", tree)
	}
}
