package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/evidence"
)

// fencer is one run of the command fence.
type fencer struct {
	*session
	progress follower
	node     target

	attest, revoke, callOff, failOver bool
	clearDistrust                     bool
	nodeDeleted, confirmed            bool
	reason                            string
}

func fenceCommand(s *session) *cobra.Command {
	f := &fencer{session: s, progress: follower{printer: &s.printer}}
	command := &cobra.Command{
		Use:   "fence NODE",
		Short: "Show or record the evidence that a node has stopped, and fail it over",
		Long: `Show or record the evidence that a node has stopped, and fail it over.

With no flag it shows the evidence and what is known of the node's power sources,
and changes nothing.

--attest records your word that the machine is off. Controllers act on it at once:
if the machine still runs, its disks get a second writer. NotReady is no proof.

--failover takes the failover's steps from here, for a cluster where no controller
does. It acts only on evidence. With --fencing-config it reads that file's fencers
and, if the file says powerOff, powers the node off behind the usual guards. If it
has a section storage, that is fenced where no fencer shows the node off.

Both ask you to type the node's name, unless --yes is given.

--clear-distrust is your word that the power sources which once read off for the
running node have been corrected. Each is believed again once it has read on.`,
		Example: `  kubectl belay fence node-2
  kubectl belay fence node-2 --attest --reason "pulled both power cords" --failover`,
		Args: cobra.RangeArgs(1, 2),
		RunE: s.connected(f.run),
	}
	flags := command.Flags()
	f.progress.bind(flags)
	flags.BoolVar(&f.attest, "attest", false, "Record that you have seen the machine off")
	flags.StringVar(&f.reason, "reason", "", "How you know, for --attest; or why, for --call-off")
	flags.BoolVar(&f.nodeDeleted, "node-deleted", false, "Attest for a Node that no longer exists")
	flags.BoolVar(&f.failOver, "failover", false, "Restart the node's workloads elsewhere, and wait for that")
	flags.BoolVar(&f.revoke, "revoke", false, "Delete the evidence, as before powering the machine on")
	flags.BoolVar(&f.callOff, "call-off", false, "Call off a power-off that has not begun")
	flags.BoolVar(&f.clearDistrust, "clear-distrust", false, "Let power sources that were caught wrong earn belief again")
	flags.BoolVarP(&f.confirmed, "yes", "y", false, "Do not ask for confirmation")
	command.MarkFlagsMutuallyExclusive("attest", "revoke", "call-off", "clear-distrust")
	command.MarkFlagsMutuallyExclusive("failover", "revoke", "call-off", "clear-distrust")
	return command
}

func (f *fencer) run(ctx context.Context, args []string) (err error) {
	if len(args) == 1 && !strings.Contains(args[0], "/") {
		args = []string{kindNode.short, args[0]}
	}
	if f.node, err = parseTarget(args, "", kindNode); err != nil {
		return err
	}
	if err := f.check(ctx); err != nil {
		return err
	}
	if err := f.confirm(ctx); err != nil {
		return err
	}
	switch {
	case f.attest:
		err = f.write(belay.Action{Verb: "record evidence for", Detail: f.reason}, func() error {
			if now, _ := f.store.Target(ctx, f.node.Name); now == nil || !now.Late {
				writeLine(f.ErrOut, "Waiting to see that the node no longer renews its Lease.")
			}
			_, err := f.store.Attest(ctx, f.node.Name, fencing.Attestation{By: f.user(ctx), Reason: f.reason, NodeDeleted: f.nodeDeleted})
			return err
		})
	case f.revoke:
		err = f.write(belay.Action{Verb: "revoke evidence for"}, func() error { return f.store.Revoke(ctx, f.node.Name) })
	case f.callOff:
		err = f.cancelPowerOff(ctx)
	case f.clearDistrust:
		err = f.clearDistrusted(ctx)
	}
	if err == nil && f.failOver {
		err = f.runFailover(ctx)
	}
	if err != nil && codeOf(err) != exitBlocked {
		return err
	}
	return errors.Join(err, f.report(ctx))
}

// check refuses what it can before anyone is asked to confirm.
func (f *fencer) check(ctx context.Context) error {
	switch {
	case f.attest && strings.TrimSpace(f.reason) == "":
		return fail(exitUsage, "--attest needs --reason: say how you know that the machine is off")
	case f.nodeDeleted && !f.attest:
		return fail(exitUsage, "--node-deleted is only for --attest")
	case f.reason != "" && !f.attest && !f.callOff:
		return fail(exitUsage, "--reason is only for --attest and --call-off")
	}
	if err := f.progress.check(); err != nil {
		return err
	}
	found, err := f.store.Target(ctx, f.node.Name)
	switch {
	case err != nil:
		return err
	case found != nil && f.nodeDeleted:
		return fail(exitRefused, "--node-deleted is given, but %s exists", f.node.ref())
	case found != nil && f.attest && isReady(found.Node):
		return fmt.Errorf("%w: %s is Ready", evidence.ErrAlive, f.node.ref())
	case found != nil || f.nodeDeleted || f.revoke || f.clearDistrust:
		return nil
	}
	if evidence, err := f.readEvidence(ctx, f.node.Name); evidence != nil && !f.attest || err != nil {
		return err
	}
	return fail(exitNotFound, "there is no %s. If it was deleted, --attest needs --node-deleted", f.node.ref())
}

