package backup_test

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/backups"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// checkDeletions fails any test in which belay deleted what had ever finished or
// booted, or deleted without a resourceVersion.
func (r *rig) checkDeletions() {
	flags := map[schema.GroupVersionResource]string{backups.Backups: "readyToUse", backups.Restores: "complete", kubevirt.VMs: "ready"}
	finished := map[types.UID]bool{}
	for _, e := range r.Journal.Entries() {
		if flag, ok := flags[e.Resource]; ok {
			uid := e.Object.GetUID()
			finished[uid] = finished[uid] || statusFlag(e.Object, flag)
			if finished[uid] && e.Deleting() && strings.HasPrefix(e.Writer(), "belay") {
				r.t.Errorf("belay deleted what had been %s: %s", flag, e)
			}
		}
	}
	for _, w := range r.Writes() {
		if guard := w.Options.Preconditions; w.Verb == "delete" && (guard == nil || guard.ResourceVersion == nil) {
			r.t.Errorf("belay sent %s without a resourceVersion", w)
		}
	}
}

// checkOutcome fails the test if a token is about to say Aborted while its subject
// exists, or anything that a backup or a restore has left behind.
func (r *rig) checkOutcome(w testbed.Write) error {
	if !w.Is("update", standin.Leases) || !bytes.Contains(w.Body, []byte(`/outcome":"Aborted"`)) {
		return nil
	}
	left, err := r.leftovers(w.Name)
	if err == nil && len(left) > 0 {
		r.Truth.Violate("the token says Aborted, and there is still %v", left)
	}
	return err
}

// leftovers returns the subject of a Lease, and whatever has outlived its maker.
func (r *rig) leftovers(lease string) (left []string, err error) {
	live := map[string]bool{}
	scan := func(resource schema.GroupVersionResource, namespace string, isLeft func(*unstructured.Unstructured) bool) {
		list, failed := r.Dynamic.Resource(resource).Namespace(namespace).List(r.Context(), metav1.ListOptions{})
		if err = errors.Join(err, failed); failed != nil {
			return
		}
		for _, obj := range list.Items {
			if r.Owns(&obj) && isLeft(&obj) {
				left = append(left, fmt.Sprint(resource.Resource, " ", obj.GetName()))
			}
			live[string(obj.GetUID())], live[obj.GetName()] = true, true
		}
	}
	text := func(obj *unstructured.Unstructured, path ...string) string {
		value, _, _ := unstructured.NestedString(obj.Object, path...)
		return value
	}
	isSubject := func(obj *unstructured.Unstructured) bool {
		return lease != "" && strings.HasSuffix(lease, string(obj.GetUID()))
	}
	isOrphan := func(obj *unstructured.Unstructured) bool {
		owner := metav1.GetControllerOf(obj)
		return owner != nil && !live[string(owner.UID)]
	}
	scan(backups.Backups, r.Namespace, isSubject)
	scan(backups.Restores, r.Namespace, isSubject)
	scan(kubevirt.VMs, r.Namespace, func(vm *unstructured.Unstructured) bool {
		restore := vm.GetAnnotations()["restore.harvesterhci.io/name"]
		return restore != "" && !live[restore]
	})
	scan(standin.Claims, r.Namespace, isOrphan)
	scan(backups.Snapshots, r.Namespace, isOrphan)
	scan(backups.Contents, "", func(c *unstructured.Unstructured) bool { return !live[text(c, "spec", "volumeSnapshotRef", "uid")] })
	scan(backups.Uploads, r.LonghornNamespace, func(u *unstructured.Unstructured) bool {
		return !live[strings.TrimPrefix(text(u, "spec", "snapshotName"), "snapshot-")]
	})
	scan(longhorn.Attachments, r.LonghornNamespace, func(a *unstructured.Unstructured) bool {
		tickets, _, _ := unstructured.NestedMap(a.Object, "spec", "attachmentTickets")
		for id := range tickets {
			if upload, ok := strings.CutPrefix(id, longhorn.TicketBackup+"-"); ok && !live[upload] {
				return true
			}
		}
		return false
	})
	return left, err
}
