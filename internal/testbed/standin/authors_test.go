package standin

import (
	"net/http"
	"testing"
)

func TestDeletingACollectionTakesNoOtherWritersCredit(t *testing.T) {
	var authors Authors
	authors.credit("sweeper", http.MethodDelete, []byte(`{"kind":"PodList","metadata":{"resourceVersion":"7"},"items":[]}`))
	authors.credit("kubelet", http.MethodPatch, []byte(`{"kind":"Node","metadata":{"resourceVersion":"7","uid":"a"}}`))
	if author := authors.Of("7"); author != "kubelet" {
		t.Errorf("the write is credited to %q", author)
	}
}
