package migration

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/lru"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/engine"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/owner"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// Run steps every migration until ctx ends. The token manager must be running
// too. It fails only at the start, if the tokens cannot be read.
func (c *Controller) Run(ctx context.Context) error {
	return owner.Run(ctx, c.tokens, func() {
		namespace := c.opts.Namespace
		r := runner{
			Controller: c, names: lru.New(remembered),
			live: engine.NewLoop[types.NamespacedName](ctx, c.client, namespace), past: engine.NewLoop[untrackedKey](ctx, c.client, namespace),
		}
		r.past.Patient = true
		defer owner.Subscribe(c.tokens, kubevirt.Migrations.Kind, namespace, func(key types.NamespacedName, token cancellation.Token) {
			r.names.Add(token.Subject.UID, key)
			r.live.Enqueue(key)
			if token.Outcome == cancellation.Lost {
				r.sweep() // A bar that went with its VMI has left its hold.
			}
		})()
		r.sweep()
		if c.plays(Owner) {
			engine.Watch(r.live, kubevirt.Migrations, namespace, r.sawMigration)
			engine.Watch(r.live, kubevirt.VMIs, namespace, r.sawVMI)
			engine.Watch(r.live, kube.Pods, namespace, r.sawPod)
		}
		var running wait.Group
		running.Start(func() { r.past.Run(ctx, 1, r.openIfNeeded) })
		r.live.Run(ctx, c.opts.Workers, c.Step)
		running.Wait()
	})
}

// Subscribe is for a host with a queue of its own. It calls enqueue with the key for
// Step of each migration whose token is unsettled, and again whenever a token
// changes. The callback must not block.
func (c *Controller) Subscribe(enqueue func(types.NamespacedName)) (unsubscribe func()) {
	return owner.Subscribe(c.tokens, kubevirt.Migrations.Kind, c.opts.Namespace, func(key types.NamespacedName, _ cancellation.Token) { enqueue(key) })
}

// runner keeps two queues, so that the many finished migrations that a cluster
// has traces of at start never delay an abort.
type runner struct {
	*Controller
	live *engine.Loop[types.NamespacedName]
	past *engine.Loop[untrackedKey]
	// names holds the keys of the migrations with a token, by UID.
	names *lru.Cache
}

// untrackedKey is the key of a migration, or of its VMI, that has no token.
type untrackedKey struct {
	Key types.NamespacedName
	VMI bool
}

// strayHolds stands for what any abort has left on the bar's policy.
var strayHolds untrackedKey

// pinPoll is how long a deletion of the bar's policy may wait for belay to notice it.
const pinPoll = time.Minute

func (r *runner) sweep() {
	if r.plays(Compute) {
		r.past.Enqueue(strayHolds)
	}
}

// openIfNeeded opens a token if one is needed, and so hands over to the live queue.
func (r *runner) openIfNeeded(ctx context.Context, t untrackedKey) (belay.Progress, error) {
	if t == strayHolds {
		return engine.Result(belay.Progress{RequeueAfter: pinPoll}, r.sweepHolds(ctx))
	}
	step := r.Step
	if t.VMI {
		step = r.StepVMI
	}
	progress, err := step(ctx, t.Key)
	if progress.RequeueAfter > engine.Soon && len(progress.Blockers) == 0 {
		progress = belay.Progress{Done: true} // It has its token.
	}
	return progress, err
}

func (r *runner) sawMigration(migration *kubevirt.Migration) {
	if key := kube.Key(migration); migration.Final() {
		r.sawUntracked(migration.UID, untrackedKey{Key: key})
	} else {
		r.names.Add(migration.UID, key)
		r.live.Enqueue(key)
	}
}

func (r *runner) sawVMI(vmi *kubevirt.VMI) {
	if state := vmi.Status.MigrationState; state != nil {
		r.sawUntracked(state.MigrationUID, untrackedKey{Key: kube.Key(vmi), VMI: true})
	}
}

func (r *runner) sawPod(pod *corev1.Pod) {
	if migration := pod.Annotations[kubevirt.AnnotationMigrationName]; migration != "" && name(migration) != "" {
		r.sawUntracked(kubevirt.MigrationOf(pod), untrackedKey{Key: types.NamespacedName{Namespace: pod.Namespace, Name: migration}})
	}
}

func (r *runner) sawUntracked(uid types.UID, t untrackedKey) {
	if finishedIn, _ := r.finished.Get(uid); finishedIn == t.Key.Namespace || uid == "" {
		return
	}
	if known, ok := r.names.Get(uid); ok && r.tokens.Check(uid) != cancellation.Absent {
		key, _ := known.(types.NamespacedName)
		r.live.Enqueue(key)
	} else {
		r.past.Enqueue(t)
	}
}
