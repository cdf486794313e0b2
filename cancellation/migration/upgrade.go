package migration

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
)

// factAbortAsked records a call to Abort on a token that time had cancelled first.
const factAbortAsked = "abort-asked"

// upgrading reports whether the guest is leaving a node that Harvester is upgrading.
// Harvester shuts down a VM whose evacuation it sees fail, as an aborted one does, so
// the owner then sets no deadline and records no lapse.
func (s *snapshot) upgrading() bool { return s.nodes[s.facts.source].upgrading }

// spared reports whether the migration goes on although its token is cancelled. That
// takes a deadline from before the upgrade, or a limit that another program set on the
// token or on an ancestor: any manager records those, knowing nothing of nodes.
func (s *snapshot) spared(at guest.Place) bool {
	if !s.upgrading() || s.token.State != cancellation.Cancelled || s.ending() || at != guest.OnSource && at != guest.InFlight {
		return false
	}
	_, annotated := s.migration.Annotations[cancellation.AnnotationAbort]
	return !annotated && s.token.Facts[factAbortAsked] == "" && !asked(s.token) && !slices.ContainsFunc(s.ancestors, asked)
}

// asked reports whether someone wants this very token cancelled.
func asked(token cancellation.Token) bool {
	switch token.Cause.Kind {
	case "", cancellation.CauseLapsed, cancellation.CauseDeadline, cancellation.CauseParent:
		return !token.Deleted.IsZero()
	}
	return true
}

func (s *snapshot) sparedBlocker(why string) belay.Blocker {
	return belay.Blocker{
		Reason: ReasonSparedForUpgrade, Object: kube.Nodes.Ref("", s.facts.source),
		Message: fmt.Sprintf("Harvester is upgrading the node, so the migration is not aborted for this: %s.", why),
		Remedy:  "Let it finish, and mend whatever holds it up. You can still abort it, but Harvester may then shut the VM down.",
	}
}

// maxAncestors is the limit of the Lease format. It ends a cycle that was made by hand.
const maxAncestors = 8

// observeAncestors reads the tokens above a cancelled one, if it matters who asked.
func (p *pass) observeAncestors(ctx context.Context) error {
	p.ancestors = nil
	for token := p.token; p.spared(p.locate()) && token.Parent != "" && len(p.ancestors) < maxAncestors; {
		var err error
		token, err = p.tokens.Get(ctx, token.Parent)
		if err != nil && !errors.Is(err, cancellation.ErrNotFound) && !kube.IsInvalid(err) {
			return err
		}
		p.ancestors = append(p.ancestors, token)
	}
	return nil
}

// recordAbort makes the caller's abort count where the token's own cause does not.
func (p *pass) recordAbort(ctx context.Context) error {
	if p.abort.State == "" || !p.spared(p.locate()) {
		return nil
	}
	return p.owner().Update(ctx, cancellation.Change{Facts: map[string]string{factAbortAsked: "true"}})
}
