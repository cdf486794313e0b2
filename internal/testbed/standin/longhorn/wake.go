package longhorn

import (
	"context"
	"slices"
	"time"

	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// controllers is how many work on each volume.
const controllers = 3

// backlog counts the calls of wake for a volume, and how many of them each
// controller has answered.
type backlog struct {
	asked    int
	answered [controllers]int
}

func (l *Longhorn) counted(controller int, reconcile standin.Reconcile) standin.Reconcile {
	return func(ctx context.Context, volume string) (time.Duration, error) {
		l.mu.Lock()
		asked := l.backlogs[volume].asked
		l.mu.Unlock()
		after, err := reconcile(ctx, volume)
		if after == 0 && err == nil {
			l.mu.Lock()
			b := l.backlogs[volume]
			b.answered[controller] = asked
			l.backlogs[volume] = b
			l.mu.Unlock()
			l.signal(idleSignal(volume))
		}
		return after, err
	}
}

func idleSignal(volume string) string { return "idle/" + volume }

// Settle waits until Longhorn has done all that it will do with the volume as
// things stand, and returns its state. It shows that Longhorn waits, with no
// need to sleep. It does not wait for Kubernetes.
func (l *Longhorn) Settle(ctx context.Context, volume string) (State, error) {
	if _, err := l.Read(ctx, volume); err != nil {
		return State{}, err
	}
	l.wake(volume)
	err := l.until(ctx, idleSignal(volume), func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		b := l.backlogs[volume]
		return slices.Min(b.answered[:]) == b.asked
	})
	return l.Cached(volume), err
}

// wake has every controller look at a volume.
func (l *Longhorn) wake(volume string) {
	l.mu.Lock()
	b := l.backlogs[volume]
	b.asked++
	l.backlogs[volume] = b
	l.mu.Unlock()
	for _, runner := range l.perVolume {
		runner.Add(volume)
	}
	l.signal(volume)
}

func (l *Longhorn) wakeAll() {
	for _, volume := range l.volumes.keys() {
		l.wake(volume)
	}
	for _, volume := range l.attachments.keys() {
		l.wake(volume)
	}
	l.wakeInstanceManagers()
	l.perNode.AddAll()
	l.provisioner.AddAll()
}

func (l *Longhorn) signal(key string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if signal, ok := l.signals[key]; ok {
		close(signal)
		delete(l.signals, key)
	}
}

// until waits for done, which is tried after each signal under the key.
func (l *Longhorn) until(ctx context.Context, key string, done func() bool) error {
	for {
		l.mu.Lock()
		signal, ok := l.signals[key]
		if !ok {
			signal = make(chan struct{})
			l.signals[key] = signal
		}
		l.mu.Unlock()
		if done() {
			return nil
		}
		select {
		case <-signal:
		case <-ctx.Done():
			return ctx.Err()
		case <-l.w.Context().Done():
			return l.w.Context().Err()
		}
	}
}
