package failover

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/kube"
)

const (
	labelJournal   = "fencing.harvesterhci.io/failover"
	journalVersion = "1"
	// keySelector holds the NodeSelector of the controllers whose failover it is.
	keySelector = "selector"
)

// journal is what a failover must remember from its first write until the node
// is back. It is kept beside the evidence, since a token's content may not aim
// a power action. Each entry is written before the act that it describes.
type journal struct {
	Node string `json:"node"`
	// Asked are the fencers whose power-off has yet to be undone.
	Asked []string `json:"asked,omitempty"`

	// Outage is the silence that the rest is about, or empty once that has ended.
	Outage string `json:"outage,omitempty"`
	// Token is the subject UID of a token that may be unsettled.
	Token     types.UID `json:"token,omitempty"`
	CalledOff string    `json:"calledOff,omitempty"`
	// Attempts has each fencer's latest turn, the oldest first. Exhausted means
	// that each has had one.
	Attempts  []attempt `json:"attempts,omitempty"`
	Exhausted bool      `json:"exhausted,omitempty"`
	// Workloads are those whose pods were force-deleted. Unlisted means that some
	// did not fit.
	Workloads []workload `json:"workloads,omitempty"`
	Unlisted  bool       `json:"unlisted,omitempty"`
	// Cleared means that nothing was left on the node; Verified, that the
	// workloads had their volumes elsewhere.
	Cleared  bool `json:"cleared,omitempty"`
	Verified bool `json:"verified,omitempty"`
}

// attempt is one fencer's turn, which began at a time of the API server's.
type attempt struct {
	Fencer string    `json:"fencer"`
	Since  time.Time `json:"since"`
}

// lastTurn returns the fencer's place in Attempts, or -1.
func (j journal) lastTurn(fencer string) int {
	return slices.IndexFunc(j.Attempts, func(a attempt) bool { return a.Fencer == fencer })
}

// journalName cannot be a node's, as evidence is named, unless that is chosen
// to collide.
func journalName(node string) string { return kube.Shorten("failover." + node) }

func (j journal) encode() (map[string]string, error) {
	text, err := json.Marshal(j)
	return map[string]string{"version": journalVersion, "failover": string(text)}, err
}

func decodeJournal(stored *corev1.ConfigMap) (journal, error) {
	var j journal
	err := json.Unmarshal([]byte(stored.Data["failover"]), &j)
	if version := stored.Data["version"]; version != journalVersion {
		err = fmt.Errorf("its version is %q, and this release reads %q", version, journalVersion)
	} else if err == nil && journalName(j.Node) != stored.Name {
		err = errors.New("it is about another node")
	}
	if err != nil {
		return journal{}, kube.Invalid(kube.ConfigMaps.RefTo(stored), err)
	}
	return j, nil
}

// save replaces the journal as it was read, which is nil if there was none.
func (c *Controller) save(ctx context.Context, seen *corev1.ConfigMap, j journal) (*corev1.ConfigMap, error) {
	data, err := j.encode()
	if err != nil {
		return nil, err
	}
	data[keySelector] = c.policy.NodeSelector
	if seen != nil {
		return kube.ConfigMaps.Patch(ctx, c.client, seen, kube.Fields{"data": data})
	}
	return kube.ConfigMaps.Create(ctx, c.client, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: c.policy.store.Namespace, Name: journalName(j.Node), Labels: map[string]string{labelJournal: "true"}},
		Data:       data,
	})
}
