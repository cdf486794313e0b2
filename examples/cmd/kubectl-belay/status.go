package main

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/client-go/rest"

	authorizationv1 "k8s.io/api/authorization/v1"

	"github.com/belay-k8s/belay/examples/internal/bundle"
	"github.com/belay-k8s/belay/volume/explain"
)

func statusCommand(s *session) *cobra.Command {
	var everywhere, watch bool
	var after, interval time.Duration
	command := &cobra.Command{
		Use:   "status",
		Short: "Show everything that is stuck, worst first, with its cause and remedy",
		Long: `Show everything that is stuck, worst first: in all namespaces, unless --namespace is
given. Each cause shows once, with all that it holds up. What is merely under way is
left out. It writes nothing, and needs no belay controller.

The exit code is 5 if there is a finding.`,
		Example: "  kubectl belay status\n  kubectl belay status --bundle supportbundle.zip -o json",
		Args:    cobra.NoArgs,
		RunE: s.connected(func(ctx context.Context, _ []string) error {
			switch {
			case after <= 0 || interval <= 0:
				return fail(exitUsage, "--after and --interval must be positive")
			case watch && s.bundle != nil:
				return fail(exitUsage, "a support bundle does not change, so --watch is only for a cluster")
			}
			explainer, err := s.explainer(ctx, after)
			if err != nil {
				return err
			}
			namespace := *s.kube.Namespace
			if everywhere {
				namespace = ""
			}
			status, err := explainer.Status(ctx, namespace)
			if apierrors.IsForbidden(err) && namespace == "" && s.bundle == nil {
				return fmt.Errorf("%w. Name a namespace that you may read with --namespace", err)
			}
			if err == nil {
				err = s.printStatus(status)
			}
			if err == nil && watch {
				status, err = s.watchStatus(ctx, status, interval, func() (*explain.Status, error) { return explainer.Status(ctx, namespace) })
			}
			if err != nil || len(status.Findings) == 0 {
				return err
			}
			return exitQuietly(exitBlocked)
		}),
	}
	flags := command.Flags()
	s.bindBundle(flags)
	flags.BoolVarP(&everywhere, "all-namespaces", "A", false, "Ignore --namespace")
	flags.BoolVarP(&watch, "watch", "w", false, "Print again whenever the findings change, until interrupted")
	flags.DurationVar(&interval, "interval", 15*time.Second, "With --watch, the pause between two looks")
	flags.DurationVar(&after, "after", time.Minute, "How long an error must last to be a finding. A step that reports none gets five times as long")
	return command
}

// explainer judges ages by the bundle's time or the API server's, since a laptop's clock may be wrong.
func (s *session) explainer(ctx context.Context, after time.Duration) (*explain.Explainer, error) {
	opts := explain.Options{Evidence: s.evidence, EvidenceNamespace: s.evidenceNamespace, Tokens: s.tokens, NodesWithFencers: s.fencing.Nodes(), After: after}
	if s.bundle != nil {
		opts.Evidence, opts.Omitted, opts.Now = s.store, s.bundle.Omitted, func() time.Time { return s.bundle.Time }
		return explain.New(s.host, opts)
	}
	reply, err := s.askServer(ctx, "/version")
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	// The header has whole seconds, so a clock that agrees with it is the better one.
	if date, err := http.ParseTime(reply.Header.Get("Date")); err == nil && time.Since(date).Abs() > 3*time.Second {
		lead := time.Since(date)
		opts.Now = func() time.Time { return time.Now().Add(-lead) }
	}
	return explain.New(s.host, opts)
}

func (s *session) askServer(ctx context.Context, path string) (*http.Response, error) {
	client, err := rest.HTTPClientFor(s.config)
	if err != nil {
		return nil, err
	}
	server, _, err := rest.DefaultServerUrlFor(s.config)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, server.JoinPath(path).String(), nil)
	if err != nil {
		return nil, err
	}
	return client.Do(request)
}

// watchStatus outlasts a failed look, and returns the last status.
func (s *session) watchStatus(ctx context.Context, last *explain.Status, interval time.Duration, look func() (*explain.Status, error)) (*explain.Status, error) {
	for {
		select {
		case <-ctx.Done():
			return last, nil
		case <-time.After(interval):
		}
		status, err := look()
		if err != nil {
			if ctx.Err() == nil {
				s.complain("warning", err)
			}
			continue
		}
		if !reflect.DeepEqual(status.Findings, last.Findings) || !slices.Equal(status.Hidden, last.Hidden) {
			switch s.format {
			case formatYAML:
				writeLine(s.Out, "---")
			case "":
				s.say("--- %s", status.Time.Format(time.TimeOnly))
			}
			if err := s.printStatus(status); err != nil {
				return nil, err
			}
		}
		last = status
	}
}

func (s *session) printStatus(status *explain.Status) error {
	return s.result(status, func() {
		if s.bundle != nil {
			s.say("As of %s, when the support bundle was made.", status.Time.UTC().Format(time.RFC3339))
		}
		for _, f := range status.Findings {
			age := "age unknown"
			if !f.Since.IsZero() {
				age = duration.HumanDuration(max(0, status.Time.Sub(f.Since.Time)))
			}
			s.say("%s (%s)  %s  %s", strings.ToUpper(f.Severity), age, f.Reason, f.Object)
			s.say("  %s", f.Message)
			const most = 5
			for _, ref := range f.HoldsUp[:min(most, len(f.HoldsUp))] {
				s.say("  Holds up: %s", ref)
			}
			if more := len(f.HoldsUp) - most; more > 0 {
				s.say("  Holds up: %d more, which -o yaml lists", more)
			}
			s.say("  Remedy: %s", f.Remedy)
			s.say("")
		}
		switch {
		case len(status.Findings) > 0:
		case len(status.Hidden) > 0:
			s.say("Nothing that can be seen is stuck.")
		default:
			s.say("Nothing is stuck.")
		}
		s.sayHidden(status.Hidden)
	})
}

func (s *session) sayHidden(hidden []authorizationv1.ResourceAttributes) {
	var namespaces, resources []string
	for _, h := range hidden {
		switch {
		case h.Resource == "" || s.bundle != nil && slices.Contains(s.bundle.Omitted, h.Namespace):
			namespaces = append(namespaces, h.Namespace)
		case h.Namespace == "":
			resources = append(resources, h.Resource)
		default:
			resources = append(resources, h.Resource+" in "+h.Namespace)
		}
	}
	slices.Sort(namespaces)
	if len(namespaces) > 0 {
		s.say("Unknown, as the bundle leaves out these namespaces: %s.", strings.Join(slices.Compact(namespaces), ", "))
		s.say("%s", bundle.Include)
	}
	if len(resources) > 0 {
		var why string
		if s.bundle != nil {
			why = "the bundle's collector failed to list them"
		}
		s.say("Hidden, as %s: %s.", cmp.Or(why, "you may not read them"), strings.Join(resources, ", "))
	}
}
