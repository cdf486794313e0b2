package failover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/powersource"
	"github.com/belay-k8s/belay/internal/storagefence"
	"github.com/belay-k8s/belay/internal/volume"
)

// Controller fails nodes over. Keep it between steps: it tells that a Lease is
// late by seeing it unchanged, and trusts no node's clock. Any number may run at
// once, and any may finish what another began.
type Controller struct {
	client *kube.Client
	policy policy
	memory *memory
	tokens *cancellation.Manager
	// unvetoed is the store without its heartbeat, so that a veto can be explained.
	store, unvetoed *fencing.Store
	// records is the store with the writes that only a failover may make.
	records  *evidence.Store
	longhorn *longhorn.Backend
	volumes  *volume.Reader
	releaser *volume.Releaser
	writer   *engine.Writer
	news     engine.News[string]
	// checks holds one item for each living node whose sources are being read.
	checks chan struct{}
	peers  peerList
	probed atomic.Pointer[guardsProbe]

	powerSources powersource.Store
}

// New returns a Controller. The store's options say whether assumed evidence
// counts, and whether there is a second heartbeat. The manager need not run.
func New(host belay.Host, tokens *cancellation.Manager, store *fencing.Store, opts Options) (*Controller, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	if tokens == nil || store == nil {
		return nil, errors.New("failover.New needs a token manager and an evidence store")
	}
	records := (*evidence.Store)(store)
	c := &Controller{
		client: client, tokens: tokens, store: store, records: records, writer: engine.NewWriter(client, opts.DryRun),
		policy: policy{Options: opts.withDefaults(client.Name), store: fencing.StoreOptions(records.Options())},
		memory: newMemory(client.Clock), checks: make(chan struct{}, maxChecks),
	}
	c.powerSources = powersource.Store{Client: client, Namespace: c.policy.store.Namespace}
	if err := c.policy.check(c.policy.store); err != nil {
		return nil, fmt.Errorf("failover.Options: %w", err)
	}
	if c.policy.selector, err = labels.Parse(opts.NodeSelector); err != nil {
		return nil, fmt.Errorf("failover.Options: NodeSelector: %w", err)
	}
	plain := c.policy.store
	plain.Heartbeat = nil
	if c.unvetoed, err = fencing.NewStore(host, plain); err != nil {
		return nil, err
	}
	if c.longhorn, err = longhorn.New(host, longhorn.Options{}); err != nil {
		return nil, err
	}
	volumes, err := volume.NewReader(host)
	if err != nil {
		return nil, err
	}
	c.volumes = volumes.PodsOnly() // No guest runs on a fenced node, and VMIs are tenants'.
	c.releaser, err = volume.NewReleaser(host, volume.ReleaseOptions{
		Backends: []volume.Backend{c.longhorn}, Evidence: store, DeleteAttachments: opts.DeleteAttachments, RemoveOrphans: true,
	})
	if err != nil {
		return nil, err
	}
	return c, nil
}

// Step takes the failover of one node, which may have been deleted, a step
// forward. It is done when the node is healthy, or when its workloads have their
// volumes elsewhere.
//
// A node dies without any event, so call again after RequeueAfter whenever that
// is positive, even if done. Do not step one node twice at once. A step waits for
// no state to change, but a slow power source can hold it for its stage's Timeout.
// Step healthy nodes too: that is when their power sources earn belief.
func (c *Controller) Step(ctx context.Context, node string) (belay.Progress, error) {
	a := &executor{Controller: c, snapshot: snapshot{name: node}, step: ctx}
	progress, err := a.observeAndAct(ctx)
	if err == nil && !c.policy.DryRun {
		c.report(ctx, a.snapshot, progress)
	}
	if progress.Done && progress.RequeueAfter == 0 && a.target == nil {
		c.memory.forget(node)
	}
	return progress, err
}

