package cancellation

import (
	"errors"
	"strconv"
)

// AnnotationAbort asks a subject's owner for an abort. Its value is the reason.
const AnnotationAbort = prefix + "abort"

func badAnnotation(key, value, want string) error {
	return errors.New("annotation " + key + " is " + strconv.Quote(clip(value, 64)) + ", not " + want)
}
