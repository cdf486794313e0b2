package longhorn_test

import (
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/volume/longhorn"
)

// A switch between engines was cut short, and left a field set on an unused volume.
func ExampleRepairer_ClearMigration() {
	disk := volumetest.Disk{Name: "disk", CurrentMigrationNode: "node-2"}
	// In a controller: belay.Host{Client: dynamic.NewForConfigOrDie(config)}.
	host := volumetest.Cluster{Nodes: volumetest.Nodes("node-2"), Disks: []volumetest.Disk{disk}}.Client().Host()
	ctx := context.Background()

	backend := must(longhorn.New(host, longhorn.Options{DryRun: true}))
	repairer := must(longhorn.NewRepairer(host, backend, longhorn.RepairOptions{}))
	progress := must(repairer.ClearMigration(ctx, types.NamespacedName{Namespace: "default", Name: "disk"}))
	fmt.Println(progress.Actions)
	// Output:
	// [clear Volume.longhorn.io longhorn-system/vol-disk: status.currentMigrationNodeID]
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
