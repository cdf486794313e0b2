package main

import (
	"testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/storagefence"
	"github.com/belay-k8s/belay/internal/testbed"
)

func TestAStorageFenceIsShownAndIsNoEvidence(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: 1})
	o, node := newOperator(t, cell, "evidence-reader"), cell.Nodes[0]
	client, err := kube.NewClient(belay.Host{Client: cell.Dynamic})
	cell.Must(err)
	fence := storagefence.Fence{Node: node, BootID: cell.Machine(node).BootID(), Workloads: []storagefence.Workload{
		{Volumes: []storagefence.Volume{{PV: "root", Proven: true}, {PV: "pending"}}},
	}}
	cell.Must(fence.Save(cell.Context(), client, cell.EvidenceNamespace, nil))

	o.run(exitOK, "fence", node).prints(": fenced at the storage until it reboots. Covered: root$", "RebootRequired")
	if view := decoded[fenceView](o.run(exitOK, "fence", node, "-o", "json")); view.Evidence != nil || view.Storage == nil {
		t.Errorf("got %+v", view)
	}
}
