// Export is a cancellable operation of two processes, on a ConfigMap:
//
//	export owner NAMESPACE NAME
//	export uploader NAMESPACE NAME
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
)

func main() {
	flag.Parse()
	ctx, role, namespace, name := context.Background(), flag.Arg(0), flag.Arg(1), flag.Arg(2)
	client := dynamic.NewForConfigOrDie(must(clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))))
	configMaps := client.Resource(corev1.SchemeGroupVersion.WithResource("configmaps")).Namespace(namespace)
	job := cancellation.SubjectOf("v1", "ConfigMap", must(configMaps.Get(ctx, name, metav1.GetOptions{})))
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
