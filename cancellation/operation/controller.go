package operation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/owner"
)

const workers = 4

// Controller owns the tokens of one described operation. Its methods may be called from
// any goroutine, and by several processes at once.
type Controller struct {
	// d is the description without its functions.
	d        Description[struct{}]
	resource kube.Resource[metav1.PartialObjectMetadata]
	client   *kube.Client
	tokens   *cancellation.Manager
	writer   *engine.Writer

	// Only these know the object's type. An object that is gone is nil.
	get      func(context.Context, types.NamespacedName) (metav1.Object, error)
	attempt  func(metav1.Object) int
	describe func(context.Context, Seen[struct{}], metav1.Object) (Status, error)
	watch    func(*engine.Loop[types.NamespacedName])
}

// New returns a Controller. It does no I/O.
func New[T any, P interface {
	*T
	metav1.Object
}](host belay.Host, tokens *cancellation.Manager, d Description[T]) (*Controller, error) {
	switch {
	case tokens == nil:
		return nil, errors.New("a cancellation.Manager is required")
	case d.Observe == nil || d.Resource.Kind == "" || d.Resource.Version == "" || d.Resource.Resource == "":
		return nil, errors.New("an operation's description needs Observe, and a Resource with its version, resource and kind")
	case d.Recurs && d.Attempt != nil:
		return nil, errors.New("an operation's description has Attempt or Recurs, and not both")
	case d.Timeout < 0:
		return nil, fmt.Errorf("the option Timeout is %s, and must not be negative", d.Timeout)
	case d.Window < 0:
		return nil, fmt.Errorf("the option Window is %s, and must not be negative", d.Window)
	}
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	resource := kube.Resource[T]{GVR: d.Resource.GroupVersionResource, Kind: d.Resource.Kind, Mirror: kube.Everywhere}
	d.Participant.Name = cmp.Or(d.Participant.Name, "operation")
	return &Controller{
		d:        Description[struct{}]{Name: d.Name, Recurs: d.Recurs, SpendsAbort: d.SpendsAbort, Participant: d.Participant, Window: d.Window, Timeout: d.Timeout, Namespace: d.Namespace, DryRun: d.DryRun},
		resource: untyped(d.Resource), client: client, tokens: tokens, writer: engine.NewWriter(client, d.DryRun),
		get: func(ctx context.Context, key types.NamespacedName) (metav1.Object, error) {
			object, err := resource.Get(ctx, client, key.Namespace, key.Name)
			if object == nil {
				return nil, err
			}
			return P(object), nil
		},
		attempt: func(object metav1.Object) int {
			if typed, ok := object.(P); ok && d.Attempt != nil {
				return d.Attempt(typed)
			}
			return 1
		},
		describe: func(ctx context.Context, seen Seen[struct{}], object metav1.Object) (Status, error) {
			typed, _ := object.(P)
			return d.Observe(ctx, Seen[T]{Subject: seen.Subject, Object: typed, Superseded: seen.Superseded, Facts: seen.Facts, Token: seen.Token, Now: seen.Now})
		},
		watch: func(l *engine.Loop[types.NamespacedName]) {
			engine.Watch(l, resource, d.Namespace, func(object P) { l.Enqueue(kube.Key(object)) })
		},
	}, nil
}

// Run steps every object until ctx ends. The token manager must be running too. It fails
// only at the start, if the tokens cannot be read. It waits for a CRD that is missing.
func (c *Controller) Run(ctx context.Context) error {
	return owner.Run(ctx, c.tokens, func() {
		l := engine.NewLoop[types.NamespacedName](ctx, c.client, c.d.Namespace)
		defer c.Subscribe(l.Enqueue)()
		c.watch(l)
		l.Run(ctx, workers, c.Step)
	})
}

// Subscribe is for a host with a queue of its own. It calls enqueue with the key of each
// object whose token is unsettled, and again whenever a token changes. It must not block.
func (c *Controller) Subscribe(enqueue func(types.NamespacedName)) (unsubscribe func()) {
	return owner.Subscribe(c.tokens, c.resource.Kind, c.d.Namespace, func(key types.NamespacedName, _ cancellation.Token) { enqueue(key) })
}

// Step advances the operation on the object of that name, which may be gone, and any
// earlier one that has not settled. It is done when their tokens have an outcome.
func (c *Controller) Step(ctx context.Context, key types.NamespacedName) (belay.Progress, error) {
	return engine.Step(ctx, c.client, func(ctx context.Context) (belay.Progress, error) {
		passes, err := c.passes(ctx, key)
		var tally engine.Tally
		if tally.Check(err) {
			for _, p := range passes {
				tally.Add(p.run(ctx))
			}
		}
		return tally.Result()
	})
}

// Abort cancels the operation, opening its token if need be, and takes one step. It does
// not wait: the token's outcome says how it ended. Aborting twice is no error.
//
// If the operation is over the error is cancellation.ErrNothingToAbort, and if it is past
// its point of no return, a *cancellation.CommittedError.
func (c *Controller) Abort(ctx context.Context, key types.NamespacedName, reason string) (belay.Progress, error) {
	passes, err := c.passes(ctx, key)
	if err != nil {
		return belay.Progress{RequeueAfter: latest}, err
	}
	if len(passes) == 0 {
		return owner.NothingToAbort("there is no %s", c.resource.Ref(key.Namespace, key.Name))
	}
	p := passes[len(passes)-1]
	p.abort = owner.Cancel(cancellation.CauseRequested, reason)
	progress, err := p.run(ctx)
	if p.status.Finished != "" || p.token.Outcome == cancellation.Completed {
		_, over := owner.NothingToAbort("%s %s", p.subject.Ref(), cmp.Or(p.status.Finished, "has finished"))
		return progress, errors.Join(over, err)
	}
	if err == nil && p.token.Outcome == cancellation.Aborted && len(progress.Actions) == 0 {
		var left Undo
		if left, err = p.undoAgain(ctx); len(left.Writes) > 0 {
			return progress, fmt.Errorf("%s was aborted and has been started again, which needs a new token: set the description's Attempt or Recurs", p.subject.Ref())
		}
	}
	return p.owner().Aborted(progress, err)
}

// passes returns one for each operation that has had the name, the latest last.
func (c *Controller) passes(ctx context.Context, key types.NamespacedName) (passes []*pass, err error) {
	named := cancellation.Subject{APIVersion: c.resource.GVR.GroupVersion().String(), Kind: c.resource.Kind, Namespace: key.Namespace, Name: key.Name}
	tokens, err := c.tokens.Find(ctx, named.Ref())
	if err != nil {
		return nil, err
	}
	object, err := c.get(ctx, key)
	if object != nil {
		named.UID = object.GetUID()
		named = c.current(named, object, tokens)
	}
	for _, subject := range owner.Subjects(named, c.d.Name, tokens, named.UID) {
		passes = append(passes, &pass{Controller: c, subject: subject})
	}
	return passes, err
}

// current returns the subject of the attempt that the object is at.
func (c *Controller) current(subject cancellation.Subject, object metav1.Object, tokens []cancellation.Token) cancellation.Subject {
	attempt := c.attempt(object)
	for _, token := range tokens {
		_, its := leases.SplitUID(token.Subject.UID)
		n, _ := strconv.Atoi(strings.TrimPrefix(its, c.d.Name+"-"))
		n = max(n, 1)
		if !c.d.Recurs || token.Subject.UID != subject.Operation(c.d.Name, n).UID {
			continue
		}
		if token.Settled() {
			n++
		}
		attempt = max(attempt, n)
	}
	return subject.Operation(c.d.Name, attempt)
}
