package main

import (
	"context"
	"maps"
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/powersource"
)

type sourceView struct {
	Fencer   string `json:"fencer"`
	ReadOn   bool   `json:"readOn"`
	Distrust string `json:"distrust,omitempty"`
}

// sources returns what is stored of the node's power sources, and where.
func (f *fencer) sources(ctx context.Context) (views []sourceView, _ powersource.Store, _ error) {
	client, err := kube.NewClient(f.host)
	store := powersource.Store{Client: client, Namespace: f.evidenceNamespace}
	if err != nil {
		return nil, store, err
	}
	target, err := f.store.Target(ctx, f.node.Name)
	if err != nil {
		return nil, store, err
	}
	_, known, err := store.Read(ctx, f.node.Name)
	if target != nil {
		known = known.During(target.Node.Status.NodeInfo.BootID)
	}
	for _, name := range slices.Sorted(maps.Keys(known.Sources)) {
		source := known.Sources[name]
		views = append(views, sourceView{name, target != nil && source.ReadOn != "" && !source.Outlived(target.Renewed), source.Distrust})
	}
	return views, store, err
}

func (f *fencer) clearDistrusted(ctx context.Context) error {
	sources, store, err := f.sources(ctx)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(sources, func(s sourceView) bool { return s.Distrust != "" }) {
		return fail(exitNotFound, "no power source of %s is distrusted", f.node.ref())
	}
	return f.write(belay.Action{Verb: "clear distrust for"}, func() error { return store.ClearDistrust(ctx, f.node.Name) })
}

// sourceViews only warns of a failure, which must not hide the evidence.
func (f *fencer) sourceViews(ctx context.Context) []sourceView {
	sources, _, err := f.sources(ctx)
	if err != nil {
		writeLine(f.ErrOut, "Cannot read what is known of the power sources: %v", err)
	}
	return sources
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
