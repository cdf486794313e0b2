package longhorn

import (
	"context"
	"fmt"
	"slices"
	"time"

	"k8s.io/client-go/util/retry"
)

// CrashSourceMidMigration kills the source engine of a migrating volume, which
// from then on behaves as on Longhorn 1.5 and 1.6. It ends detached, with
// nodeID empty and both migration fields naming the target. Removing the
// target's ticket recovers it on the source. Removing the source's changes
// nothing until spec.migrationNodeID is cleared as well.
//
// Later versions clear both fields: for that, use CrashEngine.
func (l *Longhorn) CrashSourceMidMigration(ctx context.Context, volume string) error {
	s := l.Cached(volume)
	if s.Volume == nil || s.Volume.Spec.MigrationNodeID == "" || s.Volume.Status.CurrentMigrationNodeID == "" {
		return fmt.Errorf("volume %s is not migrating:\n%s", volume, s)
	}
	l.setQuirks(volume, func(q *quirks) { q.before17 = true })
	l.CrashEngine(volume, s.Volume.Spec.NodeID)
	return l.Await(ctx, volume, func(s State) bool {
		return s.Volume.Status.State == detached && s.Volume.Status.Robustness == unknown && len(s.Engines) == 1
	})
}

// InterruptEngineSwitch leaves a detached volume with currentMigrationNodeID set
// to the node and no engine that Longhorn can identify as current. It flaps
// between detaching and detached, and cannot attach, until that field is blanked
// through the status subresource.
func (l *Longhorn) InterruptEngineSwitch(ctx context.Context, volume, node string) error {
	l.setQuirks(volume, func(q *quirks) { q.lostEngine = true })
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		v, err := l.volumes.readOne(ctx, volume)
		if err != nil {
			return err
		}
		if v == nil || v.Status.State != detached {
			return fmt.Errorf("volume %s is not detached:\n%s", volume, l.Cached(volume))
		}
		status := v.Status
		status.CurrentMigrationNodeID = node
		_, err = l.volumes.setStatus(ctx, v, status)
		return err
	})
}

// flapBackoff is how much longer each pause between flaps is than the last. It is
// not scaled, and it adds up, so that even a slow repair gets to read and write.
const flapBackoff = 500 * time.Millisecond

func (l *Longhorn) flap(ctx context.Context, v *Volume) error {
	last := l.quirksOf(v.Name)
	if time.Now().Before(last.nextFlap) {
		return nil
	}
	pause := time.Duration(last.flaps+1) * flapBackoff
	l.setQuirks(v.Name, func(q *quirks) { q.flaps, q.nextFlap = last.flaps+1, time.Now().Add(pause) })
	time.AfterFunc(pause, func() { l.wake(v.Name) })
	status := v.Status
	if status.State = detaching; v.Status.State == detaching {
		status.State = detached
	}
	_, err := l.volumes.setStatus(ctx, v, status)
	return err
}

// AddSecondActiveEngine gives an attached, migratable volume another active
// engine, running on the node, and returns its name. The volume can then neither
// attach, detach nor migrate, until one of the two is deleted.
func (l *Longhorn) AddSecondActiveEngine(ctx context.Context, volume, node string) (string, error) {
	s := l.Cached(volume)
	if len(s.Engines) != 1 || s.Volume.Status.State != attached {
		return "", fmt.Errorf("volume %s is not attached through one engine:\n%s", volume, s)
	}
	spec := s.Engines[0].Spec
	spec.NodeID = node
	name := nextEngineName(s.Engines[0].Name)
	if _, err := l.engines.create(ctx, childOf(s.Volume, name, node), spec); err != nil {
		return "", err
	}
	return name, l.Await(ctx, volume, func(s State) bool {
		return slices.ContainsFunc(s.Engines, func(e *Engine) bool { return e.Name == name && e.Status.CurrentState == running })
	})
}
