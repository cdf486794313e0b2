package main

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testsupport/volumetest"
)

func TestUnreadTokensDoNotShowThatNoEarlierAbortIsLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := volumetest.Cluster{}.Client()
		client.PrependReactor("list", "leases", func(clienttesting.Action) (bool, runtime.Object, error) {
			return true, nil, errors.New("no answer")
		})
		s, _ := offlineSession()
		var err error
		if s.tokens, err = cancellation.NewManager(belay.Host{Client: client}, cancellation.Options{}); err != nil {
			t.Fatal(err)
		}
		a := &aborter{session: s, progress: follower{printer: &s.printer, timeout: time.Minute}}
		if err := a.finishEarlier(t.Context(), target{kindNode, types.NamespacedName{Name: "a"}}, true); err == nil {
			t.Error("the abort goes on")
		}
	})
}
