package instance_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic/fake"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/instance"
	"github.com/belay-k8s/belay/fencing/internal/remedy"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

func cluster(t *testing.T, documents ...string) belay.Host {
	t.Helper()
	var objects []runtime.Object
	for _, document := range documents {
		object := &unstructured.Unstructured{}
		if err := object.UnmarshalJSON([]byte(document)); err != nil {
			t.Fatal(err, document)
		}
		objects = append(objects, object)
	}
	return belay.Host{Client: fake.NewSimpleDynamicClientWithCustomListKinds(runtime.NewScheme(), map[schema.GroupVersionResource]string{
		kubevirt.VMs.GVR: "VirtualMachineList", kubevirt.VMIs.GVR: "VirtualMachineInstanceList", kube.Pods.GVR: "PodList", kube.Nodes.GVR: "NodeList",
	}, objects...)}
}

func vm(name, uid string) string {
	return fmt.Sprintf(`{"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachine", "metadata": {"namespace": "guests", "name": %q, "uid": %q},
		"spec": {"runStrategy": "Always"}}`, name, uid)
}

func vmi(name, firmware, status string) string {
	return fmt.Sprintf(`{"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance", "metadata": {"namespace": "guests", "name": %q, "uid": "vmi-%[1]s"},
		"spec": {"domain": {"firmware": {"uuid": %q}}}, "status": %s}`, name, firmware, status)
}

func launcher(vmi, host string) string {
	return fmt.Sprintf(`{"apiVersion": "v1", "kind": "Pod", "spec": {"nodeName": %q}, "status": {"phase": "Running"},
		"metadata": {"namespace": "guests", "name": "launcher-%s", "labels": {"kubevirt.io": "virt-launcher"},
			"ownerReferences": [{"kind": "VirtualMachineInstance", "name": %[2]q, "uid": "vmi-%[2]s", "controller": true}]}}`, host, vmi)
}

func node(name, providerID, ready string) string {
	return fmt.Sprintf(`{"apiVersion": "v1", "kind": "Node", "metadata": {"name": %q}, "spec": {"providerID": %q},
		"status": {"conditions": [{"type": "Ready", "status": %q}]}}`, name, providerID, ready)
}

// fencedHosts holds the strength of each host's evidence.
type fencedHosts map[string]fencing.Strength

func (f fencedHosts) Evidence(_ context.Context, host string) (*fencing.Evidence, error) {
	if f[host] == "" {
		return nil, nil
	}
	return &fencing.Evidence{Node: host, Strength: f[host]}, nil
}

func TestKubeVirtLookup(t *testing.T) {
	own, sibling := vm("node-1", "u1"), vm("node-2", "u2")
	lost, firmware := node("lost", "", "Unknown"), guestNode().Node.Status.NodeInfo.SystemUUID
	haltedOnLost := strings.Replace(own, `"uid"`, `"annotations": {"fencing.harvesterhci.io/hosts": "lost"}, "uid"`, 1)
	const running = `{"phase": "Running", "nodeName": "host"}`
	for name, c := range map[string]struct {
		id      string
		objects []string
		fenced  fencedHosts
		want    fencing.State
		says    string
	}{
		"running":               {objects: []string{own, vmi("node-1", firmware, running)}, want: fencing.Running},
		"running, by name":      {id: "kubevirt://node-1", objects: []string{own, vmi("node-1", "", running)}, want: fencing.Running},
		"named unlike node":     {objects: []string{vm("other", "u1"), vmi("other", "", running)}, want: fencing.Running},
		"another's firmware":    {objects: []string{own, vmi("node-1", "22222222-2222-2222-2222-222222222222", running)}, says: "another machine"},
		"another platform":      {id: "aws:///zone/i-1", says: "does not manage"},
		"stopped":               {objects: []string{own}, want: fencing.Off},
		"launcher lingers":      {objects: []string{own, launcher("node-1", "host")}, want: fencing.Running, says: "has not stopped"},
		"launcher is fenced":    {objects: []string{own, lost, launcher("node-1", "lost")}, fenced: fencedHosts{"lost": fencing.Observed}, want: fencing.Off},
		"vanished, host lost":   {objects: []string{own, lost}, says: "lost may still run"},
		"vanished, fenced":      {objects: []string{own, lost}, fenced: fencedHosts{"lost": fencing.Attested}, want: fencing.Off},
		"vanished, assumed":     {objects: []string{own, lost}, fenced: fencedHosts{"lost": fencing.Assumed}, says: "lost may still run"},
		"failed on live host":   {objects: []string{own, lost, vmi("node-1", "", `{"phase": "Failed", "nodeName": "host"}`)}, want: fencing.Off},
		"failed on lost host":   {objects: []string{own, lost, vmi("node-1", "", `{"phase": "Failed", "nodeName": "lost"}`)}, says: "lost may still run"},
		"its host is deleted":   {objects: []string{own, vmi("node-1", "", `{"phase": "Failed", "nodeName": "lost"}`)}, says: "lost may still run"},
		"halted, host deleted":  {objects: []string{haltedOnLost}, says: "lost may still run"},
		"halted, host attested": {objects: []string{haltedOnLost}, fenced: fencedHosts{"lost": fencing.Attested}, want: fencing.Off},
		"failed in migration": {
			objects: []string{own, lost, vmi("node-1", "", `{"phase": "Failed", "nodeName": "host", "migrationState": {"targetNode": "lost"}}`)},
			says:    "lost may still run",
		},
		"deleted":                 {objects: []string{sibling, vmi("node-2", "", running), launcher("node-2", "host")}, want: fencing.Gone},
		"deleted, by name":        {id: "kubevirt://node-1", objects: []string{sibling}, want: fencing.Gone},
		"deleted, host lost":      {objects: []string{sibling, lost}, says: "lost may still run"},
		"deleted, VMI orphaned":   {objects: []string{sibling, vmi("other", firmware, running)}, want: fencing.Stopping},
		"deleted, stray launcher": {objects: []string{sibling, launcher("other", "host")}, want: fencing.Stopping},
		"restored with a new UID": {objects: []string{sibling, vm("node-1", "u9")}, says: "has the UID u9"},
		"wrong namespace":         {objects: []string{vm("unrelated", "u9")}, says: "may be the wrong one"},
	} {
		target := guestNode()
		target.Node.Spec.ProviderID = cmp.Or(c.id, "harvester://u1")
		guest := cluster(t, node("node-1", target.Node.Spec.ProviderID, "Unknown"), node("node-2", "harvester://u2", "True"))
		infra := cluster(t, append(c.objects, node("host", "", "True"))...)
		provider, err := instance.NewKubeVirt(guest, infra, "guests", instance.KubeVirtOptions{HostEvidence: c.fenced})
		if err != nil {
			t.Fatal(err)
		}
		fencer, _ := instance.New(provider)
		if got, err := fencer.Status(context.Background(), target); got.State != c.want || !strings.Contains(fmt.Sprint(got.Detail, err), c.says) {
			t.Errorf("%s: got %+v, %v; want %s, %q", name, got, err, c.want, c.says)
		}
	}
}

