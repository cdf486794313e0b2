package cancellation

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

// invalidError says that a token's Lease cannot be understood or has no room for a
// change. The Lease is left as it is.
type invalidError struct {
	Object belay.Ref
	Err    error
	// Remedy is set where it takes more than correcting a value that Err names.
	Remedy string

	// subject is the token's, if the Lease shows it.
	subject Subject
	// full means that the token can be read.
	full bool
}

func (e *invalidError) Error() string {
	if e.Remedy == "" {
		return fmt.Sprintf("%s: %v", e.Object, e.Err)
	}
	return fmt.Sprintf("%s: %v. %s", e.Object, e.Err, e.Remedy)
}

// Unwrap leads to Err, by way of the error that steps report as InvalidInput.
func (e *invalidError) Unwrap() error { return kube.InvalidWithRemedy(e.Object, e.Err, e.Remedy) }

func kubectl(verb string, lease *coordinationv1.Lease) string {
	return fmt.Sprintf("`kubectl -n %s %s lease %s`", lease.Namespace, verb, lease.Name)
}

// unreadable is the error for a Lease that decode has found that fault in.
func unreadable(lease *coordinationv1.Lease, namePrefix string, fault error) *invalidError {
	invalid := &invalidError{Object: kube.Leases.RefTo(lease), Err: fault}
	var subject Subject
	if json.Unmarshal([]byte(lease.Annotations[keySubject]), &subject) == nil && lease.Name == namePrefix+string(subject.UID) {
		invalid.subject = subject
	}
	const afresh = "delete the Lease, remove its finalizer if it stays, and repeat any abort."
	version, versioned := lease.Annotations[keyVersion]
	switch number, _ := strconv.Atoi(version); {
	case !versioned && lease.Labels[labelToken] == "":
		invalid.Err = errors.New("it has the name of a token, but is none")
		invalid.Remedy = "Find out who made it, and remove it with " + kubectl("delete", lease) + "."
	case number > 0 && version != formatVersion:
		invalid.Remedy = "Use the later release of belay that wrote it. If that no longer runs, " + afresh
	default:
		invalid.Remedy = "Correct that with " + kubectl("edit", lease) + ". Or " + afresh
	}
	return invalid
}

// full is the error for a change that the token has no room for.
func (r *record) full(what, format string, args ...any) error {
	fault := fmt.Errorf(format, args...)
	if r.lease.ResourceVersion == "" {
		return fmt.Errorf("%s: %w", r.token.Lease, fault) // It is the Spec that is too large.
	}
	return &invalidError{
		Object: r.token.Lease, Err: fault, subject: r.token.Subject, full: true,
		Remedy: fmt.Sprintf("Remove %s with %s.", what, kubectl("edit", r.lease)),
	}
}

// warnEvery keeps a warning in sight, as Events last an hour, without crowding out others.
const warnEvery = 30 * time.Minute

// warn tells the subject that its token cannot be used, which the token itself cannot
// say. The subject is zero unless the caller knows it.
func (m *Manager) warn(ctx context.Context, subject Subject, err error) {
	var invalid *invalidError
	if !errors.As(err, &invalid) {
		return
	}
	if subject.UID == "" {
		subject = invalid.subject
	}
	message := invalid.Error()
	if _, warned := m.warned.Get(message); warned || subject.UID == "" {
		return
	}
	m.warned.Add(message, nil, warnEvery)
	m.announce(ctx, Token{Subject: subject}, corev1.EventTypeWarning, "TokenInvalid", message)
}
