package main

import (
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation/deadline"
)

func deadlineCommand(s *session) *cobra.Command {
	var opts deadline.Options
	command := &cobra.Command{
		Use:   "deadline [KIND/NAME]",
		Short: "Work out a migration's window, with the source of each operand",
		Long: `Work out a migration's window, with the source of each operand:

  window = min(migration timeout, node-down timeout)

The window is how long a token lives without renewal, not how long a healthy
migration may take. KIND is vm, vmi or vmim. Without one the guest's size is
unknown, so the migration timeout is the fallback.

If a setting cannot be read, the result is printed without it and the exit code is 1.`,
		Example: "  kubectl belay deadline vm/db-0",
		Args:    cobra.MaximumNArgs(2),
		RunE: s.connected(func(ctx context.Context, args []string) error {
			opts.KubeVirtNamespace = s.kubeVirtNamespace
			reader, err := deadline.NewReader(s.host, opts)
			if err != nil {
				return fail(exitUsage, "%w", err)
			}
			vmi, migration, err := s.guest(ctx, args)
			if err != nil {
				return err
			}
			result, unread := reader.Read(ctx, vmi.NamespacedName, migration)
			return errors.Join(s.printWindow(result), unread)
		}),
	}
	command.Flags().DurationVar(&opts.MigrationTimeout, "migration-timeout", 0, "Replace KubeVirt's timeout, as belay-controller's flag does")
	command.Flags().DurationVar(&opts.NodeDownTimeout, "node-down-timeout", 0, "Replace the node-down timeout, as belay-controller's flag does")
	return command
}

// guest finds the VMI that the arguments mean, and the migration if they name one.
func (s *session) guest(ctx context.Context, args []string) (vmi target, migration types.UID, err error) {
	if len(args) == 0 {
		return vmi, "", nil
	}
	t, err := parseTarget(args, s.namespace, kindVM, kindVMI, kindMigration)
	if err != nil {
		return vmi, "", err
	}
	if vmi = t.as(kindVMI); t.kind == kindMigration {
		obj, err := s.get(ctx, t)
		if err != nil {
			return vmi, "", err
		}
		vmi, migration = vmiOf(obj), obj.GetUID()
	}
	_, err = s.get(ctx, vmi)
	return vmi, migration, err
}

type operandView struct {
	// Seconds is null for a timeout that is disabled.
	Seconds *float64 `json:"seconds"`
	Source  string   `json:"source"`
	Detail  string   `json:"detail,omitempty"`
}

type windowView struct {
	WindowSeconds float64     `json:"windowSeconds"`
	Migration     operandView `json:"migrationTimeout"`
	NodeDown      operandView `json:"nodeDownTimeout"`
}

func (s *session) printWindow(result deadline.Result) error {
	view := func(timeout time.Duration, source, detail string) operandView {
		if timeout == deadline.Unbounded {
			return operandView{Source: source, Detail: detail}
		}
		return operandView{Seconds: new(timeout.Seconds()), Source: source, Detail: detail}
	}
	m, n := result.Migration, result.NodeDown
	return s.result(windowView{result.Window.Seconds(), view(m.Timeout, m.Source, m.Detail), view(n.Timeout, n.Source, n.Detail)}, func() {
		s.table([][]string{
			{"OPERAND", "TIMEOUT", "SOURCE", "DETAIL"},
			{"migration", timeoutText(m.Timeout), m.Source, m.Detail},
			{"node-down", timeoutText(n.Timeout), n.Source, n.Detail},
		})
		s.say("")
		s.say("Window: %s", result.Window)
	})
}

func timeoutText(timeout time.Duration) string {
	if timeout == deadline.Unbounded {
		return "disabled"
	}
	return timeout.String()
}
