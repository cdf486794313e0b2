package explain

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/storagefence"
)

// storageFenceCauses names the nodes that are back on a boot which was fenced at the storage.
func (s *snapshot) storageFenceCauses(nodes []*corev1.Node) (causes []cause) {
	for _, stored := range all(s, kube.ConfigMaps, s.opts.EvidenceNamespace, kube.Label(storagefence.Label, "true")) {
		fence, err := storagefence.Decode(stored)
		if blocker, unreadable := kube.BlockerFor(err); unreadable {
			causes = append(causes, causesOf(fault, blocker)...)
			continue
		}
		if i := slices.IndexFunc(nodes, func(node *corev1.Node) bool { return node.Name == fence.Node }); i >= 0 && kube.NodeReady(nodes[i]) && !fence.Ended(nodes[i]) {
			causes = append(causes, dated(readySince(nodes[i]), causesOf(fault, fence.RebootRequired()))...)
		}
	}
	return causes
}
