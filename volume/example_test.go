package volume_test

import (
	"context"
	"fmt"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/volume"
	"github.com/belay-k8s/belay/volume/longhorn"
)

// exampleHost stands for belay.Host{Client: dynamic.NewForConfigOrDie(config)}. In
// its cluster a VM runs on node-1, and an aborted migration left a ticket on node-2.
func exampleHost() belay.Host {
	disk := volumetest.Attached("disk", volumetest.Using("node-1"), volumetest.Side{Node: "node-2", Ticket: volumetest.Alive})
	return volumetest.Cluster{Nodes: volumetest.Nodes("node-1", "node-2"), Disks: []volumetest.Disk{disk}}.Client().Host()
}

func ExampleInspector_All() {
	ctx, host := context.Background(), exampleHost()
	backend := must(longhorn.New(host, longhorn.Options{}))
	inspector := must(volume.NewInspector(host, volume.InspectOptions{Backends: []volume.Backend{backend}}))
	for _, report := range must(inspector.All(ctx)) {
		for _, blocker := range report.Blockers() {
			fmt.Println(report.Volume.Claim, blocker.Reason)
		}
	}
	// Output:
	// default/disk OrphanedAttachment
	// default/disk LonghornTicketRemains
	// default/disk LonghornMigrating
	// default/disk LonghornEngineRemains
}

func ExampleReleaser_Step() {
	ctx, host := context.Background(), exampleHost()
	evidence := volumetest.Cluster{} // In a controller: fencing.NewStore.
	backend := must(longhorn.New(host, longhorn.Options{}))
	releaser := must(volume.NewReleaser(host, volume.ReleaseOptions{
		Backends:          []volume.Backend{backend},
		Evidence:          evidence,
		DeleteAttachments: true,
	}))
	progress := must(releaser.Step(ctx, "node-1"))
	fmt.Println(progress.Done, progress.Actions, progress.Blockers)
	// Output:
	// false [] [PodRunning: Pod default/disk-on-node-1: The pod keeps volume pv-disk on node node-1.]
}

func ExampleReleaser_Sweep() {
	ctx, host := context.Background(), exampleHost()
	backend := must(longhorn.New(host, longhorn.Options{}))
	releaser := must(volume.NewReleaser(host, volume.ReleaseOptions{
		Backends:      []volume.Backend{backend},
		RemoveOrphans: true,
		DryRun:        true,
	}))
	progress := must(releaser.Sweep(ctx))
	fmt.Println(progress.Blockers[0].Message)
	fmt.Println(progress.Actions[0])
	// Output:
	// The volume is published to node node-2, where there is no VolumeAttachment and no pod.
	// unpublish Volume.longhorn.io longhorn-system/vol-disk: from node node-2
}

func ExampleReader_Attachments() {
	ctx, reader := context.Background(), must(volume.NewReader(exampleHost()))
	disk := must(reader.Claims(ctx, "default", "disk"))[0].Volume
	for _, node := range []string{"node-1", "node-2"} {
		on := must(reader.Attachments(ctx, node, disk))[0]
		fmt.Println(on.Volume.Handle, on.Node, on.InUse, on.Pods, len(on.Blockers))
	}
	// Output:
	// vol-disk node-1 true [Pod default/disk-on-node-1] 1
	// vol-disk node-2 false [] 0
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
