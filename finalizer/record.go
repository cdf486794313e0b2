package finalizer

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/belay-k8s/belay/internal/kube"
)

// eventReasonOverride is the reason of the Event that Override writes.
const eventReasonOverride = "OverridingFinalizer"

// The API server's limits on an Event, in bytes.
const (
	maxMessage  = 1024
	maxInstance = 128
)

// draftRecord prepares the Event of an override and tries it in a dry run, whose
// answer also tells the API server's time.
func (e *Editor) draftRecord(ctx context.Context, live *unstructured.Unstructured, name, why string) (*corev1.Event, time.Time, error) {
	// One name for each removal, so that a retry or a second process adds no Event.
	id := sha256.Sum256([]byte(string(live.GetUID()) + " " + name))
	record := &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{
			GenerateName: "belay-",
			Namespace:    cmp.Or(live.GetNamespace(), metav1.NamespaceDefault),
		},
		InvolvedObject: corev1.ObjectReference{
			APIVersion: live.GetAPIVersion(), Kind: live.GetKind(),
			Namespace: live.GetNamespace(), Name: live.GetName(), UID: live.GetUID(),
		},
		Type:                corev1.EventTypeWarning,
		Reason:              eventReasonOverride,
		Action:              "RemoveFinalizer",
		Message:             truncate(fmt.Sprintf("%s is removing finalizer %s, as %s.", e.client.Name, name, why), maxMessage),
		Source:              corev1.EventSource{Component: e.client.Name},
		ReportingController: "belay",
		ReportingInstance:   truncate(e.client.Name, maxInstance),
		EventTime:           metav1.NewMicroTime(live.GetDeletionTimestamp().Time),
	}
	tried, err := kube.Events.DryRunCreate(ctx, e.client, record)
	if apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) {
		// The finalizer may be what keeps that namespace, which takes no new Event.
		record.Namespace = metav1.NamespaceDefault
		tried, err = kube.Events.DryRunCreate(ctx, e.client, record)
	}
	if err != nil {
		return nil, time.Time{}, err
	}
	now := tried.CreationTimestamp.Time
	record.GenerateName, record.Name = "", fmt.Sprintf("belay-override-%x", id[:12])
	record.EventTime = metav1.NewMicroTime(now)
	return record, now, nil
}

func (e *Editor) writeRecord(ctx context.Context, record *corev1.Event) error {
	if _, err := kube.Events.Create(ctx, e.client, record); !apierrors.IsAlreadyExists(err) {
		return err
	}
	return nil
}

func truncate(text string, limit int) string {
	return strings.ToValidUTF8(text[:min(len(text), limit)], "")
}