// observeAndAct reads the node, its evidence and its power live, since a cache would hide
// a sign of life. The view serves only to wait for what is left on the node.
func (a *executor) observeAndAct(ctx context.Context) (belay.Progress, error) {
	selected, err := a.begin(ctx)
	if err != nil {
		a.memory.blind(a.name)
	} else if selected {
		err = a.readPower()
	}
	if err != nil || !selected {
		return explain(belay.Progress{Done: true}, err)
	}
	begun := a.snapshot
	act := func(ctx context.Context) (belay.Progress, error) {
		a.snapshot, a.progress = begun, belay.Progress{}
		err := a.act(ctx)
		return explain(a.progress, err)
	}
	if at := a.phase(a.policy); at == phaseRelease || at == phaseReturn {
		return engine.Step(ctx, a.client, act)
	}
	return act(ctx)
}

func (a *executor) act(ctx context.Context) error {
	started := a.client.Clock.Now()
	if err := a.observeWorkloads(ctx, &a.snapshot); err != nil {
		return err
	}
	// A power-off must not outlast the locks and the guards that it rests on.
	ctx, cancel := context.WithTimeout(ctx, lockDuration-lockRenewal)
	defer cancel()
	if err := a.observePhase(ctx, &a.snapshot); err != nil {
		a.memory.blind(a.name)
		return err
	}
	decided := decide(a.policy, a.snapshot)
	a.progress = belay.Progress{Done: decided.done, RequeueAfter: decided.wait}
	a.progress.Blockers = decided.blockers
	if decided.wait > soon && !decided.done {
		// Polling a large cluster must not slow the controllers that it waits for.
		a.progress.RequeueAfter = max(decided.wait, min(3*a.client.Clock.Since(started), lockRenewal))
	}
	// Only the locks, which each step renews, rest on nothing that was read.
	if len(decided.warnings) > 0 || slices.ContainsFunc(decided.writes, func(w write) bool { return w.verb != keepLocks }) {
		if err := kube.NeedLive(ctx); err != nil {
			return err
		}
	}
	if !a.policy.DryRun {
		if err := a.run(kube.Live(ctx), decided.writes); err != nil {
			a.progress.RequeueAfter = max(a.progress.RequeueAfter, decided.retry)
			return err
		}
		for _, warning := range decided.warnings {
			a.warn(ctx, a.snapshot, "Warning: the node needs attention", warning)
		}
		if decided.checked {
			a.memory.checked(a.policy, a.name)
		}
		return nil
	}
	for _, w := range decided.writes {
		a.progress.Actions = append(a.progress.Actions, w.action())
		a.progress.Done, a.progress.RequeueAfter = false, max(decided.wait, lockRenewal)
	}
	return nil
}

// begin reads the node, and reports whether it is ours to look after.
func (a *executor) begin(ctx context.Context) (selected bool, err error) {
	if a.target, err = a.store.Target(ctx, a.name); err != nil {
		return false, err
	}
	if a.target != nil && !a.policy.selects(a.target.Node) {
		// A failover that has begun is finished, unless other controllers began it.
		stored, err := kube.ConfigMaps.Get(ctx, a.client, a.policy.store.Namespace, journalName(a.name))
		begun := stored != nil && stored.Data[keySelector] == a.policy.NodeSelector
		if !begun && err == nil && hasStorageTaint(a.target.Node) {
			_, stored, err = storagefence.Read(ctx, a.client, a.policy.store.Namespace, a.name)
			begun = stored != nil
		}
		if !begun {
			return false, err
		}
	}
	a.snapshot, err = a.observeNode(ctx, a.name, a.target)
	return true, err
}

// explain adds failover's own kinds of waiting to the engine's.
func explain(progress belay.Progress, err error) (belay.Progress, error) {
	if err == nil {
		return engine.Result(progress, nil)
	}
	// The plan's own blockers took its writes for made.
	progress.Blockers = slices.DeleteFunc(progress.Blockers, func(b belay.Blocker) bool { return b.Reason == ReasonPowerOffPending })
	progress.Done, progress.RequeueAfter = false, max(progress.RequeueAfter, attachPoll)
	var refused blocked
	if lostRace(err) {
		err = kube.ErrChanged
	} else if errors.As(err, &refused) {
		progress.Blockers, err = append([]belay.Blocker{refused.Blocker}, progress.Blockers...), nil
	}
	return engine.Result(progress, err)
}
