package soak_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/testbed/standin/backups"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/volume"
	"github.com/belay-k8s/belay/volume/explain"
)

func (w *world) explainer(after time.Duration) *explain.Explainer {
	host := w.Host("explain", "backup-reader", "evidence-reader")
	e, err := explain.New(host, explain.Options{After: after, Tokens: w.tokens, EvidenceNamespace: w.EvidenceNamespace})
	w.Must(err)
	return e
}

// watchStatus fails the test at any finding, until it is stopped. Every fault that a round
// draws ends in seconds, and only an orphaned ticket is a finding at once.
func (w *world) watchStatus(t *testing.T, after time.Duration) (stop func()) {
	e := w.explainer(after)
	ctx, cancel := context.WithCancel(w.Context())
	var watching sync.WaitGroup
	watching.Go(func() {
		reported := map[belay.Blocker]bool{}
		for pause(ctx, 250*time.Millisecond) == nil {
			status, err := e.Status(ctx, "")
			if err != nil {
				if ctx.Err() == nil {
					t.Errorf("status: %v", err)
				}
				return
			}
			w.counts.add("status: read while healthy")
			for _, f := range status.Findings {
				if _, injected := w.saboteur.orphaned.Load(f.Object.Name); injected && f.Reason == volume.ReasonOrphaned {
					w.counts.add("status: found an orphaned ticket")
				} else if !reported[f.Blocker] {
					reported[f.Blocker] = true
					t.Errorf("a healthy cluster has the finding %+v", f)
				}
			}
		}
	})
	stop = func() { cancel(); watching.Wait() }
	t.Cleanup(stop)
	return stop
}

// drainAmidBackups empties a node as kubectl does, while every VM is backed up.
func (w *world) drainAmidBackups(harvester *backups.Controllers) {
	// The first node has every replica, so it could not be drained.
	ctx, node := w.Context(), w.Nodes[1]
	if !slices.ContainsFunc(w.guests, func(g *guest) bool { return g.RunsOn() == node }) {
		node = w.Nodes[2]
	}
	finish := harvester.Hold(backups.FinishUpload)
	for _, g := range w.guests {
		_, err := harvester.Backup(ctx, "of-"+g.Name, g.Name)
		w.Must(err)
	}
	_, err := w.Kubectl("cordon", node)
	w.Must(err)
	for _, g := range w.guests {
		if g.RunsOn() == node {
			w.counts.add("status: a VM evacuated amid backups")
			w.Must(g.Evict(ctx))
		}
	}
	for _, g := range w.guests {
		w.Within(patience, g.Name+" to leave", func() error {
			if g.RunsOn() == node {
				return errors.New("it has not")
			}
			return nil
		})
	}
	finish()
	for _, g := range w.guests {
		w.Within(patience, "the backup of "+g.Name, func() error {
			b, err := w.Dynamic.Resource(backups.Backups).Namespace(w.Namespace).Get(ctx, "of-"+g.Name, metav1.GetOptions{})
			if err != nil {
				return err
			}
			if ready, _, _ := unstructured.NestedBool(b.Object, "status", "readyToUse"); !ready {
				return errors.New("it is not ready")
			}
			return w.atRest(g, g.RunsOn())
		})
	}
	_, err = w.Kubectl("uncordon", node)
	w.Must(err)
}

// findStalls injects each stall in turn. It must be found, and be gone once it is cured.
func (w *world) findStalls(harvester *backups.Controllers) {
	ctx, e, g := w.Context(), w.explainer(time.Second), w.guests[0]
	migrate := func(name string) string {
		w.Must(persist(ctx, "a migration", func() error { _, err := g.Migrate(ctx, kubevirt.MigrateOptions{Name: name}); return err }))
		return name
	}
	heldAt := func(point kubevirt.Point) func(string) (string, func()) {
		return func(name string) (string, func()) {
			release := g.Hold(point)
			return migrate(name), release
		}
	}
	backUp := func(name string, cure func()) (string, func()) {
		_, err := harvester.Backup(ctx, name, g.Name)
		w.Must(err)
		return name, cure
	}
	for i, stall := range []struct {
		what   string
		reason belay.Reason
		begin  func(name string) (subject string, cure func())
	}{
		{"a migration stays queued", explain.ReasonNoProgress, heldAt(kubevirt.Queued)},
		{"a target fits no node", explain.ReasonUnschedulable, heldAt(kubevirt.TargetUnschedulable)},
		{"a target never starts", explain.ReasonNoProgress, heldAt(kubevirt.TargetPending)},
		{"a target opens no ports", explain.ReasonNoProgress, heldAt(kubevirt.BeforePorts)},
		{"a transfer never begins", explain.ReasonNoProgress, heldAt(kubevirt.BeforeTransfer)},
		{"Longhorn's managers are down", longhorn.ReasonManagerDown, func(name string) (string, func()) {
			w.Must(w.lh.StopManagers(ctx))
			return migrate(name), func() { w.Must(w.lh.StartManagers(ctx)) }
		}},
		{"a backup gets no snapshot", explain.ReasonNoProgress, func(name string) (string, func()) { return backUp(name, harvester.Hold(backups.CreateSnapshot)) }},
		{"a backup is never marked ready", explain.ReasonNoProgress, func(name string) (string, func()) { return backUp(name, harvester.Hold(backups.FinishBackup)) }},
		{"a node dies", belay.ReasonFencingRequired, func(string) (string, func()) {
			w.Machine(g.RunsOn()).CutOff()
			w.MarkUnknown(g.RunsOn())
			return g.Name, nil
		}},
	} {
		subject, cure := stall.begin(fmt.Sprint("stall-", i))
		w.awaitStatus(e, stall.what, func(found []explain.Finding) bool {
			return slices.ContainsFunc(found, func(f explain.Finding) bool {
				return f.Reason == stall.reason && slices.ContainsFunc(append(f.HoldsUp, f.Object), func(ref belay.Ref) bool { return ref.Name == subject })
			})
		})
		if w.counts.add("status: found that " + stall.what); cure == nil {
			continue
		}
		w.Must(ignoreGone(w.Dynamic.Resource(kubevirt.VMIMs).Namespace(w.Namespace).Delete(ctx, subject, metav1.DeleteOptions{})))
		cure()
		w.AwaitGone(kubevirt.VMIMs, w.Namespace, subject)
		w.Within(patience, "the VM to be at rest", func() error { return w.atRest(g, g.RunsOn()) })
		w.awaitStatus(e, "no finding after "+stall.what, func(found []explain.Finding) bool { return len(found) == 0 })
	}
}

func (w *world) awaitStatus(e *explain.Explainer, what string, holds func([]explain.Finding) bool) {
	w.Within(time.Minute, "the status to show: "+what, func() error {
		status, err := e.Status(w.Context(), "")
		if err == nil && !holds(status.Findings) {
			err = fmt.Errorf("it has %+v", status.Findings)
		}
		return err
	})
}
