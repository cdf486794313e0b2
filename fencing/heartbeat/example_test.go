package heartbeat_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/heartbeat"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
)

func Example() {
	shared, _ := os.MkdirTemp("", "heartbeats") // in a cluster, a volume that all nodes mount
	defer os.RemoveAll(shared)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	const interval = 10 * time.Millisecond

	// In a daemon on each node:
	writer, _ := heartbeat.NewWriter(belay.Host{}, shared, "node-1", heartbeat.WriterOptions{Interval: interval})
	go func() { _ = writer.Run(ctx) }()

	// In the controller, which gives the reader to fencing.NewStore:
	reader, _ := heartbeat.NewReader(belay.Host{}, os.DirFS(shared), heartbeat.ReaderOptions{Interval: interval})
	go func() { _ = reader.Run(ctx) }()

	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-1"}}
	beat, _ := reader.Pulse(ctx, node)
	for beat.String() != "Alive" && ctx.Err() == nil {
		time.Sleep(interval)
		beat, _ = reader.Pulse(ctx, node)
	}
	fmt.Println(beat)
	// Output: Alive
}

// The store then gives no evidence for a node until its heartbeat is seen silent.
func ExampleNewReader() {
	host := fixture.Host(nil)
	reader, err := heartbeat.NewReader(host, os.DirFS("/mnt/heartbeats"), heartbeat.ReaderOptions{})
	if err != nil {
		log.Fatal(err)
	}
	store, err := fencing.NewStore(host, fencing.StoreOptions{Heartbeat: reader})
	if err != nil {
		log.Fatal(err)
	}
	// Until the reader runs, nothing is known, and nothing is released.
	fmt.Println(store.Options().Heartbeat.Pulse(context.Background(), fixture.Target("node-1").Node))
	// Output: Unknown <nil>
}
