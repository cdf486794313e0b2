package explain_test

import (
	"context"
	"fmt"
	"log"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/volume/explain"
)

// Someone deleted a claim that a pod still uses.
func ExampleExplainer_Claim() {
	disk := volumetest.Attached("disk", volumetest.Using("node-1"))
	disk.ClaimDeleting = true
	// In a controller: belay.Host{Client: dynamic.NewForConfigOrDie(config)}.
	host := volumetest.Cluster{Nodes: volumetest.Nodes("node-1"), Disks: []volumetest.Disk{disk}}.Client().Host()
	ctx := context.Background()

	explainer, err := explain.New(host, explain.Options{})
	if err != nil {
		log.Fatal(err)
	}
	tree, err := explainer.Claim(ctx, types.NamespacedName{Namespace: "default", Name: "disk"})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Print(tree)
	// Output:
	// PersistentVolumeClaim default/disk (Bound, being deleted)
	// ├─ Pod default/disk-on-node-1 (on node-1)
	// │     ! ClaimInUse: The pod uses claim disk, which is being deleted.
	// │       Remedy: Stop the workload that owns the pod. Keep the claim's finalizers: they protect a disk in use.
	// └─ PersistentVolume pv-disk (driver.longhorn.io, handle vol-disk)
	//    ├─ VolumeAttachment csi-50c45a40f968f5f3ae63f096e84fac76041ef619717ae994edb9d7617f4aa0ca (on node-1, attached, in use)
	//    └─ Volume.longhorn.io longhorn-system/vol-disk (attached, on node-1, healthy)
	//       ├─ VolumeAttachment.longhorn.io longhorn-system/vol-disk
	//       │  └─ Ticket csi-50c45a40f968f5f3ae63f096e84fac76041ef619717ae994edb9d7617f4aa0ca (csi-attacher, on node-1, satisfied)
	//       └─ Engine.longhorn.io longhorn-system/vol-disk-e-0 (running, on node-1)
	//          └─ Replica.longhorn.io longhorn-system/vol-disk-r-0 (on node-1)
}

// A node has died under a workload.
func ExampleExplainer_Status() {
	cluster := volumetest.Cluster{
		Nodes: []volumetest.Node{{Name: "node-1", NotReady: true}},
		Disks: []volumetest.Disk{volumetest.Attached("db", volumetest.Using("node-1")), volumetest.Attached("web", volumetest.Using("node-1"))},
	}
	explainer, err := explain.New(cluster.Client().Host(), explain.Options{})
	if err != nil {
		log.Fatal(err)
	}
	status, err := explainer.Status(context.Background(), "")
	if err != nil {
		log.Fatal(err)
	}
	for _, finding := range status.Findings {
		fmt.Println(finding.Severity, finding.Reason, finding.Object, finding.HoldsUp)
	}
	// Output:
	// Critical FencingRequired Node node-1 [Pod default/db-on-node-1 Pod default/web-on-node-1]
}
