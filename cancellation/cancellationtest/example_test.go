package cancellationtest_test

import (
	"context"
	"fmt"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/internal/testsupport/tokencontract"
)

func Example() {
	t := new(tokencontract.ExampleT) // A test has its *testing.T.
	defer t.End()

	fake := cancellationtest.New(t)
	token := fake.Open("export")
	joined, err := fake.Manager.Join(context.Background(), "export", cancellation.Participant{Name: "uploader"})
	if err != nil {
		t.Fatalf("join: %v", err)
	}
	fake.Advance(token.Window)
	fmt.Println(context.Cause(joined))
	// Output: cancelled by "belay" (Lapsed): "not renewed for 5m0s"
}
