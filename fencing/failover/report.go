package failover

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/owner"
)

// eventReasons are the writes that leave an Event.
var eventReasons = map[verb]string{
	powerOff:       "PowerOffRequested",
	powerOn:        "PowerOnRequested",
	recordEvidence: "NodeFenced",
	addTaint:       "OutOfService",
	removeTaint:    "BackInService",
	deleteNode:     "NodeDeleted",
	forceDeletePod: "ForceDeleted",

	beginFence:         "StorageFenceBegun",
	releaseFencedPod:   "ForceDeleted",
	removeStorageTaint: "BackInService",
}

func (c *Controller) announce(node *corev1.Node, w write) {
	switch reason, ok := eventReasons[w.verb]; {
	case ok && w.pod != nil:
		c.client.Event(kube.Pods.Reference(w.pod), corev1.EventTypeWarning, reason, w.action().String())
	case ok && node != nil:
		c.client.Event(kube.Nodes.Reference(node), corev1.EventTypeNormal, reason, w.action().String())
	}
}

// warnIfWrong tells of evidence that a node has outlived without a reboot.
func (c *Controller) warnIfWrong(ctx context.Context, node *corev1.Node, void *evidence.Record) {
	if void == nil || void.BootID == "" || void.BootID != node.Status.NodeInfo.BootID {
		return
	}
	message := fmt.Sprintf("The evidence that node %s is %s (%s, by %s) was wrong: it is back with the same boot ID. Correct that source, and check any disk that was released.",
		void.Node, void.State, void.Strength, void.Method)
	c.client.Logger(ctx).Error(nil, message)
	c.client.Event(kube.Nodes.Reference(node), corev1.EventTypeWarning, "EvidenceWasWrong", message)
}

// warn logs a blocker, and leaves an Event on the node unless that was deleted.
func (c *Controller) warn(ctx context.Context, s snapshot, message string, blocker belay.Blocker) {
	c.client.Logger(ctx).Info(message, "node", s.name, "blocker", blocker.String(), "remedy", blocker.Remedy)
	if s.node != nil {
		c.client.Event(kube.Nodes.Reference(s.node), corev1.EventTypeWarning, string(blocker.Reason), blocker.Condition().Message)
	}
}

// report tells of each kind of blocker when it appears, and keeps the list in
// the token for people to read.
func (c *Controller) report(ctx context.Context, s snapshot, progress belay.Progress) {
	// The waits of a release that is going well are not news.
	if s.evidence != nil && s.fencedFor < evictionWait && progress.RequeueAfter < lockRenewal/10 {
		return
	}
	for _, blocker := range c.news.Of(s.name, progress.Blockers) {
		c.warn(ctx, s, "Failover is blocked", blocker)
	}
	if s.journal.Token == "" {
		return
	}
	change := cancellation.Change{
		Renew:  s.token != nil && owner.RenewalDue(*s.token, s.now),
		Report: &cancellation.Report{Participant: cancellation.Participant{Name: "failover"}, Blockers: progress.Blockers},
	}
	if _, err := c.tokens.Update(ctx, s.journal.Token, change); err != nil {
		c.client.Logger(ctx).V(1).Info("Cannot report to the token", "node", s.name, "error", err.Error())
	}
}
