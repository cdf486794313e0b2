package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/belay-k8s/belay/internal/kube"
)

func listCommand(s *session) *cobra.Command {
	var everywhere bool
	command := &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List the tokens, oldest first",
		Long: `List the tokens, oldest first: those of all namespaces, unless --namespace is given.

LEFT is the time to the hard deadline or to the end of the window, whichever is
sooner. The window starts again with each renewal.`,
		Args: cobra.NoArgs,
		RunE: s.connected(func(ctx context.Context, _ []string) error {
			if everywhere {
				return s.list(ctx, "")
			}
			return s.list(ctx, *s.kube.Namespace)
		}),
	}
	command.Flags().BoolVarP(&everywhere, "all-namespaces", "A", false, "Ignore --namespace")
	return command
}

func (s *session) list(ctx context.Context, namespace string) error {
	tokens, err := s.tokens.List(ctx)
	if err != nil && !kube.IsInvalid(err) {
		return err
	}
	s.warn(err)
	views := []tokenView{}
	for _, token := range tokens {
		if namespace == "" || token.Subject.Namespace == namespace {
			views = append(views, viewOf(token))
		}
	}
	return s.result(map[string]any{"items": views}, func() {
		if len(views) == 0 {
			writeLine(s.ErrOut, "No tokens found.")
			return
		}
		now, err := s.tokens.Now(ctx)
		if err != nil {
			s.warn(fmt.Errorf("AGE and LEFT go by this machine's clock: %w", err))
			now = time.Now()
		}
		rows := [][]string{{"NAMESPACE", "SUBJECT", "STATE", "CAUSE", "AGE", "LEFT", "OUTCOME", "BLOCKERS"}}
		for _, view := range views {
			rows = append(rows, view.row(now))
		}
		s.table(rows)
	})
}

func (v tokenView) row(now time.Time) []string {
	var left string
	if !v.Expires.IsZero() {
		left = duration.HumanDuration(max(0, v.Expires.Sub(now)))
	}
	var reasons []string
	for _, blocker := range v.Blockers {
		if !slices.Contains(reasons, string(blocker.Reason)) {
			reasons = append(reasons, string(blocker.Reason))
		}
	}
	row := []string{
		v.Subject.Namespace, nameOf(v.Subject), string(v.State), string(v.Cause),
		duration.HumanDuration(max(0, now.Sub(v.Opened))), left, string(v.Outcome), strings.Join(reasons, ","),
	}
	for i := range row {
		row[i] = cmp.Or(row[i], "-")
	}
	return row
}
