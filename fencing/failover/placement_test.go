package failover

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

func TestDoneMeansAttachedElsewhere(t *testing.T) {
	key := types.NamespacedName{Namespace: "default", Name: "db"}
	disk := volume.Volume{Driver: longhorn.Driver, Handle: "h", Claim: key}
	for name, tc := range map[string]struct {
		change func(*placement)
		want   belay.Reason
	}{
		"attached":           {func(*placement) {}, ""},
		"no replacement yet": {func(p *placement) { p.users = nil }, ReasonReplacementPending},
		"none is to come":    {func(p *placement) { p.users, p.restarts = nil, nil }, ""},
		"attaching":          {func(p *placement) { p.attached[kube.AttachmentName(disk.Driver, disk.Handle, "b")] = false }, ReasonReplacementPending},
		"needs no attaching": {func(p *placement) { p.attached = nil }, ""},
		"strict-local": {func(p *placement) {
			p.attached[kube.AttachmentName(disk.Driver, disk.Handle, "b")] = false
			p.longhorn = map[volume.Volume]longhorn.State{disk: {Presence: longhorn.Present, Name: "h", Phase: "detached", StrictLocal: true}}
			if p.confine("a", []workload{workloadOf(newPod("db", "StatefulSet"))}, nil); len(p.confined) != 1 {
				t.Errorf("the warnings are %v", p.confined)
			}
		}, ""},
		"mid-migration": {func(p *placement) {
			p.longhorn = map[volume.Volume]longhorn.State{disk: {Presence: longhorn.Present, Name: "h", Node: "a", MigrationNode: "b"}}
		}, longhorn.ReasonMigrating},
	} {
		replacement := newPod("db", "StatefulSet")
		replacement.Spec.NodeName = "b"
		p := &placement{
			restarts: map[types.NamespacedName]bool{key: true}, users: map[types.NamespacedName][]*corev1.Pod{key: {replacement}},
			volumes: map[types.NamespacedName]volume.Volume{key: disk}, attached: map[string]bool{kube.AttachmentName(disk.Driver, disk.Handle, "b"): true},
		}
		tc.change(p)
		got := plan{blockers: p.blockers("a", []workload{workloadOf(newPod("db", "StatefulSet"))})}.reasons()
		if tc.want == "" && len(got) > 0 || tc.want != "" && !slices.Contains(got, tc.want) {
			t.Errorf("%s: blocked by %v, want %q", name, got, tc.want)
		}
	}
}

func TestNoNamespaceFillsTheNotes(t *testing.T) {
	var pods []*corev1.Pod
	for i := range 5000 {
		pods = append(pods, newPod(fmt.Sprintf("%0200d", i), "StatefulSet"))
	}
	huge := newPod("huge", strings.Repeat("<", 1<<20))
	huge.Spec.Volumes[0].PersistentVolumeClaim.ClaimName = strings.Repeat("<", 1<<20)
	neighbour := newPod("db", "StatefulSet")
	huge.Namespace, neighbour.Namespace = "other", "other"

	var j journal
	j.addWorkloads(append(pods, huge, neighbour))
	if last := j.Workloads[len(j.Workloads)-1]; !j.Unlisted || !reflect.DeepEqual(last, workloadOf(neighbour)) {
		t.Errorf("Unlisted is %t, and the last workload %.80v", j.Unlisted, last)
	}
	for i, pod := range pods {
		pod.Namespace = fmt.Sprint("tenant-", i%100)
	}
	j.addWorkloads(pods)
	if data, err := j.encode(); err != nil || len(data["failover"]) > corev1.MaxSecretSize {
		t.Errorf("the notes take %d bytes, with the error %v", len(data["failover"]), err)
	}
}
