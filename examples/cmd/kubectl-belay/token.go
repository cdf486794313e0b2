package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/leases"
)

// factVM is the fact of a token that names the VM which its operation works on.
const factVM = "vm"

// tokenView is a token as --output prints it.
type tokenView struct {
	Subject cancellation.Subject `json:"subject"`
	Lease   belay.Ref            `json:"lease"`
	Parent  types.UID            `json:"parent,omitempty"`

	State cancellation.State     `json:"state"`
	Cause cancellation.CauseKind `json:"cause,omitempty"`
	// Reason and By are those of the cancel or the commit.
	Reason string `json:"reason,omitempty"`
	By     string `json:"by,omitempty"`

	Opened   time.Time `json:"opened"`
	Deadline time.Time `json:"deadline,omitzero"`
	// Expires is when an Active token runs out, unless it is renewed.
	Expires time.Time `json:"expires,omitzero"`

	Outcome  cancellation.Outcome `json:"outcome,omitempty"`
	Note     string               `json:"note,omitempty"`
	Blockers []belay.Blocker      `json:"blockers,omitempty"`
	Facts    map[string]string    `json:"facts,omitempty"`

	Participants []participantView `json:"participants,omitempty"`
}

type participantView struct {
	Name    string `json:"name"`
	Stage   int    `json:"stage"`
	Stopped bool   `json:"stopped"`
}

func viewOf(token cancellation.Token) tokenView {
	view := tokenView{
		Subject: token.Subject, Lease: token.Lease, Parent: token.Parent, State: token.State, Cause: token.Cause.Kind,
		Reason: cmp.Or(token.Cause.Reason, token.Commit.Reason), By: cmp.Or(token.Cause.By, token.Commit.By),
		Opened: token.Opened, Deadline: token.Deadline, Outcome: token.Outcome, Note: token.Note, Blockers: token.Blockers, Facts: token.Facts,
	}
	for _, p := range token.Participants {
		view.Participants = append(view.Participants, participantView{p.Name, p.Stage, p.Stopped})
	}
	if token.State == cancellation.Active {
		view.Expires = token.Renewed.Add(token.Window)
		if !token.Deadline.IsZero() && token.Deadline.Before(view.Expires) {
			view.Expires = token.Deadline
		}
	}
	return view
}

// status is a phrase such as `Cancelled by harvester: "wrong node", outcome Aborted`.
func (v tokenView) status() string {
	text := string(v.State)
	if v.By != "" {
		text += " by " + v.By
	}
	if reason := cmp.Or(v.Reason, string(v.Cause)); reason != "" {
		text += fmt.Sprintf(": %q", reason)
	}
	if v.Outcome != "" {
		text += ", outcome " + string(v.Outcome)
	}
	return text
}

// latestToken returns the token of the last object to have had the name. It has no
// state if there is none.
func (s *session) latestToken(ctx context.Context, subject belay.Ref) (cancellation.Token, error) {
	tokens, err := s.tokens.Find(ctx, subject)
	tokens = slices.DeleteFunc(tokens, func(token cancellation.Token) bool {
		_, operation := leases.SplitUID(token.Subject.UID)
		return operation != ""
	})
	if len(tokens) == 0 {
		return cancellation.Token{}, err
	}
	return tokens[len(tokens)-1], err
}
