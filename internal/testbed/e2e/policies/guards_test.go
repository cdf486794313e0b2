package policies_test

import (
	"cmp"
	"fmt"
	"strconv"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
)

const (
	selfNode    = "system:serviceaccount:operators:self-node-remediation-controller-manager"
	fenceAgents = "system:serviceaccount:operators:fence-agents-remediation-controller-manager"
	// harvester may do anything, as every stand-in may.
	harvester = "system:serviceaccount:harvester-system:harvester"
)

func TestWhoMayTakeANodeOutOfService(t *testing.T) {
	t.Parallel()
	cell := enforcing(t, testbed.Shared(t), testbed.CellOptions{Nodes: 1}, policy.TaintGuard)
	node := cell.Nodes[0]
	taint := func(client kubernetes.Interface, taints, mark string, dryRun ...string) error {
		patch := `{"metadata":{"annotations":{"fencing.harvesterhci.io/fenced-boot":` + cmp.Or(mark, "null") + `}},"spec":{"taints":[` + taints + `]}}`
		_, err := client.CoreV1().Nodes().Patch(t.Context(), node, types.MergePatchType, []byte(patch), metav1.PatchOptions{DryRun: dryRun})
		return err
	}
	outOfService := func(value, effect string) string {
		return fmt.Sprintf(`{"key":%q,"value":%q,"effect":%q}`, corev1.TaintNodeOutOfService, value, effect)
	}
	belays, usual, drain := outOfService("belay", "NoSchedule"), outOfService("nodeshutdown", "NoExecute"), `{"key":"kubevirt.io/drain","effect":"NoSchedule"}`
	evidence := strconv.Quote(cell.Machine(node).BootID())
	expect(t, "belay, on a node that is Ready", taint(as(cell, "failover"), belays, evidence, dryRun...), policy.TaintGuard, true)
	expect(t, "medik8s, on a node that is Ready", taint(cell.As(selfNode).Kube, usual, "", dryRun...), policy.TaintGuard, false)

	cell.Machine(node).PowerOff()
	cell.MarkUnknown(node)
	for what, tc := range map[string]struct {
		client       kubernetes.Interface
		taints, mark string
		refused      bool
	}{
		"Harvester's timer":             {cell.As(harvester).Kube, drain + "," + outOfService("", "NoExecute"), "", true},
		"so, beside a mark":             {cell.As(harvester).Kube, outOfService("", "NoExecute"), evidence, true},
		"an administrator":              {cell.Kube, usual, "", true},
		"a copy of belay's taint":       {cell.Kube, belays, "", true},
		"Harvester's drain":             {cell.As(harvester).Kube, drain, "", false},
		"belay":                         {as(cell, "failover"), belays, evidence, false},
		"belay, with no evidence":       {as(cell, "failover"), belays, "", true},
		"belay, with an earlier boot's": {as(cell, "failover"), belays, `"earlier"`, true},
		"belay within Harvester":        {cell.As(harvester).Kube, belays, evidence, false},
		"self-node-remediation":         {cell.As(selfNode).Kube, usual, "", false},
		"fence-agents-remediation":      {cell.As(fenceAgents).Kube, usual, "", false},
	} {
		expect(t, what, taint(tc.client, tc.taints, tc.mark, dryRun...), policy.TaintGuard, tc.refused, "kubectl belay fence "+node)
	}
	cell.Must(taint(cell.Kube, belays, evidence))
	expect(t, "a write beside the taint", taint(cell.As(harvester).Kube, belays+","+drain, evidence), policy.TaintGuard, false)
	expect(t, "lifting it", taint(cell.As(harvester).Kube, "", evidence), policy.TaintGuard, false)

	must(cell.Kube.CoreV1().Nodes().PatchStatus(t.Context(), node, []byte(`{"status":{"conditions":null,"nodeInfo":{"bootID":""}}}`)))(cell)
	expect(t, "belay, on a node that never reported", taint(as(cell, "failover"), belays, `""`), policy.TaintGuard, false)
}

func TestWhoMayForceALauncher(t *testing.T) {
	cell := newCell(t, policy.LauncherGuard)
	ctx, pods, serial := t.Context(), cell.Kube.CoreV1().Pods(cell.Namespace), 0
	force, grace := *metav1.NewDeleteOptions(0), *metav1.NewDeleteOptions(1)
	for what, tc := range map[string]struct {
		client       kubernetes.Interface
		options      metav1.DeleteOptions
		byUID        bool
		edit         func(*corev1.Pod)
		deletedFirst bool
		refused      bool
	}{
		"Harvester's timer":                {client: cell.As(harvester).Kube, options: force, refused: true},
		"so, once it is evicted":           {client: cell.As(harvester).Kube, options: force, deletedFirst: true, refused: true},
		"a role with no evidence":          {client: as(cell, testbed.Released+"migration-compute"), options: force, byUID: true, refused: true},
		"another node's kubelet":           {client: cell.As("system:node:b").Kube, options: force, refused: true},
		"its kubelet":                      {client: cell.As("system:node:a").Kube, options: force, deletedFirst: true},
		"the garbage collector":            {client: cell.Kube, byUID: true, deletedFirst: true},
		"KubeVirt's forced restart":        {client: cell.Kube, options: grace},
		"belay's failover":                 {client: as(cell, "failover"), options: force, byUID: true},
		"belay's abort":                    {client: as(cell, "migration-compute"), options: force, byUID: true},
		"self-node-remediation":            {client: cell.As(selfNode).Kube, options: force},
		"fence-agents-remediation":         {client: cell.As(fenceAgents).Kube, options: force},
		"the pod collector, that fails it": {client: cell.Kube, options: force, edit: func(pod *corev1.Pod) { pod.Status.Phase = corev1.PodFailed }},
		"one on no node":                   {client: cell.Kube, options: force, edit: func(pod *corev1.Pod) { pod.Spec.NodeName = "" }},
		"another pod":                      {client: cell.Kube, options: force, edit: func(pod *corev1.Pod) { pod.Labels = nil }},
		"KubeVirt's pod for binding a volume": {client: cell.Kube, options: force, edit: func(pod *corev1.Pod) {
			pod.Annotations = map[string]string{"kubevirt.io/ephemeral-provisioning": "true"}
		}},
	} {
		serial++
		wanted := newLauncher(fmt.Sprint("launcher-", serial), "a")
		if wanted.Status.Phase = corev1.PodRunning; tc.edit != nil {
			tc.edit(wanted)
		}
		pod := must(pods.Create(ctx, wanted, metav1.CreateOptions{}))(cell)
		pod.Status.Phase = wanted.Status.Phase
		must(pods.UpdateStatus(ctx, pod, metav1.UpdateOptions{}))(cell)
		if tc.deletedFirst {
			cell.Must(pods.Delete(ctx, pod.Name, metav1.DeleteOptions{}))
		}
		if tc.byUID {
			tc.options.Preconditions = metav1.NewUIDPreconditions(string(pod.UID))
		}
		expect(t, what, tc.client.CoreV1().Pods(cell.Namespace).Delete(ctx, pod.Name, tc.options), policy.LauncherGuard, tc.refused, "kubectl belay fence a")
	}
}
