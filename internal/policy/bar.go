package policy

import (
	"context"
	"encoding/json"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

// Bars reports whether the bar is in force for this very VMI, which a binding can leave
// out, and whether the client may mark it. Any doubt is a no.
func Bars(ctx context.Context, client *kube.Client, vmi *kubevirt.VMI, migration types.UID) bool {
	probe, err := json.Marshal(kube.Fields{"metadata": kube.Fields{
		"uid": vmi.UID, "labels": kube.Fields{LabelBarred: migration}, "annotations": kube.Fields{AnnotationProbe: ""},
	}})
	if err == nil {
		_, err = client.Client.Resource(kubevirt.VMIs.GVR).Namespace(vmi.Namespace).Patch(ctx, vmi.Name, types.MergePatchType, probe,
			metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}, FieldManager: client.Name})
	}
	inForce := Bar.said(err, Answer)
	client.Logger(ctx).V(1).Info("Probed a policy", "policy", Bar.Name, "vmi", kube.Key(vmi), "inForce", inForce, "answer", err)
	return inForce
}
