package failover

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/volume"
	"github.com/belay-k8s/belay/volume/longhorn"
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
		"attaching":          {func(p *placement) { p.attached[disk.AttachmentName("b")] = false }, ReasonReplacementPending},
		"needs no attaching": {func(p *placement) { p.attached = nil }, ""},
		"mid-migration": {func(p *placement) {
			p.longhorn = map[string]longhorn.State{"h": {Presence: longhorn.Present, Name: "h", Node: "a", MigrationNode: "b"}}
		}, longhorn.ReasonMigrating},
	} {
		replacement := newPod("db", "StatefulSet")
		replacement.Spec.NodeName = "b"
		p := &placement{
			restarts: map[types.NamespacedName]bool{key: true}, users: map[types.NamespacedName][]*corev1.Pod{key: {replacement}},
			volumes: map[types.NamespacedName]volume.Volume{key: disk}, attached: map[string]bool{disk.AttachmentName("b"): true},
		}
		tc.change(p)
		got := plan{blockers: p.blockers("a", withWorkloads(nil, []*corev1.Pod{newPod("db", "StatefulSet")}))}.reasons()
		if tc.want == "" && len(got) > 0 || tc.want != "" && !slices.Contains(got, tc.want) {
			t.Errorf("%s: blocked by %v, want %q", name, got, tc.want)
		}
	}
}
