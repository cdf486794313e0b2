package annotations_test

import (
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/annotations"
)

func TestParseRequest(t *testing.T) {
	const abort, timeout = cancellation.AnnotationAbort, annotations.AbortTimeout
	for _, test := range []struct {
		annotations map[string]string
		want        annotations.Request
		invalid     bool
	}{
		{},
		{map[string]string{abort: ""}, annotations.Request{Abort: true}, false},
		{map[string]string{timeout: " 90 "}, annotations.Request{Timeout: 90 * time.Second}, false},
		{map[string]string{abort: "now", timeout: "5m"}, annotations.Request{Abort: true, Reason: "now"}, true},
		{map[string]string{timeout: "0"}, annotations.Request{}, true},
		{map[string]string{timeout: "2147483648"}, annotations.Request{}, true},
	} {
		got, err := annotations.Parse("Job", &metav1.ObjectMeta{Namespace: "default", Name: "nightly", Annotations: test.annotations})
		if got != test.want || (err != nil) != test.invalid {
			t.Errorf("%v gave %+v and %v", test.annotations, got, err)
		}
		if test.invalid && !strings.Contains(err.Error(), "Job default/nightly: annotation "+timeout) {
			t.Errorf("the error is %v", err)
		}
	}
}
