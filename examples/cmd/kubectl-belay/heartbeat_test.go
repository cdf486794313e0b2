package main

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic/fake"

	"github.com/belay-k8s/belay/examples/internal/fencingconfig"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/testsupport/volumetest"
)

func TestAHeartbeatThatWasNeverWatchedHidesNoEvidence(t *testing.T) {
	for command, fenced := range map[string]func(context.Context, *session, *strings.Builder) (bool, error){
		"fence": func(ctx context.Context, s *session, out *strings.Builder) (bool, error) {
			err := (&fencer{session: s}).run(ctx, []string{"a"})
			return strings.Contains(out.String(), "node/a: fenced: "), err
		},
		"the others": func(ctx context.Context, s *session, _ *strings.Builder) (bool, error) {
			found, err := optionalEvidence{s}.Evidence(ctx, "a")
			return found != nil, err
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			s, out := offlineSession()
			node := volumetest.Object("v1", "Node", "", "a", volumetest.Fields{})
			node.SetUID("a")
			s.host.Client, s.evidenceNamespace = fake.NewSimpleDynamicClient(runtime.NewScheme(), node), "evidence"
			s.fencing.Heartbeat = &fencingconfig.Heartbeat{Directory: t.TempDir()}
			var err error
			if s.store, s.heartbeats, err = s.fencing.Store(s.host, s.evidenceNamespace); err != nil {
				t.Fatal(err)
			}
			if _, err := s.store.Attest(t.Context(), "a", fencing.Attestation{Reason: "it is off"}); err != nil {
				t.Fatal(err)
			}
			go func() { _ = s.heartbeats.Run(t.Context()) }()
			if is, err := fenced(t.Context(), s, out); !is || err != nil {
				t.Errorf("to %s, the node is not fenced: %v\n%s", command, err, out)
			}
		})
	}
}
