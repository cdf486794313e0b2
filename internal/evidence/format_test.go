package evidence_test

import (
	"context"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/evidence"
)

func TestEarlierRecordsOpenWhole(t *testing.T) {
	const attested = `{"node":"node-1","state":"Off","strength":"Attested","method":"attestation","by":"ann","detail":"scrapped"}`
	at := evidence.LastRenewal.Add(time.Minute).Truncate(time.Second)
	for want, objects := range map[fencing.Evidence][]runtime.Object{
		{Node: "node-1", NodeUID: "uid-1", BootID: "boot-1", Time: at, Method: "redfish", Strength: fencing.Observed, State: fencing.Off, By: "belay", Detail: "PowerState is Off"}: {
			evidence.StoredAfter(time.Minute, evidence.GoldenV1), evidence.NodeLease(40), evidence.SilentNode(),
		},
		{Node: "node-1", Time: at, Method: "attestation", Strength: fencing.Attested, State: fencing.Off, By: "ann", Detail: "scrapped"}: {
			evidence.StoredAfter(time.Minute, attested),
		},
	} {
		store, err := fencing.NewStore(belay.Host{Client: fake.NewSimpleDynamicClient(scheme.Scheme, objects...)}, fencing.StoreOptions{})
		if err != nil {
			t.Fatal(err)
		}
		got, err := store.Evidence(context.Background(), "node-1")
		if got == nil {
			t.Fatalf("got no evidence and %v, want %+v", err, want)
		}
		if got.Time = got.Time.UTC(); *got != want {
			t.Errorf("got %#v, want %#v", *got, want)
		}
	}
}
