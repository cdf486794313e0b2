package failover

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"

	"github.com/belay-k8s/belay/internal/evidenceformat"
	"github.com/belay-k8s/belay/internal/kube"
)

// Beliefs have a ConfigMap of their own beside the evidence, which earlier
// releases pass over.
const (
	labelBeliefs   = "fencing.harvesterhci.io/power-sources"
	beliefsVersion = "1"
)

func beliefsName(node string) string { return evidenceformat.Shorten("power-sources." + node) }

// Source is what the cluster knows of one fencer's readings of a node.
type Source struct {
	// Fencer is the fencer's name.
	Fencer string
	// ReadOn means that it read on during the node's present boot, and that neither
	// the node nor another fencer has contradicted it since.
	ReadOn bool
	// Distrust says how it was caught wrong, if it was. Then it is neither believed
	// nor asked to power the node off, until [Controller.ClearDistrust].
	Distrust string
}

// Sources returns what any Controller has learned of a node's power sources,
// ordered by name. It reads no power.
func (c *Controller) Sources(ctx context.Context, node string) ([]Source, error) {
	target, err := c.store.Target(ctx, node)
	if err != nil {
		return nil, err
	}
	_, known, err := c.readBeliefs(ctx, node)
	if err != nil {
		return nil, err
	}
	if target != nil {
		known = known.during(target.Node.Status.NodeInfo.BootID)
	}
	var sources []Source
	for name, source := range known.Sources {
		readOn := target != nil && source.ReadOn != "" && !source.outlived(target.Renewed)
		sources = append(sources, Source{Fencer: name, ReadOn: readOn, Distrust: source.Distrust})
	}
	slices.SortFunc(sources, func(a, b Source) int { return strings.Compare(a.Fencer, b.Fencer) })
	return sources, nil
}

// ClearDistrust is a person's word that a node's distrusted sources have been
// corrected. Each is believed again once it has read on.
func (c *Controller) ClearDistrust(ctx context.Context, node string) error {
	return retry.OnError(retry.DefaultRetry, kube.IsStale, func() error {
		stored, known, err := c.readBeliefs(ctx, node)
		if stored == nil || err != nil {
			return err
		}
		for name, source := range known.Sources {
			if source.Distrust != "" {
				known = known.with(name, belief{})
			}
		}
		return c.writeBeliefs(ctx, stored, known, nil)
	})
}

// readBeliefs returns the ConfigMap, if there is one, even when it cannot be decoded.
func (c *Controller) readBeliefs(ctx context.Context, node string) (*corev1.ConfigMap, beliefs, error) {
	known := beliefs{Node: node}
	stored, err := kube.ConfigMaps.Get(ctx, c.client, c.policy.store.Namespace, beliefsName(node))
	if stored == nil || err != nil {
		return nil, known, err
	}
	err = json.Unmarshal([]byte(stored.Data["sources"]), &known)
	if version := stored.Data["version"]; version != beliefsVersion {
		err = fmt.Errorf("its version is %q, and this release reads %q", version, beliefsVersion)
	} else if err == nil && known.Node != node {
		err = errors.New("it is about another node")
	}
	if err != nil {
		return stored, beliefs{Node: node}, kube.Invalid(kube.ConfigMaps.RefTo(stored), err)
	}
	return stored, known, nil
}

// writeBeliefs replaces the ConfigMap as it was read, which is nil if there was none.
// It is deleted with the Node, unless it holds distrust: the machine may register again.
func (c *Controller) writeBeliefs(ctx context.Context, seen *corev1.ConfigMap, known beliefs, node *corev1.Node) error {
	text, err := json.Marshal(known)
	if err != nil {
		return err
	}
	var owners []metav1.OwnerReference
	if node != nil && !known.any(func(source belief) bool { return source.Distrust != "" }) {
		owners = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}}
	}
	data := map[string]string{"version": beliefsVersion, "sources": string(text)}
	if seen != nil {
		_, err = kube.ConfigMaps.Patch(ctx, c.client, seen, kube.Fields{"metadata": kube.Fields{"ownerReferences": owners}, "data": data})
		return err
	}
	_, err = kube.ConfigMaps.Create(ctx, c.client, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: c.policy.store.Namespace, Name: beliefsName(known.Node),
			Labels: map[string]string{labelBeliefs: "true"}, OwnerReferences: owners,
		},
		Data: data,
	})
	return err
}

// recordEvidence first reads the beliefs again. The fencers may have been slow, and
// another replica may have heard a dissent meanwhile.
func (a *acting) recordEvidence(ctx context.Context, fencer int) error {
	name := a.policy.Fencers[fencer].Fencer.Name()
	_, known, err := a.readBeliefs(ctx, a.name)
	if err != nil {
		return err
	}
	if now := known.during(a.beliefs.BootID).Sources[name]; now.Distrust != "" || now.ReadOn != a.beliefs.Sources[name].ReadOn {
		return kube.ErrChanged
	}
	_, err = a.store.Record(ctx, *a.target, name, a.readings[fencer].Reading)
	return err
}
