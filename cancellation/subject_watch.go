package cancellation

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/retry"
)

const (
	// subjectWatchTimeout bounds how long a watch that has silently stalled hides an abort.
	subjectWatchTimeout = 2 * time.Minute
	// subjectPoll is how often a subject is read that cannot be watched.
	subjectPoll = 5 * time.Second
)

// resourceOf derives the resource from the kind, unless it is given. Where that is wrong
// the server does not know the resource, which is an error and so never "gone".
func resourceOf(s Subject, given string) kube.Resource[metav1.PartialObjectMetadata] {
	resource, _ := meta.UnsafeGuessKindToResource(schema.FromAPIVersionAndKind(s.APIVersion, s.Kind))
	if given != "" {
		resource.Resource = given
	}
	return kube.Resource[metav1.PartialObjectMetadata]{GVR: resource, Kind: s.Kind}
}

// subjectWatch follows the subject of one call to Own. It is nil if there is no object to follow.
type subjectWatch struct {
	manager  *Manager
	subject  Subject
	resource kube.Resource[metav1.PartialObjectMetadata]
	// events ends with its context. It is nil while the subject cannot be watched.
	events  <-chan watch.Event
	end     context.CancelFunc
	granted subjectRequest
}

// watchSubject comes before the first read, so that no change falls between the two.
func (m *Manager) watchSubject(ctx context.Context, spec Spec) *subjectWatch {
	if m.client.Client == nil || spec.Subject.APIVersion == "" {
		return nil
	}
	w := &subjectWatch{manager: m, subject: spec.Subject, resource: resourceOf(spec.Subject, spec.Resource)}
	w.start(ctx)
	return w
}

func (w *subjectWatch) start(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, subjectWatchTimeout)
	w.events, w.end = nil, cancel
	// Any version will do, since an event only says when to read.
	byName := metav1.ListOptions{ResourceVersion: "0", FieldSelector: fields.OneTermEqualSelector("metadata.name", w.subject.Name).String()}
	if watcher, err := w.manager.client.Client.Resource(w.resource.GVR).Namespace(w.subject.Namespace).Watch(ctx, byName); err == nil {
		context.AfterFunc(ctx, watcher.Stop)
		w.events = watcher.ResultChan()
	}
}

// read returns what the subject asks for now.
func (w *subjectWatch) read(ctx context.Context) (subjectRequest, error) {
	if w == nil {
		return subjectRequest{}, nil
	}
	var found *metav1.PartialObjectMetadata
	err := w.manager.routine.persist(ctx, w.manager.client, func() (err error) {
		ctx, cancel := kube.Fresh(ctx)
		defer cancel()
		found, err = w.resource.Get(ctx, w.manager.client, w.subject.Namespace, w.subject.Name)
		return err
	})
	if err != nil {
		return subjectRequest{}, fmt.Errorf("read the subject as one of %s, which Spec.Resource can correct: %w", w.resource.GVR.GroupResource(), err)
	}
	if found == nil {
		return w.subjectRequest(nil), nil
	}
	return w.subjectRequest(found), nil
}

// subjectRequest is what a subject asks of its token. The zero value is nothing.
type subjectRequest struct {
	cause   Cause
	timeout time.Duration
	// malformed is why the timeout that it asks for cannot be used.
	malformed string
}

func (w *subjectWatch) subjectRequest(object metav1.Object) (wanted subjectRequest) {
	if uid, _ := leases.SplitUID(w.subject.UID); object == nil || object.GetUID() != uid || object.GetDeletionTimestamp() != nil {
		return subjectRequest{cause: Cause{Kind: CauseSubjectDeleted, Reason: "it was deleted"}}
	}
	request, malformed := annotations.Parse(w.subject.Kind, object)
	if wanted.timeout = request.Timeout; malformed != nil {
		wanted.malformed = malformed.Error()
	}
	if request.Abort {
		wanted.cause = Cause{Kind: CauseAnnotation, Reason: request.Reason}
	}
	return wanted
}

func (w subjectRequest) apply(r *record) error {
	if w.cause.Kind != "" {
		r.cancelIfActive(w.cause)
	}
	return r.apply(Change{Timeout: w.timeout})
}

// follow carries the subject's wishes to its token until ctx ends.
func (w *subjectWatch) follow(ctx context.Context) {
	if w == nil {
		return
	}
	m := w.manager
	for {
		began := m.client.Clock.Now()
		for w.events != nil {
			event := <-w.events
			object, ok := event.Object.(metav1.Object)
			if !ok || event.Type == watch.Error {
				break
			}
			if event.Type == watch.Deleted {
				object = nil
			}
			if w.subjectRequest(object) != w.granted {
				w.grant(ctx)
			}
		}
		w.end()
		if left := subjectPoll - m.client.Clock.Since(began); ctx.Err() != nil || left > 0 && !retry.Sleep(ctx, m.client.Clock, left) {
			return
		}
		w.start(ctx)
		w.grant(ctx)
	}
}

func (w *subjectWatch) grant(ctx context.Context) {
	m := w.manager
	wanted, err := w.read(ctx)
	if err != nil && ctx.Err() == nil {
		m.client.Logger(ctx).Error(err, "Cannot see whether the subject asks for an abort")
	}
	if err != nil || wanted == w.granted {
		return
	}
	if wanted.malformed != "" {
		m.announce(ctx, Token{Subject: w.subject}, corev1.EventTypeWarning, "TokenInvalid", wanted.malformed)
	}
	err = m.urgent.persist(ctx, m.client, func() error {
		_, err := m.write(ctx, w.subject.UID, edit{apply: wanted.apply})
		return err
	})
	if err == nil {
		w.granted = wanted
	} else if ctx.Err() == nil {
		m.client.Logger(ctx).Error(err, "Cannot record what the subject asks for")
	}
}
