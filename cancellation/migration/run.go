package migration

import (
	"context"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/lru"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/loop"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// Run steps every migration until ctx ends. The token manager must be running
// too. It fails only at the start, if the tokens cannot be read.
func (c *Controller) Run(ctx context.Context) error {
	if err := c.tokens.WaitForSync(ctx); err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	r := runner{Controller: c, live: loop.New[types.NamespacedName](c.client), past: loop.New[trace](c.client), names: lru.New(remembered)}
	defer c.subscribe(func(uid types.UID, key types.NamespacedName) {
		r.names.Add(uid, key)
		r.live.Enqueue(key)
	})()
	if c.plays(Owner) {
		namespace := c.opts.Namespace
		r.live.Watch(ctx, loop.Source{Resource: kubevirt.Migrations.GVR, Namespace: namespace}, r.sawMigration)
		r.live.Watch(ctx, loop.Source{Resource: kubevirt.VMIs.GVR, Namespace: namespace}, r.sawVMI)
		r.live.Watch(ctx, loop.Source{Resource: kube.Pods.GVR, Namespace: namespace, LabelSelector: kubevirt.LabelMigrationUID}, r.sawPod)
	}
	pastDone := make(chan struct{})
	go func() {
		defer close(pastDone)
		r.past.Run(ctx, 1, r.examine)
	}()
	r.live.Run(ctx, c.opts.Workers, c.Step)
	<-pastDone
	return nil
}

// Subscribe is for a host with a queue of its own. It calls enqueue with the key for
// Step of each migration whose token is unsettled, and again whenever a token
// changes. The callback must not block.
func (c *Controller) Subscribe(enqueue func(types.NamespacedName)) (unsubscribe func()) {
	return c.subscribe(func(_ types.UID, key types.NamespacedName) { enqueue(key) })
}

func (c *Controller) subscribe(changed func(types.UID, types.NamespacedName)) (unsubscribe func()) {
	return c.tokens.Subscribe(func(token cancellation.Token) {
		if s := token.Subject; s.Kind == kubevirt.Migrations.Kind && (c.opts.Namespace == "" || s.Namespace == c.opts.Namespace) {
			changed(s.UID, types.NamespacedName{Namespace: s.Namespace, Name: s.Name})
		}
	})
}

// runner keeps two queues, so that the many finished migrations that a cluster
// has traces of at start never delay an abort.
type runner struct {
	*Controller
	live *loop.Loop[types.NamespacedName]
	past *loop.Loop[trace]
	// names holds the keys of the migrations with a token, by UID.
	names *lru.Cache
}

// trace is the key of a migration, or of its VMI, that has no token.
type trace struct {
	Key types.NamespacedName
	VMI bool
}

// examine opens a token if one is needed, and so hands over to the live queue.
func (r *runner) examine(ctx context.Context, t trace) (belay.Progress, error) {
	step := r.Step
	if t.VMI {
		step = r.StepVMI
	}
	_, err := step(ctx, t.Key)
	return belay.Progress{Done: true}, err
}

func (r *runner) sawMigration(obj *unstructured.Unstructured) {
	key := types.NamespacedName{Namespace: obj.GetNamespace(), Name: obj.GetName()}
	if migration, err := kubevirt.Migrations.Decode(obj); err == nil && migration.Final() {
		r.sawTrace(obj.GetUID(), trace{Key: key})
	} else {
		r.names.Add(obj.GetUID(), key)
		r.live.Enqueue(key)
	}
}

func (r *runner) sawVMI(obj *unstructured.Unstructured) {
	uid, _, _ := unstructured.NestedString(obj.Object, "status", "migrationState", "migrationUid")
	r.sawTrace(types.UID(uid), trace{Key: types.NamespacedName{Namespace: obj.GetNamespace(), Name: obj.GetName()}, VMI: true})
}

func (r *runner) sawPod(obj *unstructured.Unstructured) {
	if migration := name(obj.GetAnnotations()[kubevirt.AnnotationMigrationName]); migration != "" {
		uid := types.UID(obj.GetLabels()[kubevirt.LabelMigrationUID])
		r.sawTrace(uid, trace{Key: types.NamespacedName{Namespace: obj.GetNamespace(), Name: migration}})
	}
}

func (r *runner) sawTrace(uid types.UID, t trace) {
	if _, finished := r.finished.Get(uid); finished || uid == "" {
		return
	}
	if known, ok := r.names.Get(uid); ok && r.tokens.Check(uid) != cancellation.Absent {
		key, _ := known.(types.NamespacedName)
		r.live.Enqueue(key)
	} else {
		r.past.Enqueue(t)
	}
}
