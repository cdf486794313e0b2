package main

import (
	"context"
	"errors"
	"math"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/restmapper"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/volume/explain"
)

// This file is for operations that the plugin knows only by their tokens.

// tokensOf returns the tokens of the object, of any kind, oldest first. With an operation,
// it returns only the attempts at that one. If there is none, the code is exitNotFound.
func (s *session) tokensOf(ctx context.Context, t target, operation string) ([]cancellation.Token, error) {
	tokens, err := s.tokens.List(ctx)
	if err != nil && !kube.IsInvalid(err) {
		return nil, err
	}
	s.warn(err)
	tokens = slices.DeleteFunc(tokens, func(token cancellation.Token) bool {
		subject := token.Subject
		_, its := leases.SplitUID(subject.UID)
		return subject.Name != t.Name || subject.Namespace != "" && subject.Namespace != t.Namespace ||
			operation != "" && its != operation && strings.TrimRight(its, "0123456789") != operation+"-"
	})
	if len(tokens) > 0 && t.kind.unknown() {
		t.kind = s.lookUp(t.kind)
	}
	tokens = slices.DeleteFunc(tokens, func(token cancellation.Token) bool {
		gv, _ := schema.ParseGroupVersion(token.Subject.APIVersion)
		return !strings.EqualFold(token.Subject.Kind, t.kind.name) || !gv.Empty() && !t.kind.groupVersion.Empty() && gv.Group != t.kind.groupVersion.Group
	})
	if len(tokens) == 0 {
		return nil, fail(exitNotFound, "%s has no such token in namespace %s: see kubectl belay list, and --token-namespace", t.ref(), s.tokenNamespace)
	}
	return tokens, nil
}

// lookUp reads a kind as kubectl would. A subject need be no resource, so a word that the
// cluster does not know stays as it is.
func (s *session) lookUp(k kind) kind {
	if s.bundle != nil {
		return k
	}
	config, err := s.kube.ToRESTConfig()
	if err != nil {
		return k
	}
	resources := memory.NewMemCacheClient(discovery.NewDiscoveryClientForConfigOrDie(config))
	mapper := restmapper.NewShortcutExpander(restmapper.NewDeferredDiscoveryRESTMapper(resources), resources, nil)
	found, err := mapper.KindFor(schema.ParseGroupResource(strings.ToLower(k.name)).WithVersion(""))
	if err != nil {
		if !meta.IsNoMatchError(err) {
			s.warn(err)
		}
		return k
	}
	return kind{name: found.Kind, short: k.short, groupVersion: found.GroupVersion()}
}

// unsettled returns the tokens that have no outcome, or else the last to get one.
func unsettled(tokens []cancellation.Token) []cancellation.Token {
	if open := slices.DeleteFunc(slices.Clone(tokens), cancellation.Token.Settled); len(open) > 0 {
		return open
	}
	return []cancellation.Token{slices.MaxFunc(tokens, func(a, b cancellation.Token) int { return a.SettledAt.Compare(b.SettledAt) })}
}

// cancelTokens leaves the undoing to the operations' own processes.
func (a *aborter) cancelTokens(ctx context.Context, t target) error {
	tokens, err := a.tokensOf(ctx, t, a.operation)
	if err != nil {
		return err
	}
	var refusals []error
	for _, token := range unsettled(tokens) {
		switch {
		case token.Settled() && token.State != cancellation.Cancelled:
			return fail(exitNotFound, "nothing to abort: %s is %s", nameOf(token.Subject), token.Outcome)
		case token.State == cancellation.Committed:
			refusals = append(refusals, &cancellation.CommittedError{Subject: token.Subject, Commit: token.Commit})
			continue
		case token.State == cancellation.Active:
			if !a.progress.dryRun {
				if token, err = a.tokens.Cancel(ctx, token.Subject.UID, cancellation.CauseRequested, a.reason); err != nil {
					refusals = append(refusals, err)
					continue
				}
			}
			a.progress.note(belay.Progress{Actions: []belay.Action{{Verb: "cancel", Object: token.Lease, Detail: "the token of " + nameOf(token.Subject)}}})
		}
		if !a.progress.dryRun {
			a.aborted = append(a.aborted, token)
		}
	}
	if a.onlyWatch = true; len(a.aborted) == 0 {
		return errors.Join(refusals...)
	}
	a.refused = errors.Join(refusals...)
	return nil
}

func (s *session) explainTokens(ctx context.Context, t target) (*explain.Tree, error) {
	tokens, err := s.tokensOf(ctx, t, "")
	if err != nil {
		return nil, err
	}
	tree := &explain.Tree{Object: tokens[0].Subject.Ref()}
	for _, token := range tokens {
		tree.Children = append(tree.Children, &explain.Tree{Object: token.Lease, Status: viewOf(token).status(), Blockers: waitsFor(token)})
	}
	return tree, nil
}

// waitsFor adds the participants that hold a cancelled token up in silence.
func waitsFor(token cancellation.Token) []belay.Blocker {
	if token.State != cancellation.Cancelled || token.Settled() || len(token.Blockers) > 0 {
		return token.Blockers
	}
	late := token.Late(math.MaxInt)
	return late[:min(len(late), 1)]
}

// nameOf spells a subject as the command line takes it.
func nameOf(subject cancellation.Subject) string {
	if _, operation := leases.SplitUID(subject.UID); operation != "" {
		return shortRef(subject.Ref()) + " (" + operation + ")"
	}
	return shortRef(subject.Ref())
}
