// Belay-controller runs belay's workflows beside Harvester, KubeVirt and
// Longhorn, for clusters whose own controllers do not embed them.
package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"unicode"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/klog/v2"

	"github.com/belay-k8s/belay/examples/internal/version"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	if err := newCommand().ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "belay-controller:", printable(err))
		os.Exit(1)
	}
}

// printable keeps a webhook's words, which an error can quote, from steering the terminal.
func printable(err error) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) || r == '\n' || r == '\t' {
			return r
		}
		return unicode.ReplacementChar
	}, err.Error())
}

func newCommand() *cobra.Command {
	var opts options
	var verbose bool
	root := &cobra.Command{
		Use:   "belay-controller",
		Short: "Run belay's workflows against a cluster",
		Long: "Run belay's workflows against a cluster. By default it plays the three roles of a migration's\n" +
			"abort, takes no power action and listens on no port.",
		Version:           version.String(),
		Args:              cobra.NoArgs,
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		PersistentPreRun: func(cmd *cobra.Command, _ []string) {
			level := slog.LevelInfo
			if verbose {
				// There is no flag for more: at V(8), client-go logs the Secrets that it reads.
				level = slog.LevelDebug
			}
			log := logr.FromSlogHandler(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: level}))
			klog.SetLogger(log)
			cmd.SetContext(logr.NewContext(cmd.Context(), log))
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := opts.complete(cmd.Flags()); err != nil {
				return err
			}
			return run(cmd.Context(), opts)
		},
	}
	root.PersistentFlags().BoolVarP(&verbose, "verbose", "v", false, "log more")
	opts.bind(root.Flags())
	root.AddCommand(newCheckCommand(), newHeartbeatCommand(), newUninstallCommand())
	return root
}
