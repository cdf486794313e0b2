package cancellation_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/internal/testsupport/tokencontract"
)

var job = cancellation.Subject{APIVersion: "batch/v1", Kind: "Job", Namespace: "default", Name: "export", UID: "8c5d1f0e"}

// A process needs one manager, which runs in every replica.
func ExampleNewManager() {
	ctx := context.Background()
	config, err := rest.InClusterConfig()
	if err != nil {
		log.Fatal(err)
	}
	host := belay.Host{Client: dynamic.NewForConfigOrDie(config), Name: "exporter"}
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: "exports"})
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(tokens.Run(ctx))
}

func participate(ctx context.Context, tokens *cancellation.Manager, work, undo func(context.Context) error) error {
	return tokens.Do(ctx, job.UID, cancellation.Participant{Name: "uploader", Stage: 1}, work, undo)
}

// An owner cancels, a participant in another process cleans up, and the owner
// records the outcome.
func Example() {
	var t tokencontract.ExampleT
	defer t.End()
	cluster, ctx := cancellationtest.New(&t), context.Background()
	tokens := cluster.NewManager(belay.Host{Name: "exporter"}, cancellation.Options{})

	_, err := tokens.Open(ctx, cancellation.Spec{
		Subject:      job,
		Window:       time.Minute,
		Timeout:      time.Hour,
		Participants: []cancellation.Participant{{Name: "uploader", Stage: 1}},
	})
	if err != nil {
		panic(err)
	}
	working, stopped := make(chan struct{}), make(chan error)
	go func() {
		stopped <- participate(ctx, cluster.Manager, func(ctx context.Context) error {
			close(working)
			<-ctx.Done()
			fmt.Println(context.Cause(ctx))
			return ctx.Err()
		}, func(context.Context) error {
			fmt.Println("removing the partial upload")
			return nil
		})
	}()

	<-working
	if _, err := tokens.Cancel(ctx, job.UID, cancellation.CauseRequested, "maintenance"); err != nil {
		panic(err)
	}
	if err := <-stopped; err != nil {
		panic(err)
	}
	token, err := tokens.Settle(ctx, job.UID, cancellation.Aborted, "")
	fmt.Println(token.State, token.Outcome, token.Participants[0].Stopped, err)
	// Output:
	// cancelled by "exporter" (Requested): "maintenance"
	// removing the partial upload
	// Cancelled Aborted true <nil>
}

// Of a commit and a cancel, exactly one wins.
func ExampleManager_Commit() {
	var t tokencontract.ExampleT
	defer t.End()
	cluster, ctx := cancellationtest.New(&t), context.Background()
	tokens, uid := cluster.Manager, cluster.Open("export").Subject.UID

	if _, err := tokens.Commit(ctx, uid, "the old copy is being deleted"); err != nil {
		return // It may be cancelled, so do not take the step.
	}
	_, err := tokens.Cancel(ctx, uid, cancellation.CauseRequested, "maintenance")
	fmt.Println(err)
	// Output: Operation export is past the point of no return: "the old copy is being deleted"
}

// A handler without a context asks from memory.
func ExampleManager_Check() {
	var t tokencontract.ExampleT
	defer t.End()
	cluster := cancellationtest.New(&t)
	tokens, uid := cluster.Manager, cluster.Open("export").Subject.UID

	handle := func() string {
		switch tokens.Check(uid) {
		case cancellation.Cancelled:
			return "clean up"
		case cancellation.Unknown:
			return "ask again in a second"
		default:
			return "carry on"
		}
	}
	fmt.Println(handle())
	cluster.Disconnect()
	fmt.Println(handle())
	cluster.Reconnect()
	cluster.Cancel(uid, "maintenance")
	fmt.Println(handle())
	// Output:
	// carry on
	// ask again in a second
	// clean up
}

func ExampleManager_Subscribe() {
	var t tokencontract.ExampleT
	defer t.End()
	cluster := cancellationtest.New(&t)
	tokens := cluster.Manager
	cluster.Open("export")
	enqueue := func(_, name string) { fmt.Println("enqueue", name) }

	unsubscribe := tokens.Subscribe(func(token cancellation.Token) {
		enqueue(token.Subject.Namespace, token.Subject.Name)
	})
	defer unsubscribe()
	// Output: enqueue export
}

// A parent's cancel reaches even a child that is opened afterwards.
func ExampleManager_Open_child() {
	var t tokencontract.ExampleT
	defer t.End()
	cluster, ctx := cancellationtest.New(&t), context.Background()
	tokens, upgrade := cluster.Manager, cluster.Open("upgrade")
	cluster.Cancel(upgrade.Subject.UID, "a node failed")

	child, err := tokens.Open(ctx, cancellation.Spec{Subject: job, Parent: upgrade.Subject.UID})
	fmt.Println(child.State, child.Cause.Kind, child.Cause.Reason, err)
	// Output: Cancelled ParentCancelled Operation upgrade: a node failed <nil>
}
