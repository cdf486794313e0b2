package wrangler

import (
	"cmp"
	"context"
	"os"
	"time"

	"github.com/sirupsen/logrus"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/apimachinery/pkg/util/wait"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

type runner interface{ Run(context.Context) error }

// runAll runs each until ctx ends, and again if it fails.
func runAll(ctx context.Context, runners ...runner) {
	var running wait.Group
	defer running.Wait()
	for _, r := range runners {
		running.Start(func() {
			wait.UntilWithContext(ctx, func(ctx context.Context) {
				if err := r.Run(ctx); err != nil {
					logrus.WithError(err).Error("A part of belay has stopped, and will start again")
				}
			}, 5*time.Second)
		})
	}
}

// election only saves work: two leaders at once do no harm. Unlike wrangler's, it does
// not end the process when it is lost.
type election struct{ *leaderelection.LeaderElector }

func newElection(config Config, workflows []runner) (runner, error) {
	client, err := coordinationv1.NewForConfig(config.RestConfig)
	if err != nil {
		return nil, err
	}
	host, _ := os.Hostname()
	elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Lock: &resourcelock.LeaseLock{
			Client: client, LockConfig: resourcelock.ResourceLockConfig{Identity: host + "_" + string(uuid.NewUUID())},
			LeaseMeta: metav1.ObjectMeta{Namespace: cmp.Or(config.Tokens.Namespace, "harvester-system"), Name: name},
		},
		LeaseDuration: 15 * time.Second, RenewDeadline: 10 * time.Second, RetryPeriod: 2 * time.Second, ReleaseOnCancel: true,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(ctx context.Context) { runAll(ctx, workflows...) },
			OnStoppedLeading: func() {},
		},
	})
	return election{elector}, err
}

func (e election) Run(ctx context.Context) error {
	e.LeaderElector.Run(ctx)
	return nil
}
