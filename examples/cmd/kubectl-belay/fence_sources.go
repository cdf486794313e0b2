package main

import (
	"context"
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing/failover"
)

type sourceView struct {
	Fencer   string `json:"fencer"`
	ReadOn   bool   `json:"readOn"`
	Distrust string `json:"distrust,omitempty"`
}

// sources returns what is stored of the node's power sources, and the controller that read it.
func (f *fencer) sources(ctx context.Context) ([]failover.Source, *failover.Controller, error) {
	controller, err := failover.New(f.host, f.tokens, f.store, failover.Options{})
	if err != nil {
		return nil, nil, err
	}
	sources, err := controller.Sources(ctx, f.node.Name)
	return sources, controller, err
}

func (f *fencer) clearDistrusted(ctx context.Context) error {
	sources, controller, err := f.sources(ctx)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(sources, func(s failover.Source) bool { return s.Distrust != "" }) {
		return fail(exitNotFound, "no power source of %s is distrusted", f.node.ref())
	}
	return f.write(belay.Action{Verb: "clear distrust for"}, func() error { return controller.ClearDistrust(ctx, f.node.Name) })
}

// sourceViews only warns of a failure, which must not hide the evidence.
func (f *fencer) sourceViews(ctx context.Context) (views []sourceView) {
	sources, _, err := f.sources(ctx)
	if err != nil {
		writeLine(f.ErrOut, "Cannot read what is known of the power sources: %v", err)
	}
	for _, source := range sources {
		views = append(views, sourceView(source))
	}
	return views
}

func (f *fencer) saySources(sources []sourceView) {
	for _, source := range sources {
		switch {
		case source.Distrust != "":
			f.say("  Fencer %q is distrusted: %s", source.Fencer, source.Distrust)
		case source.ReadOn:
			f.say("  Fencer %q has read on during this boot", source.Fencer)
		default:
			f.say("  Fencer %q has not earned belief", source.Fencer)
		}
	}
}
