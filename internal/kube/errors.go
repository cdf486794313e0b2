package kube

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/belay-k8s/belay"
)

// ErrNotServed means that the cluster has no such resource: its CRD is missing.
var ErrNotServed = errors.New("the cluster does not serve this resource")

// ErrChanged means that what a write rested on has changed since it was read.
var ErrChanged = errors.New("the cluster changed after it was read")

// requestError is a failed request, with the object that it was about.
type requestError struct {
	verb   string
	object belay.Ref
	err    error
}

func (e *requestError) Error() string { return fmt.Sprintf("%s %s: %v", e.verb, e.object, e.err) }
func (e *requestError) Unwrap() error { return e.err }

// Fail names the request behind an error, so that IsStale and BlockerFor understand
// it. It returns nil for nil.
func (r Resource[T]) Fail(verb, namespace, name string, err error) error {
	if err == nil {
		return nil
	}
	if missing, ok := notFound(err); ok && missing == "" {
		err = ErrNotServed
	}
	return &requestError{verb: verb, object: r.Ref(namespace, name), err: err}
}

// ObjectOf returns what a failed request was about, or zero for another error.
func ObjectOf(err error) belay.Ref {
	var failed *requestError
	if errors.As(err, &failed) {
		return failed.object
	}
	return belay.Ref{}
}

// UnlessAbsent drops the error of a project that is not installed.
func UnlessAbsent(err error) error {
	if errors.Is(err, ErrNotServed) {
		return nil
	}
	return err
}

// notFound returns the name that a 404 says is missing. The 404 of a missing
// CRD names nothing.
func notFound(err error) (name string, ok bool) {
	var status apierrors.APIStatus
	if !apierrors.IsNotFound(err) || !errors.As(err, &status) {
		return "", false
	}
	if details := status.Status().Details; details != nil {
		name = details.Name
	}
	return name, true
}

// IsGone reports whether the server said that it has no object of that name.
func IsGone(err error, name string) bool {
	missing, ok := notFound(err)
	return ok && missing != "" && missing == name
}

// IsStale reports whether a write lost a race: the object changed or went after
// it was read. The step must observe again; nothing is wrong.
func IsStale(err error) bool {
	var failed *requestError
	if errors.As(err, &failed) && IsGone(err, failed.object.Name) {
		return true
	}
	return errors.Is(err, ErrChanged) || apierrors.IsConflict(err) && !IsDenied(err)
}

var denial = regexp.MustCompile(`admission webhook .* denied the request|ValidatingAdmissionPolicy .* denied request`)

// IsDenied reports whether an admission webhook or policy refused the request. The
// status code does not tell: Harvester's denials are 409s, like a lost race.
func IsDenied(err error) bool { return err != nil && denial.MatchString(err.Error()) }

// inputError is something that a person wrote and belay cannot use.
type inputError struct {
	object belay.Ref
	err    error
	remedy string
}

func (e *inputError) Error() string { return fmt.Sprintf("%s: %v", e.object, e.err) }
func (e *inputError) Unwrap() error { return e.err }

// Invalid returns the error for an object whose content cannot be used.
func Invalid(object belay.Ref, cause error) error { return InvalidWithRemedy(object, cause, "") }

// InvalidWithRemedy is Invalid where correcting one value may not be the way out.
func InvalidWithRemedy(object belay.Ref, cause error, remedy string) error {
	return &inputError{object: object, err: cause, remedy: remedy}
}

// IsInvalid reports whether an object's content, and no failed request, caused the error.
func IsInvalid(err error) bool { return errors.As(err, new(*inputError)) }

// BlockerFor turns bad input, or a failed request that a quick retry will not
// cure, into a blocker. It returns false for any other error.
func BlockerFor(err error) (belay.Blocker, bool) {
	var invalid *inputError
	if errors.As(err, &invalid) {
		return belay.Blocker{
			Reason: belay.ReasonInvalidInput, Object: invalid.object,
			Message: fmt.Sprintf("It cannot be used: %v.", invalid.err), Remedy: cmp.Or(invalid.remedy, "Correct or remove that value."),
		}, true
	}
	var failed *requestError
	if !errors.As(err, &failed) {
		return belay.Blocker{}, false
	}
	blocker := belay.Blocker{Object: failed.object, Message: fmt.Sprintf("Cannot %s it: %v.", failed.verb, failed.err)}
	switch {
	case IsDenied(err):
		blocker.Reason, blocker.Remedy = belay.ReasonWebhookDenied, "Clear what the webhook or policy objects to."
	case strings.Contains(err.Error(), "failed calling webhook"):
		blocker.Reason, blocker.Remedy = belay.ReasonWebhookUnavailable, "Bring back the pods that serve that webhook."
	case apierrors.IsForbidden(err):
		blocker.Reason, blocker.Remedy = belay.ReasonForbidden, "Grant that verb to the controller's service account."
	default:
		return belay.Blocker{}, false
	}
	return blocker, true
}
