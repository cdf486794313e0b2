package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
	"github.com/belay-k8s/belay/internal/testbed/standin/maintenance"
)

// describe says what a reader would care about in a change: the facts that hold
// after it and did not before, and that the object has gone.
func describe(e testbed.Entry) string {
	subject, now := facts(e, e.Object)
	if subject == "" {
		return ""
	}
	var before []string
	if e.Old != nil {
		_, before = facts(e, e.Old)
	}
	news := slices.DeleteFunc(now, func(fact string) bool { return fact == "" || slices.Contains(before, fact) })
	if e.Gone {
		news = []string{"gone"}
	}
	if len(news) == 0 {
		return ""
	}
	return subject + ": " + strings.Join(news, ", ")
}

func when(holds bool, format string, args ...any) string {
	if !holds {
		return ""
	}
	return fmt.Sprintf(format, args...)
}

func hasAbort(o metav1.Object) bool { return o.GetAnnotations()[cancellation.AnnotationAbort] != "" }

func isEvidence(e testbed.Entry) bool { return e.Object.GetLabels()[evidence.Label] != "" }

// facts names an object, and lists what is worth telling about its state.
func facts(e testbed.Entry, object metav1.Object) (subject string, facts []string) {
	deleted := when(object.GetDeletionTimestamp() != nil, "deleted")
	switch o := object.(type) {
	case *corev1.Pod:
		if o.Labels[kubevirt.LabelCreatedBy] != "" && o.Spec.NodeName != "" {
			return "launcher pod on " + o.Spec.NodeName, []string{when(o.Status.Phase != corev1.PodPending, "%s", o.Status.Phase), deleted}
		}
	case *storagev1.VolumeAttachment:
		facts = []string{when(o.Status.Attached, "attached")}
		if problem := o.Status.AttachError; problem != nil {
			facts = append(facts, "refused: "+problem.Message)
		}
		return "VolumeAttachment on " + o.Spec.NodeName, facts
	case *corev1.Node:
		return o.Name, nodeFacts(o)
	case *corev1.ConfigMap:
		if isEvidence(e) {
			return "evidence on " + o.Name, []string{"stored, as its BMC reports it off"}
		}
	case *coordinationv1.Lease:
		if o.Labels["cancellation.harvesterhci.io/token"] != "" {
			return "token of " + when(o.Labels["cancellation.harvesterhci.io/drain"] != "", "the drain of ") + ptr.Deref(o.Spec.HolderIdentity, ""), tokenFacts(o)
		}
	case *unstructured.Unstructured:
		return customFacts(e, o, deleted)
	}
	return "", nil
}

func nodeFacts(node *corev1.Node) (facts []string) {
	for _, condition := range node.Status.Conditions {
		facts = append(facts, when(condition.Type == corev1.NodeReady, "Ready=%s", condition.Status))
	}
	for _, taint := range node.Spec.Taints {
		facts = append(facts, when(taint.Key == corev1.TaintNodeOutOfService, "tainted out-of-service:%s", taint.Effect))
	}
	_, asked := node.Annotations[maintenance.Requested]
	return append(facts, when(asked, "maintenance asked for"), when(!asked, "no maintenance asked for"),
		when(node.Spec.Unschedulable, "cordoned"), when(!node.Spec.Unschedulable, "not cordoned"))
}

// tokenFacts reads the token's public format, as any tool can.
func tokenFacts(lease *coordinationv1.Lease) []string {
	get := func(key string) string { return lease.Annotations["cancellation.harvesterhci.io/"+key] }
	return []string{
		get("state") + when(get("cause") != "", " (%s: %s)", get("cause"), get("reason")),
		when(get("outcome") != "", "verified, outcome %s", get("outcome")),
	}
}

func customFacts(e testbed.Entry, o *unstructured.Unstructured, deleted string) (string, []string) {
	field := func(path ...string) string {
		value, _, _ := unstructured.NestedString(o.Object, path...)
		return value
	}
	switch e.Resource {
	case kubevirt.VMIMs:
		phase := field("status", "phase")
		return "migration " + o.GetName(), []string{
			"created", when(slices.Contains([]string{kubevirt.Running, kubevirt.Succeeded, kubevirt.Failed}, phase), "%s", phase),
			when(hasAbort(o), "abort annotation set"), deleted,
		}
	case kubevirt.VMIs:
		phase, abort := field("status", "phase"), field("status", "migrationState", "abortStatus")
		return "VMI " + o.GetName(), []string{
			when(phase == kubevirt.Running || phase == kubevirt.Failed, "%s on %s", phase, field("status", "nodeName")),
			when(abort == kubevirt.Succeeded, "transfer stopped"), when(field("status", "evacuationNodeName") != "", "evicted"),
		}
	case kubevirt.VMs:
		return "VM " + o.GetName(), []string{"run strategy " + field("spec", "runStrategy")}
	case longhorn.Attachments:
		attachment, err := longhorn.Decode[longhorn.Attachment](o)
		if err != nil {
			return "", nil
		}
		var nodes []string
		for ticket := range maps.Values(attachment.Spec.Tickets) {
			nodes = append(nodes, ticket.NodeID)
		}
		slices.Sort(nodes)
		return "Longhorn tickets", []string{strings.Join(nodes, " and ") + when(len(nodes) == 0, "none") + when(len(nodes) == 1, " only")}
	case longhorn.Volumes:
		target := field("status", "currentMigrationNodeID")
		state := field("status", "state")
		return "Longhorn volume", []string{
			when(target != "", "migrating to %s", target),
			when(target == "" && state == "attached", "attached to %s alone", field("status", "currentNodeID")),
			when(state == "detached", "detached"),
		}
	case longhorn.Engines:
		if node := field("spec", "nodeID"); node != "" {
			return "Longhorn engine on " + node, []string{when(field("status", "currentState") == "running", "running")}
		}
	}
	return "", nil
}
