package cancellation

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
)

// Annotations that people put on a subject. Its owner reads them with
// ParseRequest, and acts on them.
const (
	// AnnotationAbort asks for an abort. Its value is the reason.
	AnnotationAbort = prefix + "abort"
	// AnnotationAbortTimeout sets a hard deadline, in seconds from the opening of
	// the token.
	AnnotationAbortTimeout = prefix + "abort-timeout-seconds"
)

// Request is what an object's annotations ask for.
type Request struct {
	// Abort is set if AnnotationAbort is present, whatever its value.
	Abort  bool
	Reason string
	// Timeout is zero if there is none.
	Timeout time.Duration
}

// ParseRequest reads the annotations of an object of the given kind. A malformed
// timeout gives an *InvalidError beside the rest of the request, which stands.
func ParseRequest(kind string, obj metav1.Object) (Request, error) {
	var request Request
	request.Reason, request.Abort = obj.GetAnnotations()[AnnotationAbort]
	text, ok := obj.GetAnnotations()[AnnotationAbortTimeout]
	if !ok {
		return request, nil
	}
	seconds, err := strconv.ParseInt(strings.TrimSpace(text), 10, 32)
	if err != nil || seconds <= 0 {
		return request, &InvalidError{
			Object: belay.Ref{Kind: kind, Namespace: obj.GetNamespace(), Name: obj.GetName()},
			Err:    badAnnotation(AnnotationAbortTimeout, text, fmt.Sprintf("a whole number of seconds from 1 to %d", math.MaxInt32)),
		}
	}
	request.Timeout = time.Duration(seconds) * time.Second
	return request, nil
}

func badAnnotation(key, value, want string) error {
	return errors.New("annotation " + key + " is " + strconv.Quote(clip(value, 64)) + ", not " + want)
}
