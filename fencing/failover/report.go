package failover

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/kube"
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
}

func (c *Controller) announce(ctx context.Context, node *corev1.Node, w write) {
	c.client.Logger(ctx).Info("Acted", "action", w.action().String())
	reason, ok := eventReasons[w.verb]
	switch {
	case !ok || c.client.Events == nil:
	case w.pod != nil:
		c.client.Events.Event(kube.Pods.Reference(w.pod), corev1.EventTypeWarning, reason, w.action().String())
	case node != nil:
		c.client.Events.Event(kube.Nodes.Reference(node), corev1.EventTypeNormal, reason, w.action().String())
	}
}

// warnIfWrong tells of evidence that a node has outlived without a reboot.
func (c *Controller) warnIfWrong(ctx context.Context, node *corev1.Node, void *fencing.Evidence) {
	if void == nil || void.BootID == "" || void.BootID != node.Status.NodeInfo.BootID {
		return
	}
	message := fmt.Sprintf("The evidence that %s was wrong: it is back with the same boot ID. Correct that source, and check any disk that was released.", void)
	c.client.Logger(ctx).Error(nil, message)
	if c.client.Events != nil {
		c.client.Events.Event(kube.Nodes.Reference(node), corev1.EventTypeWarning, "EvidenceWasWrong", message)
	}
}

// warn logs a blocker, and leaves an Event on the node unless that was deleted.
func (c *Controller) warn(ctx context.Context, s snapshot, message string, blocker belay.Blocker) {
	c.client.Logger(ctx).Info(message, "node", s.name, "blocker", blocker.String(), "remedy", blocker.Remedy)
	if c.client.Events != nil && s.node != nil {
		c.client.Events.Event(kube.Nodes.Reference(s.node), corev1.EventTypeWarning, string(blocker.Reason), blocker.Condition().Message)
	}
}

// report tells of each kind of blocker when it appears, and keeps the list in
// the token for people to read.
func (c *Controller) report(ctx context.Context, s snapshot, progress belay.Progress) {
	// The waits of a release that is going well are not news.
	if s.evidence != nil && s.fencedFor < evictionWait && progress.RequeueAfter < lockRenewal/10 {
		return
	}
	var news []belay.Blocker
	c.memory.edit(s.name, func(r *recollection) {
		var reasons []belay.Reason
		for _, blocker := range progress.Blockers {
			if !slices.Contains(r.reported, blocker.Reason) && !slices.Contains(reasons, blocker.Reason) {
				news = append(news, blocker)
			}
			reasons = with(reasons, blocker.Reason)
		}
		r.reported = reasons
	})
	for _, blocker := range news {
		c.warn(ctx, s, "Failover is blocked", blocker)
	}
	if s.journal.Token == "" {
		return
	}
	change := cancellation.Change{
		Renew:  s.token != nil && s.now.Sub(s.token.Renewed) > s.token.Window/3,
		Report: &cancellation.Report{Participant: cancellation.Participant{Name: "failover"}, Blockers: progress.Blockers},
	}
	if _, err := c.tokens.Update(ctx, s.journal.Token, change); err != nil {
		c.client.Logger(ctx).V(1).Info("Cannot report to the token", "node", s.name, "error", err.Error())
	}
}