func (f *fencer) confirm(ctx context.Context) error {
	if f.confirmed || f.progress.dryRun || !f.attest && !f.failOver {
		return nil
	}
	if f.attest {
		writeLine(f.ErrOut, "You attest that the machine of %s is off. If it still runs, its disks get a second writer.", f.node.ref())
	}
	if f.failOver && f.fencing.PowerOff {
		writeLine(f.ErrOut, "%s will be powered off if it is unready and the guards agree.", f.node.ref())
	}
	if f.failOver && f.fencing.Storage.On() {
		writeLine(f.ErrOut, "If nothing shows that %s has stopped, its volumes will be fenced at the storage. Its guests' last writes are then lost.", f.node.ref())
	}
	writeLine(f.ErrOut, "On evidence that it has stopped, its pods are force-deleted and its volumes released.")
	return f.typed(ctx, "node", f.node.Name)
}

// write makes a write about the node, unless this is a dry run.
func (f *fencer) write(action belay.Action, write func() error) error {
	if !f.progress.dryRun {
		if err := write(); err != nil {
			return err
		}
	}
	action.Object = f.node.ref()
	f.progress.note(belay.Progress{Actions: []belay.Action{action}})
	return nil
}

func (f *fencer) cancelPowerOff(ctx context.Context) error {
	token, err := f.latestToken(ctx, f.node.ref())
	switch {
	case err != nil:
		return err
	case token.State == "" || token.Settled():
		return fmt.Errorf("%w: no power-off of %s is pending", cancellation.ErrNothingToAbort, f.node.ref())
	case token.State == cancellation.Committed:
		return &cancellation.CommittedError{Subject: token.Subject, Commit: token.Commit}
	case f.reason == "":
		f.reason = "asked for by " + f.user(ctx)
	}
	return f.write(belay.Action{Verb: "call off the power-off of", Detail: f.reason}, func() error {
		_, err := f.tokens.Cancel(ctx, token.Subject.UID, cancellation.CauseRequested, f.reason)
		return err
	})
}

func (f *fencer) runFailover(ctx context.Context) error {
	opts, err := f.fencing.Failover(f.host, f.evidenceNamespace)
	if err != nil {
		return fail(exitUsage, "%s: %w", f.fencingFile, err)
	}
	opts.Self, opts.DryRun = failover.OutsideCluster, f.progress.dryRun
	controller, err := failover.New(f.host, f.tokens, f.store, opts)
	if err != nil {
		return fail(exitUsage, "%s: %w", f.fencingFile, err)
	}
	step := func(ctx context.Context) (belay.Progress, error) { return controller.Step(ctx, f.node.Name) }
	if !opts.DryRun {
		return f.progress.follow(ctx, step)
	}
	progress, err := step(ctx)
	f.progress.note(progress)
	return err
}

type evidenceView struct {
	State    fencing.State    `json:"state"`
	Strength fencing.Strength `json:"strength"`
	Method   string           `json:"method"`
	By       string           `json:"by,omitempty"`
	Detail   string           `json:"detail,omitempty"`
	Time     time.Time        `json:"time"`
}

type fenceView struct {
	Node string `json:"node"`
	// Evidence is null unless the node is fenced.
	Evidence *evidenceView `json:"evidence"`
	// Storage is there while the node's boot is fenced at the storage.
	Storage *storageView `json:"storage,omitempty"`
	Sources []sourceView `json:"sources,omitempty"`
	progressView
}

// report takes as long as its reads do. After an interrupt that came before it, it has ten seconds.
func (f *fencer) report(ctx context.Context) error {
	if ctx.Err() != nil {
		var stop context.CancelFunc
		ctx, stop = context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
		defer stop()
	}
	e, err := f.readEvidence(ctx, f.node.Name)
	if err != nil {
		return err
	}
	view := fenceView{Node: f.node.Name, Storage: f.storageView(ctx), Sources: f.sourceViews(ctx), progressView: f.progress.view()}
	if e != nil {
		view.Evidence = &evidenceView{State: e.State, Strength: e.Strength, Method: e.Method, By: e.By, Detail: e.Detail, Time: e.Time}
	}
	return f.result(view, func() {
		if e == nil && view.Storage == nil {
			f.say("%s: not fenced", shortRef(f.node.ref()))
		} else if e != nil {
			f.say("%s: fenced: %s (%s, by %s) at %s", shortRef(f.node.ref()), e.State, e.Strength, e.Method, e.Time.Format(time.RFC3339))
			f.say("  Recorded by %s: %q", e.By, e.Detail)
		}
		f.sayStorage(view.Storage)
		f.saySources(view.Sources)
		f.sayBlockers(view.Blockers)
	})
}

func isReady(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}
