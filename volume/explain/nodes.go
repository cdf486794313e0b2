package explain

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/powersource"
)

// Evidence implements fencing.Reader. A node whose evidence cannot be read is not fenced.
func (s *snapshot) Evidence(ctx context.Context, node string) (*fencing.Evidence, error) {
	found, asked := s.fenced[node]
	if !asked && s.opts.Evidence != nil {
		var err error
		if found, err = s.opts.Evidence.Evidence(ctx, node); !errors.Is(err, evidence.ErrUnreadable) {
			s.known(err)
		}
		s.fenced[node] = found
	}
	return found, nil
}

func (s *snapshot) evidence(node string) *fencing.Evidence {
	evidence, _ := s.Evidence(s.ctx, node)
	return evidence
}

func readySince(node *corev1.Node) time.Time {
	for _, c := range node.Status.Conditions {
		if c.Type == corev1.NodeReady {
			return c.LastTransitionTime.Time
		}
	}
	return time.Time{}
}

// nodeCauses returns nothing unless the node is known to be down. Everything that it
// holds up gets the same cause.
func (s *snapshot) nodeCauses(name string) []cause {
	node, known := get(s, kube.Nodes, "", name)
	if name == "" || !known || kube.NodeReady(node) {
		return nil
	}
	ref, attest, since := kube.Nodes.Ref("", name), "--attest --node-deleted", time.Time{}
	if node != nil {
		attest, since = "--attest", readySince(node)
	}
	if s.evidence(name) != nil {
		return dated(since, because(nodeDown, ReasonNotFailedOver, ref, "The node is fenced, and still holds pods or volumes.",
			fmt.Sprintf("Run `kubectl belay fence %s --failover`.", name)))
	}
	return dated(since, because(nodeDown, belay.ReasonFencingRequired, ref,
		fmt.Sprintf("The node is %s, and nothing shows that its workloads have stopped.", nodeStatus(node)),
		fmt.Sprintf("Bring the node back. Or power it off, and run `kubectl belay fence %s %s --reason TEXT --failover`.", name, attest)))
}

// idleNodeCauses is for a node that holds nothing up. One that is cordoned is down on purpose.
func idleNodeCauses(node *corev1.Node) []cause {
	if kube.NodeReady(node) || node.Spec.Unschedulable {
		return nil
	}
	return dated(readySince(node), because(waiting, reasonNodeNotReady, kube.Nodes.RefTo(node),
		"The node is not Ready. No VM or volume that can be seen waits for it.", "Check its power, network and kubelet."))
}

// fencerCauses also counts the Ready nodes whose power-off nobody would believe. Such a
// node is a finding only if it is meant to have a fencer.
func (s *snapshot) fencerCauses(nodes []*corev1.Node) (causes []cause, untrusted *int) {
	stored, known := list(s, kube.ConfigMaps, s.opts.EvidenceNamespace, kube.Label(powersource.Label, "true"))
	if !known {
		return nil, nil
	}
	records := map[string]*powersource.Record{}
	for _, object := range stored {
		if record, err := powersource.Decode(object); err == nil {
			records[record.Node] = &record
		}
	}
	untrusted = new(int)
	for _, node := range nodes {
		ref, record, trusted, caught := kube.Nodes.RefTo(node), records[node.Name], false, false
		if record != nil {
			for _, name := range sets.List(sets.KeySet(record.Sources)) {
				source := record.Sources[name]
				trusted = trusted || source.Distrust == "" && source.ReadOn != "" && source.ReadOff == "" && record.BootID == node.Status.NodeInfo.BootID
				if source.Distrust != "" {
					caught = true
					causes = append(causes, because(fault, reasonDistrusted, ref, fmt.Sprintf("Fencer %s is distrusted: %s.", name, source.Distrust),
						fmt.Sprintf("Correct the fencer, and run `kubectl belay fence %s --clear-distrust`.", node.Name))...)
				}
			}
		}
		if trusted || !kube.NodeReady(node) {
			continue
		}
		*untrusted++
		if !caught && (record != nil || slices.Contains(s.opts.NodesWithFencers, node.Name)) {
			causes = append(causes, dated(readySince(node), because(waiting, reasonUnverified, ref,
				"No fencer has read it as on during this boot, so none would be believed if it died.",
				fmt.Sprintf("Check that the failover role runs, and read the node's Events: `kubectl events --for node/%s`.", node.Name)))...)
		}
	}
	return causes, untrusted
}
