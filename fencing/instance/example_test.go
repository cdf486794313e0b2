package instance_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/instance"
	"github.com/belay-k8s/belay/fencing/internal/fixture"
)

// Only a provider's NotFoundError means that an instance is gone.
func Example() {
	provider := &cloud{err: errors.New("404 project not found")}
	fencer, _ := instance.New(provider)
	reading, err := fencer.Status(context.Background(), guestNode())
	fmt.Println(reading.State, err)

	provider.err = &instance.NotFoundError{ProviderID: "cloud://vm-1"}
	reading, err = fencer.Status(context.Background(), guestNode())
	fmt.Println(reading.State, err)
	// Output:
	// Unknown instance cloud://vm-1: 404 project not found
	// Gone <nil>
}

func ExampleNewKubeVirt() {
	// One belay.Host is for the guest cluster, and one for the cluster of its VMs.
	guest, infra := fixture.Host(nil), fixture.Host(nil)

	hostEvidence, err := fencing.NewStore(infra, fencing.StoreOptions{})
	if err != nil {
		log.Fatal(err)
	}
	provider, err := instance.NewKubeVirt(guest, infra, "guest-vms", instance.KubeVirtOptions{HostEvidence: hostEvidence})
	if err != nil {
		log.Fatal(err)
	}
	fencer, err := instance.New(provider)
	fmt.Println(fencer.Name(), err)
	// Output: kubevirt <nil>
}
