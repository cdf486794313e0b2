package belay_test

import (
	"encoding/json"
	"fmt"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay"
)

// A host shows what a step waits for in its own object's status.
func ExampleBlocker_Condition() {
	progress := belay.Progress{Blockers: []belay.Blocker{{
		Reason: belay.ReasonFencingRequired, Object: belay.Ref{Kind: "Node", Name: "node-2"},
		Message: "The node is not Ready.", Remedy: "Bring it back, or fence it.",
	}}}

	var conditions []metav1.Condition
	meta.SetStatusCondition(&conditions, progress.Blockers[0].Condition())
	fmt.Println(conditions[0].Type, conditions[0].Status, conditions[0].Reason)
	fmt.Println(conditions[0].Message)
	// Output:
	// Blocked True FencingRequired
	// Node node-2: The node is not Ready. Remedy: Bring it back, or fence it.
}

// Blockers are stored in tokens, so this form is part of the Lease format.
func TestABlockersStoredForm(t *testing.T) {
	for text, object := range map[string]belay.Ref{
		"Node node-2":                         {Kind: "Node", Name: "node-2"},
		"VolumeAttachment.longhorn.io lh/pvc": {Kind: "VolumeAttachment.longhorn.io", Namespace: "lh", Name: "pvc"},
		"Note /a b":                           {Kind: "Note", Name: "/a b"},
		"":                                    {},
	} {
		blocker := belay.Blocker{Reason: "R", Object: object, Message: "m", Remedy: "r"}
		stored, err := json.Marshal(blocker)
		if want := fmt.Sprintf(`{"reason":"R","object":%q,"message":"m","remedy":"r"}`, text); err != nil || string(stored) != want {
			t.Errorf("got %s, %v; want %s", stored, err, want)
		}
		var read belay.Blocker
		if err := json.Unmarshal(stored, &read); err != nil || read != blocker {
			t.Errorf("%s was read as %+v, %v", stored, read, err)
		}
	}
}
