package powersource

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"

	"github.com/belay-k8s/belay/internal/kube"
)

// A node's record has a ConfigMap of its own beside the evidence, which earlier releases
// pass over. Label is "true" on each.
const (
	Label   = "fencing.harvesterhci.io/power-sources"
	version = "1"
)

func name(node string) string { return kube.Shorten("power-sources." + node) }

// Store reads and writes the records in the evidence's namespace.
type Store struct {
	Client    *kube.Client
	Namespace string
}

// Decode returns the record that a ConfigMap holds.
func Decode(stored *corev1.ConfigMap) (known Record, err error) {
	if found := stored.Data["version"]; found != version {
		return known, fmt.Errorf("its version is %q, and this release reads %q", found, version)
	}
	err = json.Unmarshal([]byte(stored.Data["sources"]), &known)
	return known, err
}

// Read returns the ConfigMap, if there is one, even when it cannot be decoded.
func (s Store) Read(ctx context.Context, node string) (*corev1.ConfigMap, Record, error) {
	stored, err := kube.ConfigMaps.Get(ctx, s.Client, s.Namespace, name(node))
	if stored == nil || err != nil {
		return nil, Record{Node: node}, err
	}
	known, err := Decode(stored)
	if err == nil && known.Node != node {
		err = errors.New("it is about another node")
	}
	if err != nil {
		return stored, Record{Node: node}, kube.Invalid(kube.ConfigMaps.RefTo(stored), err)
	}
	return stored, known, nil
}

// Write replaces the ConfigMap as it was read, which is nil if there was none.
// It is deleted with the Node, unless it holds distrust: the machine may register again.
func (s Store) Write(ctx context.Context, seen *corev1.ConfigMap, known Record, node *corev1.Node) error {
	text, err := json.Marshal(known)
	if err != nil {
		return err
	}
	var owners []metav1.OwnerReference
	if node != nil && !known.Any(func(source Source) bool { return source.Distrust != "" }) {
		owners = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}}
	}
	data := map[string]string{"version": version, "sources": string(text)}
	if seen != nil {
		_, err = kube.ConfigMaps.Patch(ctx, s.Client, seen, kube.Fields{"metadata": kube.Fields{"ownerReferences": owners}, "data": data})
		return err
	}
	_, err = kube.ConfigMaps.Create(ctx, s.Client, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: s.Namespace, Name: name(known.Node),
			Labels: map[string]string{Label: "true"}, OwnerReferences: owners,
		},
		Data: data,
	})
	return err
}

// ClearDistrust is a person's word that a node's distrusted sources have been
// corrected. Each is believed again once it has read on.
func (s Store) ClearDistrust(ctx context.Context, node string) error {
	return retry.OnError(retry.DefaultRetry, kube.IsStale, func() error {
		stored, known, err := s.Read(ctx, node)
		if stored == nil || err != nil {
			return err
		}
		for fencer, source := range known.Sources {
			if source.Distrust != "" {
				known = known.With(fencer, Source{})
			}
		}
		return s.Write(ctx, stored, known, nil)
	})
}
