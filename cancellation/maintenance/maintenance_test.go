package maintenance

import (
	"context"
	"strconv"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation/operation"
)

func TestNodesThatGoWhileCordonedAreForgotten(t *testing.T) {
	o := newObserver(Options{}, nil)
	o.selector = labels.Everything()
	node := &corev1.Node{Spec: corev1.NodeSpec{Unschedulable: true}}
	for i := range remembered + 1 {
		node.UID = types.UID(strconv.Itoa(i))
		if _, err := o.observe(context.Background(), operation.Seen[corev1.Node]{Object: node}); err != nil {
			t.Fatal(err)
		}
	}
	if _, last := o.cordoned.Get(node.UID); !last || o.cordoned.Len() > remembered {
		t.Errorf("it remembers %d nodes; the last: %t", o.cordoned.Len(), last)
	}
}
