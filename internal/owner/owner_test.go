package owner_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/internal/owner"
)

func TestATokenOfAnotherNamespaceIsNotTaken(t *testing.T) {
	ctx, tokens := context.Background(), cancellationtest.New(t).Manager
	subject := cancellation.Subject{APIVersion: "v1", Kind: "Pod", Namespace: "theirs", Name: "p", UID: "u"}
	if _, err := tokens.Open(ctx, cancellation.Spec{Subject: subject}); err != nil {
		t.Fatal(err)
	}
	subject.Namespace = "ours"
	o := owner.Owner{Tokens: tokens, Subject: subject, Token: &cancellation.Token{}, Now: &time.Time{}}
	for call, err := range map[string]error{"Read": o.Read(ctx), "Open": o.Open(ctx, cancellation.Spec{})} {
		if !errors.Is(err, owner.ErrForeign) || o.Token.State != "" {
			t.Errorf("%s gave %v and %+v", call, err, o.Token)
		}
	}
}
