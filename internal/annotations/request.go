// Package annotations reads what people ask of an operation on its subject.
package annotations

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
)

// The keys, which package cancellation describes.
const (
	AbortReason  = "cancellation.harvesterhci.io/abort"
	AbortTimeout = "cancellation.harvesterhci.io/abort-timeout-seconds"
)

// Request is what an object's annotations ask for.
type Request struct {
	// Abort is set if AbortReason is present, whatever its value.
	Abort  bool
	Reason string
	// Timeout is zero if there is none.
	Timeout time.Duration
}

// Parse reads the annotations of an object of the given kind. A malformed
// timeout gives an error beside the rest of the request, which stands.
func Parse(kind string, obj metav1.Object) (Request, error) {
	var request Request
	request.Reason, request.Abort = obj.GetAnnotations()[AbortReason]
	text, ok := obj.GetAnnotations()[AbortTimeout]
	if !ok {
		return request, nil
	}
	seconds, err := strconv.ParseInt(strings.TrimSpace(text), 10, 32)
	if err != nil || seconds <= 0 {
		object := belay.Ref{Kind: kind, Namespace: obj.GetNamespace(), Name: obj.GetName()}
		return request, kube.Invalid(object, fmt.Errorf("annotation %s is %.64q, not a whole number of seconds from 1 to %d", AbortTimeout, text, math.MaxInt32))
	}
	request.Timeout = time.Duration(seconds) * time.Second
	return request, nil
}
