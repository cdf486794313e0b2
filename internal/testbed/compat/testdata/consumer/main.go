// Command consumer joins a token through one manager, cancels it through another,
// and prints why its context ended.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
)

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: consumer KUBECONFIG NAMESPACE UID")
	}
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	defer stop()
	client := must(dynamic.NewForConfig(must(clientcmd.BuildConfigFromFlags("", os.Args[1]))))
	options, uid := cancellation.Options{Namespace: os.Args[2]}, types.UID(os.Args[3])
	owner := must(cancellation.NewManager(belay.Host{Client: client, Name: "consumer"}, options))
	worker := must(cancellation.NewManager(belay.Host{Client: client, Name: "worker"}, options))
	go worker.Run(ctx)

	must(owner.Open(ctx, cancellation.Spec{Subject: cancellation.Subject{Kind: "Job", Name: "scratch", UID: uid}}))
	work := must(worker.Join(ctx, uid, cancellation.Participant{Name: "worker"}))
	defer work.Leave()
	must(owner.Cancel(ctx, uid, cancellation.CauseRequested, "from outside"))
	<-work.Done()
	fmt.Println(context.Cause(work))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
