package volume_test

import (
	"context"
	"fmt"
	"log"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/volumetest"
	"github.com/belay-k8s/belay/volume"
	"github.com/belay-k8s/belay/volume/longhorn"
)

// exampleHost stands for belay.Host{Client: dynamic.NewForConfigOrDie(config)}. In
// its cluster a VM runs on node-1, and an aborted migration left a ticket on node-2.
func exampleHost() belay.Host {
	disk := volumetest.Attached("disk", volumetest.Using("node-1"), volumetest.Side{Node: "node-2", Ticket: volumetest.Alive})
	return volumetest.Cluster{Nodes: volumetest.Nodes("node-1", "node-2"), Disks: []volumetest.Disk{disk}}.Client().Host()
}

func ExampleReleaser_Step() {
	releaser, err := volume.NewReleaser(exampleHost(), volume.ReleaseOptions{DeleteAttachments: true})
	if err != nil {
		log.Fatal(err)
	}
	progress, err := releaser.Step(context.Background(), "node-1")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(progress.Done, progress.Actions, progress.Blockers)
	// Output:
	// false [] [PodRunning: Pod default/disk-on-node-1: The pod keeps volume pv-disk on node node-1.]
}

func ExampleReleaser_Sweep() {
	host := exampleHost()
	backend, err := longhorn.New(host, longhorn.Options{})
	if err != nil {
		log.Fatal(err)
	}
	releaser, err := volume.NewReleaser(host, volume.ReleaseOptions{
		Backends:      []volume.Backend{backend},
		RemoveOrphans: true,
		DryRun:        true,
	})
	if err != nil {
		log.Fatal(err)
	}
	progress, err := releaser.Sweep(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(progress.Blockers[0].Message)
	fmt.Println(progress.Actions[0])
	// Output:
	// The volume is published to node node-2, where there is no VolumeAttachment and no pod.
	// unpublish Volume.longhorn.io longhorn-system/vol-disk: from node node-2
}
