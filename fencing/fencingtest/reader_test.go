package fencingtest_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/fencingtest"
)

func ExampleReader() {
	created, fake := time.Now(), &fencingtest.Reader{}
	mayForce := func(reader fencing.Reader) {
		evidence, err := reader.Evidence(context.Background(), "node-1")
		fmt.Println(evidence.Covers(created), err)
	}
	mayForce(fake)
	fake.Fence("node-1", created.Add(time.Minute))
	mayForce(fake)
	fake.Fail(errors.New("etcd is down"))
	mayForce(fake)
	fake.Fail(nil)
	fake.Revive("node-1")
	mayForce(fake)
	// Output:
	// false <nil>
	// true <nil>
	// false etcd is down
	// false <nil>
}
