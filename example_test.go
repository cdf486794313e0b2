package belay_test

import (
	"context"
	"fmt"
	"log"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/internal/testsupport/tokencontract"
)

// A process says who it is, and runs one token manager.
func ExampleHost() {
	ctx := context.Background()
	config, err := rest.InClusterConfig()
	if err != nil {
		log.Fatal(err)
	}
	config.QPS = -1 // client-go's default of five requests a second is too few.
	host := belay.Host{Name: "my-controller", Client: dynamic.NewForConfigOrDie(config)}
	tokens, err := cancellation.NewManager(host, cancellation.Options{})
	if err != nil {
		log.Fatal(err)
	}
	go tokens.Run(ctx) //nolint:errcheck // It fails only if called twice.
	log.Println(follow(ctx, tokens, "8441d509-7523-4a75-9629-3c76a8b70bd4", func(context.Context) error { return nil }, nil))
}

func follow(ctx context.Context, tokens *cancellation.Manager, migrationUID types.UID, warm, evict func(context.Context) error) error {
	// warm gets a context that ends when anyone cancels. evict then undoes its work.
	return tokens.Do(ctx, migrationUID, cancellation.Participant{Name: "cache"}, warm, evict)
}

// Any process takes part in an operation by its subject's UID.
func Example() {
	var t tokencontract.ExampleT
	defer t.End()
	cluster := cancellationtest.New(&t)
	uid := cluster.Open("move-db").Subject.UID

	err := follow(context.Background(), cluster.Manager, uid, func(ctx context.Context) error {
		cluster.Cancel(uid, "wrong node")
		<-ctx.Done()
		return context.Cause(ctx)
	}, func(context.Context) error {
		fmt.Println("evicting")
		return nil
	})
	fmt.Println(err)
	// Output:
	// evicting
	// <nil>
}
