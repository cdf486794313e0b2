// Export is a cancellable operation of two processes, on a ConfigMap:
//
//	export owner NAMESPACE NAME UID
//	export uploader NAMESPACE NAME UID
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
)

func main() {
	flag.Parse()
	ctx, role, namespace := context.Background(), flag.Arg(0), flag.Arg(1)
	job := cancellation.Subject{APIVersion: "v1", Kind: "ConfigMap", Namespace: namespace, Name: flag.Arg(2), UID: types.UID(flag.Arg(3))}
	client := dynamic.NewForConfigOrDie(must(clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))))
	tokens := must(cancellation.NewManager(belay.Host{Name: role, Client: client}, cancellation.Options{Namespace: namespace}))
	go tokens.Run(ctx) //nolint:errcheck // It fails only if called twice.

	uploader := cancellation.Participant{Name: "uploader"}
	if role == "uploader" {
		must(0, tokens.Do(ctx, job.UID, uploader, upload, deleteUpload))
		return
	}
	spec := cancellation.Spec{Subject: job, Participants: []cancellation.Participant{uploader}}
	fmt.Println(must(tokens.Own(ctx, spec, snapshot, deleteSnapshot)).Outcome)
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