// halt powers off node-1, which reports that UUID and names a running VM with the
// label cluster=a. The patch that halts the VM gets the answer.
func halt(t *testing.T, reported, firmware string, own labels.Set, answer error, siblings ...string) (asked bool, err error) {
	t.Helper()
	target := guestNode()
	target.Node.Spec.ProviderID, target.Node.Status.NodeInfo.SystemUUID = "kubevirt://db", reported
	labelled := strings.Replace(vm("db", "u1"), `"uid"`, `"labels": {"cluster": "a"}, "resourceVersion": "1", "uid"`, 1)
	infra := cluster(t, labelled, vmi("db", firmware, `{"phase": "Running", "nodeName": "host"}`))
	infra.Client.(*fake.FakeDynamicClient).PrependReactor("patch", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
		asked = true
		return answer != nil, nil, answer
	})
	provider, err := instance.NewKubeVirt(cluster(t, siblings...), infra, "guests", instance.KubeVirtOptions{VMs: own})
	if err != nil {
		t.Fatal(err)
	}
	fencer, _ := instance.New(provider)
	err = fencer.PowerOff(context.Background(), target)
	return asked, err
}

const randomUUID, uuidFromName = "0f8fad5b-d9cb-469f-a165-70867728950e", "5d307ca9-b3ef-528c-8861-06e72d69f223"

func TestNodeCannotHaveAnyVMHalted(t *testing.T) {
	for name, c := range map[string]struct {
		reported, firmware string
		own                labels.Set
		siblings           []string
		halts              bool
	}{
		"its random UUID":       {reported: randomUUID, firmware: randomUUID, halts: true},
		"no UUID":               {firmware: randomUUID},
		"a VM with none":        {reported: randomUUID},
		"a UUID from its name":  {reported: uuidFromName, firmware: uuidFromName},
		"this cluster's label":  {reported: uuidFromName, firmware: uuidFromName, own: labels.Set{"cluster": "a"}, halts: true},
		"another cluster's":     {reported: randomUUID, firmware: randomUUID, own: labels.Set{"cluster": "b"}},
		"an earlier Node's own": {own: labels.Set{"cluster": "a"}, siblings: []string{node("node-2", "harvester://u1", "True")}},
		"a later Node's claim": {
			own: labels.Set{"cluster": "a"}, halts: true,
			siblings: []string{strings.Replace(node("node-2", "harvester://u1", "True"), `"name"`, `"creationTimestamp": "2026-01-01T00:00:00Z", "name"`, 1)},
		},
	} {
		asked, err := halt(t, c.reported, c.firmware, c.own, nil, c.siblings...)
		if asked != c.halts || (err == nil) != c.halts || errors.Is(err, evidence.ErrWrongMachine) == c.halts {
			t.Errorf("%s: got %v; the VM was halted: %t", name, err, asked)
		}
	}
}

func TestHaltThatABackupHoldsUpHasItsOwnRemedy(t *testing.T) {
	const denied = `admission webhook "validator.harvesterhci.io" denied the request: `
	for refusal, want := range map[string]string{
		denied + "there is vmbackup in progress for vm guests/db": `delete each backup or snapshot of VM "db"`,
		denied + "anything else":                                  "the usual",
	} {
		_, err := halt(t, randomUUID, randomUUID, nil, apierrors.NewBadRequest(refusal))
		if got := remedy.Of(err, "the usual"); err == nil || !strings.Contains(got, want) {
			t.Errorf("got %v with the remedy %q, want %q", err, got, want)
		}
	}
}
