package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/backup"
	"github.com/belay-k8s/belay/cancellation/evacuation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/examples/internal/fencingconfig"
	"github.com/belay-k8s/belay/examples/internal/operations"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/finalizer/teardown"
	"github.com/belay-k8s/belay/volume/explain"
)

// task runs until its context ends.
type task = func(context.Context) error

// workflows are the tasks of the chosen roles.
type workflows struct {
	options
	host     belay.Host
	fencing  fencingconfig.Config
	tokens   *cancellation.Manager
	evidence *fencing.Store
	// everywhere run in each replica, and elected only in the leader.
	everywhere, elected []task
}

// newWorkflows checks the whole configuration, and makes no request.
func newWorkflows(host belay.Host, config fencingconfig.Config, o options) (*workflows, error) {
	host.LonghornNamespace = o.longhornNamespace
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: o.tokenNamespace})
	if err != nil {
		return nil, err
	}
	evidence, heartbeats, err := config.Store(host, o.evidenceNamespace)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", o.fencingConfig, err)
	}
	w := &workflows{options: o, host: host, fencing: config, tokens: tokens, evidence: evidence, everywhere: []task{tokens.Run}}
	if heartbeats != nil {
		w.everywhere = append(w.everywhere, heartbeats.Run)
	}
	return w, errors.Join(w.addMigration(), w.addTeardown(), w.addEvacuation(), w.addBackup(), w.addOperations(), w.addFailover(), w.addStatus())
}

func (w *workflows) plays(role string) bool { return slices.Contains(w.roles, role) }

func (w *workflows) elect(controller interface{ Run(context.Context) error }, err error) error {
	if err == nil {
		w.elected = append(w.elected, controller.Run)
	}
	return err
}

func (w *workflows) newMigration(roles ...migration.Role) (*migration.Controller, error) {
	return migration.New(w.host, w.tokens, migration.Options{
		Roles: roles, Evidence: w.evidence,
		Namespace: w.namespace, KubeVirtNamespace: w.kubevirtNamespace,
		MigrationTimeout: w.migrationTimeout, NodeDownTimeout: w.nodeDownTimeout, Timeout: w.abortTimeout, Strict: w.strict,
	})
}

func (w *workflows) addMigration() error {
	var roles []migration.Role
	for _, role := range migrationRoles {
		if w.plays(role) {
			roles = append(roles, migration.Role(role))
		}
	}
	if len(roles) == 0 {
		return nil
	}
	return w.elect(w.newMigration(roles...))
}

func (w *workflows) addTeardown() error {
	if !w.plays(roleTeardown) {
		return nil
	}
	return w.elect(teardown.New(w.host, w.tokens, teardown.Options{
		Allow: w.removeFinalizers, Grace: w.finalizerGrace, Evidence: w.evidence,
		Namespace: w.namespace,
	}))
}

func (w *workflows) addEvacuation() error {
	if !w.plays(roleEvacuation) {
		return nil
	}
	// It only records cancels. The migration roles, in any process, carry them out.
	owner, err := w.newMigration(migration.Owner)
	if err != nil {
		return err
	}
	return w.elect(evacuation.New(w.host, w.tokens, owner, evacuation.Options{
		AbortRepeats: w.abortRepeats, MoveExternal: w.moveExternal, Namespace: w.namespace, KubeVirtNamespace: w.kubevirtNamespace,
	}))
}

func (w *workflows) addBackup() error {
	if !w.plays(roleBackup) {
		return nil
	}
	return w.elect(backup.New(w.host, w.tokens, backup.Options{
		Timeout: w.backupTimeout, DeleteRestoredVM: w.deleteRestoredVM, Namespace: w.namespace,
	}))
}

func (w *workflows) addOperations() (err error) {
	for _, row := range operations.All {
		if w.plays(row.Name) {
			opts := operations.Options{Timeout: *w.timeouts[row.Name], Namespace: w.namespace, KubeVirtNamespace: w.kubevirtNamespace}
			err = errors.Join(err, w.elect(row.New(w.host, w.tokens, opts)))
		}
	}
	return err
}

func (w *workflows) addFailover() error {
	if !w.plays(roleFailover) {
		if len(w.fencing.Fencers) > 0 {
			w.host.Log.Info("This process leaves the fencers unused, since --roles lacks failover", "file", w.fencingConfig)
		}
		return nil
	}
	if w.fencing.PowerOff && w.self() == "" {
		return errors.New("powerOff needs --node-name or --outside-cluster, so that this process never powers off its own node")
	}
	if w.fencing.Storage.On() && w.self() == "" {
		return errors.New("storage needs --node-name or --outside-cluster, so that this process never fences its own node")
	}
	opts, err := w.fencing.Failover(w.host, w.evidenceNamespace)
	if err != nil {
		return fmt.Errorf("%s: %w", w.fencingConfig, err)
	}
	opts.Self = w.self()
	controller, err := failover.New(w.host, w.tokens, w.evidence, opts)
	if err != nil {
		return fmt.Errorf("%s: %w", w.fencingConfig, err)
	}
	// The leader may be on the node that died. Any number of failover controllers
	// can run at once, so none waits for an election.
	w.everywhere = append(w.everywhere, controller.Run, w.warnOfUnknownNodes)
	return nil
}

// addStatus runs in every replica, so that each scrape is right whichever one leads.
func (w *workflows) addStatus() error {
	if !w.plays(roleStatus) {
		return nil
	}
	explainer, err := explain.New(w.host, explain.Options{
		Evidence: w.evidence, EvidenceNamespace: w.evidenceNamespace, Tokens: w.tokens, NodesWithFencers: w.fencing.Nodes(),
	})
	if err != nil {
		return err
	}
	run, err := explainer.Monitor(w.namespace)
	w.everywhere = append(w.everywhere, run)
	return err
}

// warnOfUnknownNodes shows a misspelt name now, and not when the node dies.
func (w *workflows) warnOfUnknownNodes(ctx context.Context) error {
	for _, node := range w.fencing.Nodes() {
		if target, err := w.evidence.Target(ctx, node); target == nil && err == nil {
			w.host.Log.Info("Warning: the cluster has no such node", "node", node, "file", w.fencingConfig)
		}
	}
	return nil
}
