package evidence

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/kube"
)

// The stored form: an immutable ConfigMap named after the node.
const (
	keyVersion    = "version"
	keyEvidence   = "evidence"
	recordVersion = "1"
)

// liveness is everything that a living kubelet changes. Its times are only compared
// for equality, so no clock has to be right.
type liveness struct {
	NodeUID types.UID `json:"nodeUID,omitempty"`
	BootID  string    `json:"bootID,omitempty"`
	Renewed string    `json:"leaseRenewTime,omitempty"`
	Posted  string    `json:"readyHeartbeatTime,omitempty"`
}

// livenessOf takes a nil node for one that has been deleted.
func livenessOf(node *corev1.Node, renewed time.Time) liveness {
	l := liveness{Renewed: stamp(renewed)}
	if node == nil {
		return l
	}
	l.NodeUID, l.BootID = node.UID, node.Status.NodeInfo.BootID
	for _, condition := range node.Status.Conditions {
		// The node lifecycle controller invents a heartbeat time for a node that
		// never posted one.
		if condition.Type == corev1.NodeReady && condition.Reason != "NodeStatusNeverUpdated" {
			l.Posted = stamp(condition.LastHeartbeatTime.Time)
		}
	}
	return l
}

// Outage identifies a node's present silence: any sign of life changes it.
func Outage(node *corev1.Node, renewed time.Time) string {
	l := livenessOf(node, renewed)
	sum := sha256.Sum256([]byte(strings.Join([]string{string(l.NodeUID), l.BootID, l.Renewed, l.Posted}, "\n")))
	return hex.EncodeToString(sum[:10])
}

func stamp(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.UTC().Format(metav1.RFC3339Micro)
}

// Record is the JSON under keyEvidence. Its liveness was read before the reading.
type Record struct {
	Node string `json:"node"`
	liveness
	// LeaseUID is that of the Lease which holds a deleted Node's name.
	LeaseUID types.UID `json:"leaseUID,omitempty"`

	State    string `json:"state"`
	Strength string `json:"strength"`
	Method   string `json:"method"`
	By       string `json:"by"`
	Detail   string `json:"detail,omitempty"`

	// Time is when the API server stored it.
	Time time.Time `json:"-"`
}

// notVoided reports whether nothing has voided the record.
func (r Record) notVoided(now nodeRead) bool {
	return r.holds(now.liveness()) && (r.LeaseUID == "" || now.lease != nil && now.lease.UID == r.LeaseUID)
}

// holds reports whether the node has given no sign of life since the record.
func (r Record) holds(now liveness) bool {
	if now.NodeUID != "" {
		return now == r.liveness
	}
	// Deleting a Node erases the signs of life that would void an earlier
	// record, so only one that nothing could have voided survives it.
	survives := r.NodeUID == "" || r.State == Gone
	return survives && (now.Renewed == "" || now.Renewed == r.Renewed)
}

func (r Record) check() error {
	switch {
	case !Stopped(r.State):
		return fmt.Errorf("the state %q is not one that has stopped", r.State)
	case r.Strength != Observed && r.Strength != Attested && r.Strength != Assumed:
		return fmt.Errorf("the strength %q is not Observed, Attested or Assumed", r.Strength)
	case r.Method == "":
		return errors.New("it names no method")
	}
	return nil
}

func (r Record) storedIn(stored *corev1.ConfigMap) *Record {
	r.Time = stored.CreationTimestamp.Time
	return &r
}

func (r Record) encode(namespace string) (*corev1.ConfigMap, error) {
	text, err := json.Marshal(r)
	if err != nil {
		return nil, err
	}
	return &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: r.Node, Labels: map[string]string{Label: "true"}},
		Immutable:  ptr.To(true),
		Data:       map[string]string{keyVersion: recordVersion, keyEvidence: string(text)},
	}, nil
}

func decodeRecord(stored *corev1.ConfigMap) (Record, error) {
	var r Record
	err := json.Unmarshal([]byte(stored.Data[keyEvidence]), &r)
	switch version := stored.Data[keyVersion]; {
	case version != recordVersion:
		err = fmt.Errorf("its version is %q, and this release reads %q", version, recordVersion)
	case err != nil:
	case r.Node != stored.Name:
		err = fmt.Errorf("it is about node %q", r.Node)
	default:
		err = r.check()
	}
	if err != nil {
		return Record{}, fmt.Errorf("%w: %s: %w", ErrUnreadable, kube.ConfigMaps.RefTo(stored), err)
	}
	return r, nil
}
