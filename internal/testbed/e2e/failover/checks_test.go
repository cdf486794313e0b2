package failover_test

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

var configMaps = corev1.SchemeGroupVersion.WithResource("configmaps")

func (r *rig) node() *corev1.Node {
	r.t.Helper()
	return must(r.Kube.CoreV1().Nodes().Get(r.ctx, r.victim, metav1.GetOptions{}))(r)
}

func isReady(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

func (r *rig) outOfService() bool {
	r.t.Helper()
	return slices.ContainsFunc(r.node().Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeOutOfService })
}

func (r *rig) evidence() *fencing.Evidence {
	r.t.Helper()
	return must(r.store.Evidence(r.ctx, r.victim))(r)
}

// running returns the node of the cell's one guest, if its disks are there alone.
func (r *rig) running() (string, error) {
	guests := r.Truth.Guests()
	if len(guests) != 1 {
		return "", fmt.Errorf("the guests are %v", guests)
	}
	node := guests[0].Node
	for _, disk := range r.disks {
		if err := r.lh.Cached(disk.Handle).RolledBack(node); err != nil {
			return "", fmt.Errorf("%w\n%s", err, r.lh.Cached(disk.Handle))
		}
	}
	for _, handle := range guests[0].Volumes {
		if served := r.Truth.Served(handle); !slices.Equal(served, []string{node}) {
			return "", fmt.Errorf("the guest runs on %s, and volume %s is served on %v", node, handle, served)
		}
	}
	return node, nil
}

func (r *rig) moved() error {
	node, err := r.running()
	if node == r.victim {
		return fmt.Errorf("the guest is still on %s", node)
	}
	return err
}

func (r *rig) awaitMoved() {
	r.t.Helper()
	r.Eventually("the guest to run elsewhere", r.moved)
}

// awaitVerified waits until a controller has noted that the failover is done.
func (r *rig) awaitVerified() {
	r.t.Helper()
	r.Await("the failover to be verified", isVerified)
}

func isVerified(e testbed.Entry) bool {
	var notes struct{ Verified bool }
	stored, ok := e.Object.(*corev1.ConfigMap)
	return ok && json.Unmarshal([]byte(stored.Data["failover"]), &notes) == nil && notes.Verified
}

// awaitBackInService waits until the victim is Ready, the guest runs somewhere,
// and nothing is left of the failover but settled tokens and what is known of the sources.
func (r *rig) awaitBackInService() {
	r.t.Helper()
	r.Eventually("the node to be back in service", func() error {
		if node := r.node(); !r.Connected(r.victim) || !isReady(node) || r.outOfService() {
			return fmt.Errorf("it has the taints %v and the conditions %v", node.Spec.Taints, node.Status.Conditions)
		}
		stored := must(r.Kube.CoreV1().ConfigMaps(r.EvidenceNamespace).List(r.ctx, metav1.ListOptions{}))(r)
		for _, left := range stored.Items {
			if !strings.HasPrefix(left.Name, "power-sources.") {
				return fmt.Errorf("ConfigMap %s remains: %v", left.Name, left.Data)
			}
		}
		for _, token := range must(r.tokens.List(r.ctx))(r) {
			if !token.Settled() {
				return fmt.Errorf("token %s is unsettled", token.Lease)
			}
		}
		_, err := r.running()
		return err
	})
}

// token waits for the victim's latest token to be as wanted.
func (r *rig) token(what string, holds func(cancellation.Token) bool) (token cancellation.Token) {
	r.t.Helper()
	r.Eventually("a token that "+what, func() error {
		tokens := must(r.tokens.Find(r.ctx, belay.Ref{Kind: "Node", Name: r.victim}))(r)
		if len(tokens) == 0 || !holds(tokens[len(tokens)-1]) {
			return fmt.Errorf("the tokens are %+v", tokens)
		}
		token = tokens[len(tokens)-1]
		return nil
	})
	return token
}

func blockedBy(reason belay.Reason) func(cancellation.Token) bool {
	return func(token cancellation.Token) bool {
		return slices.ContainsFunc(token.Blockers, func(b belay.Blocker) bool { return b.Reason == reason && b.Remedy != "" })
	}
}

// change returns the first change to an object that reads like this.
func (r *rig) change(resource schema.GroupVersionResource, name, text string) testbed.Entry {
	r.t.Helper()
	return r.Await(name+" to show "+text, func(e testbed.Entry) bool {
		return e.Is(resource, name) && strings.Contains(strings.Join(e.Changes(), " "), text)
	})
}

func (r *rig) expectOrder(entries ...testbed.Entry) {
	r.t.Helper()
	if !slices.IsSortedFunc(entries, func(a, b testbed.Entry) int { return cmp.Compare(a.Revision, b.Revision) }) {
		r.t.Errorf("these did not happen in this order: %v", entries)
	}
}

func (r *rig) writes(match func(testbed.Write) bool) []testbed.Write {
	return slices.DeleteFunc(r.Writes(), func(w testbed.Write) bool { return !match(w) })
}

func (r *rig) expectNo(what string, match func(testbed.Write) bool) {
	r.t.Helper()
	if found := r.writes(match); len(found) > 0 {
		r.t.Errorf("want no %s; got %v", what, found)
	}
}

func (r *rig) isEvidence(w testbed.Write) bool {
	return w.Is("create", configMaps) && w.Name == r.victim
}

func says(w testbed.Write, text string) bool { return bytes.Contains(w.Body, []byte(text)) }

func isTaint(w testbed.Write) bool { return w.Resource == standin.Nodes && says(w, `"value":"belay"`) }

// isForce reports whether the write takes evidence.
func isForce(w testbed.Write) bool {
	return isTaint(w) || w.Resource == standin.Nodes && (w.Subresource == "status" || says(w, "heartbeat")) ||
		w.Resource == standin.Pods || w.Resource == standin.VolumeAttachments
}

func (r *rig) expectNothingReleased() {
	r.t.Helper()
	r.expectNo("release", func(w testbed.Write) bool { return isForce(w) || r.isEvidence(w) })
}

func (r *rig) expectNoReset() {
	r.t.Helper()
	for node, b := range r.bmcs {
		if resets := b.Resets(); len(resets) > 0 {
			r.t.Errorf("the BMC of %s was sent %v", node, resets)
		}
	}
}

func expectText(r *rig, text, part string) {
	r.t.Helper()
	if !strings.Contains(text, part) {
		r.t.Errorf("%q does not say %q", text, part)
	}
}
