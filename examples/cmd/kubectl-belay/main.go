// Command kubectl-belay shows, explains and aborts what belay looks after. It
// needs no controller: every step that one would take, it can take itself.
//
// Put it on the PATH and run it as "kubectl belay". See docs/kubectl.md.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericiooptions"
	_ "k8s.io/client-go/plugin/pkg/client/auth/oidc" // For the kubeconfigs that kubectl accepts.
)

const programName = "kubectl-belay"

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	code := run(ctx, os.Args[1:], genericiooptions.IOStreams{In: os.Stdin, Out: os.Stdout, ErrOut: os.Stderr})
	stop()
	os.Exit(int(code))
}

func run(ctx context.Context, args []string, streams genericiooptions.IOStreams) exitCode {
	s := newSession(streams)
	root := &cobra.Command{
		Use:         programName,
		Short:       "Show, explain and abort migrations, drains, backups and failovers",
		Long:        "Show, explain and abort migrations, drains, backups and failovers.\n\n" + exitCodeHelp,
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl belay"},

		SilenceUsage: true, SilenceErrors: true, DisableSuggestions: true,
	}
	s.bind(root.PersistentFlags())
	root.AddCommand(listCommand(s), explainCommand(s), abortCommand(s), waitCommand(s), deadlineCommand(s), sweepCommand(s), fenceCommand(s))
	root.SetArgs(append([]string{}, args...))
	root.SetOut(streams.Out)
	root.SetErr(streams.ErrOut)

	command, err := root.ExecuteContextC(ctx)
	if err != nil && !s.started {
		// Whatever cobra refuses by itself is a slip on the command line.
		err = fail(exitUsage, "%w (see %q)", err, command.CommandPath()+" --help")
	}
	s.complain("error", err)
	return codeOf(err)
}
