package cancellation

import (
	"errors"
	"strconv"
)

// Annotations that people put on a subject. Its owner acts on them.
const (
	// AnnotationAbort asks for an abort. Its value is the reason.
	AnnotationAbort = prefix + "abort"
	// AnnotationAbortTimeout sets a hard deadline, in seconds from the opening of
	// the token.
	AnnotationAbortTimeout = prefix + "abort-timeout-seconds"
)

func badAnnotation(key, value, want string) error {
	return errors.New("annotation " + key + " is " + strconv.Quote(clip(value, 64)) + ", not " + want)
}
