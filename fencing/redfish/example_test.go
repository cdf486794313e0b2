package redfish_test

import (
	"context"
	"encoding/pem"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/fencing/internal/fixture"
	"github.com/belay-k8s/belay/fencing/redfish"
)

func Example() {
	// A BMC whose machine has lost power, and a cluster that holds its Secret.
	bmc := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"PowerState": "Off"}`)
	}))
	defer bmc.Close()
	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: bmc.Certificate().Raw})
	host := fixture.Host(map[string]string{"username": "admin", "password": "example", "ca.crt": string(ca)})
	endpoint := bmc.URL

	fencer, err := redfish.New(host, map[string]redfish.BMC{
		"node-1": {
			Endpoint: endpoint, // https://host or https://host:port
			Secret:   types.NamespacedName{Namespace: "belay-fencing", Name: "bmc"},
			System:   "/redfish/v1/Systems/1", // optional
		},
	}, redfish.Options{})
	if err != nil {
		log.Print(err)
		return
	}
	reading, err := fencer.Status(context.Background(), fixture.Target("node-1"))
	fmt.Println(reading.State, reading.Strength, err)
	// Output: Off Observed <nil>
}
