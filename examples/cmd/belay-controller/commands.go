package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/examples/internal/fencingconfig"
	"github.com/belay-k8s/belay/fencing/heartbeat"
	"github.com/belay-k8s/belay/finalizer"
	"github.com/belay-k8s/belay/finalizer/teardown"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/policy"
)

func newCheckCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "check FILE",
		Short: "Check a fencing file and print it as understood, contacting nothing",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			config, err := fencingconfig.Load(args[0])
			if err != nil {
				return err
			}
			// Constructors make no request, so the client needs no server.
			host, err := newHost(cmd.Context(), &rest.Config{})
			if err != nil {
				return err
			}
			o := options{roles: []string{roleFailover}, fencingConfig: args[0], evidenceNamespace: evidence.DefaultNamespace, outsideCluster: true}
			if _, err := newWorkflows(host, config, o); err != nil {
				return err
			}
			_, err = fmt.Fprint(cmd.OutOrStdout(), config)
			return err
		},
	}
}

func newHeartbeatCommand() *cobra.Command {
	var directory, node string
	var opts heartbeat.WriterOptions
	cmd := &cobra.Command{
		Use:   "heartbeat --directory DIR --node-name NODE",
		Short: "Write one node's heartbeat to shared storage; needs no kubeconfig",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if directory == "" || node == "" {
				return errors.New("heartbeat needs --directory and --node-name")
			}
			writer, err := heartbeat.NewWriter(belay.Host{Log: logr.FromContextOrDiscard(cmd.Context())}, directory, node, opts)
			if err != nil {
				return err
			}
			return writer.Run(cmd.Context())
		},
	}
	cmd.Flags().StringVar(&directory, "directory", "", "a directory that every node mounts")
	cmd.Flags().StringVar(&node, "node-name", "", "the node that this process runs on")
	cmd.Flags().DurationVar(&opts.Interval, "interval", time.Second, "the time between writes")
	return cmd
}

func newUninstallCommand() *cobra.Command {
	var c connection
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Take belay's finalizers and marks off VMs, claims and tokens, once every controller has stopped",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return uninstall(cmd.Context(), c, cmd.OutOrStdout()) },
	}
	c.bind(cmd.Flags())
	return cmd
}

func uninstall(ctx context.Context, c connection, out io.Writer) error {
	config, err := c.config()
	if err != nil {
		return err
	}
	host, err := newHost(ctx, config)
	if err != nil {
		return err
	}
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: c.tokenNamespace})
	if err != nil {
		return err
	}
	migrations, err := migration.New(host, tokens, migration.Options{Namespace: c.namespace})
	if err != nil {
		return err
	}
	if err := errors.Join(releaseHolds(ctx, host, c.namespace, out), tokens.DropFinalizers(ctx), migrations.RemoveMarks(ctx)); err != nil {
		return err
	}
	if _, err := tokens.Now(ctx); apierrors.IsNotFound(err) {
		return fmt.Errorf("there is no namespace %s, so no token was looked at: check --token-namespace", c.tokenNamespace)
	}
	if c.namespace != "" {
		fmt.Fprintf(out, "If the policy %s is installed, it keeps its finalizer until an uninstall from all namespaces.\n", policy.Bar.Name)
	}
	_, err = fmt.Fprintf(out, "No finalizer or mark of belay's is left on VMs, on claims, or on the tokens in namespace %s.\n"+
		"Remove any admission policies next: they go on refusing what a cancelled token stamped.\n", c.tokenNamespace)
	return err
}

func releaseHolds(ctx context.Context, host belay.Host, namespace string, out io.Writer) error {
	editor, err := finalizer.NewEditor(host, finalizer.Options{})
	if err != nil {
		return err
	}
	for {
		progress, err := teardown.ReleaseHolds(ctx, editor, namespace)
		for _, action := range progress.Actions {
			fmt.Fprintln(out, action)
		}
		for _, blocker := range progress.Blockers {
			err = errors.Join(err, fmt.Errorf("%s Remedy: %s", blocker, blocker.Remedy))
		}
		if err != nil || progress.Done {
			return err
		}
		select {
		case <-time.After(progress.RequeueAfter):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
