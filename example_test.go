package belay_test

import (
	"context"
	"log"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
)

// Any process joins an operation's token by its subject's UID, and gets a context
// that ends when anyone cancels it.
func Example() {
	config, err := rest.InClusterConfig()
	if err != nil {
		log.Fatal(err)
	}
	log.Println(follow(context.Background(), config, "8441d509-7523-4a75-9629-3c76a8b70bd4"))
}

func follow(ctx context.Context, config *rest.Config, migrationUID types.UID) error {
	host := belay.Host{Name: "my-controller", Client: dynamic.NewForConfigOrDie(config)}
	tokens, err := cancellation.NewManager(host, cancellation.Options{})
	if err != nil {
		return err
	}
	go tokens.Run(ctx) //nolint:errcheck // It fails only if called twice.

	joined, err := tokens.Join(ctx, migrationUID, cancellation.Participant{Name: "quota"})
	if err != nil {
		return err
	}
	defer joined.Leave()
	<-joined.Done()                    // A CancellationContext is a context.Context.
	log.Println(context.Cause(joined)) // Who cancelled it, and why.
	return joined.ReportStopped(ctx)
}
