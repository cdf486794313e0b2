package heartbeat_test

import (
	"context"
	"fmt"
	"os"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/heartbeat"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
)

func Example() {
	shared, _ := os.MkdirTemp("", "heartbeats") // in a cluster, a volume that all nodes mount
	defer os.RemoveAll(shared)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	host := fixture.Host(nil)

	// In a daemon on each node:
	writer, _ := heartbeat.NewWriter(host, shared, "node-1", heartbeat.WriterOptions{})
	go func() { _ = writer.Run(ctx) }()

	// In the controller:
	reader, _ := heartbeat.NewReader(host, os.DirFS(shared), heartbeat.ReaderOptions{})
	go func() { _ = reader.Run(ctx) }()
	store, _ := fencing.NewStore(host, fencing.StoreOptions{Heartbeat: reader})

	// The store now gives no evidence for a node until its heartbeat is seen silent.
	fmt.Println(store.Evidence(ctx, "node-1"))
	// Output: <nil> <nil>
}
