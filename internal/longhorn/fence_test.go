package longhorn

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/storagefence"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

func TestWhatAFenceRefuses(t *testing.T) {
	for want, change := range map[string]func(*dataPlane){
		"":                      func(*dataPlane) {},
		"v2 data engine":        func(d *dataPlane) { d.volume.Spec.DataEngine = "v2" },
		"no such volume":        func(d *dataPlane) { d.volume = nil },
		"deleting it":           func(d *dataPlane) { d.volume.DeletionTimestamp = &metav1.Time{} },
		"over NFS":              func(d *dataPlane) { d.volume.Spec.AccessMode = "rwx" },
		"being migrated":        func(d *dataPlane) { d.volume.Status.CurrentMigrationNodeID = "b" },
		"migrated or":           func(d *dataPlane) { d.engines = append(d.engines, d.engines[0]) },
		"or upgraded":           func(d *dataPlane) { d.replicas = append(d.replicas, d.replicas[1]) },
		"b is being rebuilt":    func(d *dataPlane) { d.engines[0].Status.Modes["b"] = "WO" },
		"c is being rebuilt":    func(d *dataPlane) { d.replicas[2].Spec.HealthyAt = "" },
		`"backup-controller"`:   func(d *dataPlane) { d.tickets.Spec.Tickets["x"] = lh.Ticket{Type: "backup-controller", NodeID: "a"} },
		"not attached":          func(d *dataPlane) { clear(d.tickets.Spec.Tickets) },
		"cordoned or not Ready": func(d *dataPlane) { d.cordoned = map[string]bool{"b": true, "c": true} },
		"no UUID":               func(d *dataPlane) { d.replicas[1].Status.UUID = "" },
		"no healthy replica":    func(d *dataPlane) { d.replicas = d.replicas[:1] },
		"replica on a Ready":    func(d *dataPlane) { d.ready["b"], d.replicas[2].Spec.FailedAt = false, "then" },
		"no healthy replica on": func(d *dataPlane) { d.engines[0].Status.Modes["b"], d.ready["c"] = "ERR", false },
	} {
		d := newModel(false, true).plane()
		change(d)
		if survivors, got := d.admit("a"); !strings.Contains(got, want) || (want == "") != (len(survivors) == 2) {
			t.Errorf("got %q and the survivors %v; want %q", got, survivors, want)
		}
	}
}

// Each of these is what Longhorn also shows of a process that lives.
func TestWhatProvesThatAProcessHasEnded(t *testing.T) {
	stopped := func(d *dataPlane) {
		r := d.replicas[1]
		r.Spec.DesireState, r.Status.State, r.Status.UUID, r.Status.InstanceManager = "stopped", "stopped", "", ""
	}
	unlisted := func(d *dataPlane) { stopped(d); delete(d.managers["b"].Status.Replicas, "b") }
	for name, tc := range map[string]struct {
		change func(*dataPlane)
		proven bool
	}{
		"the same UUID":                 {change: func(*dataPlane) {}},
		"a UUID that its manager lacks": {change: func(d *dataPlane) { d.replicas[1].Status.UUID = "new" }},
		"stopped, and still listed":     {change: stopped},
		"its manager is unknown":        {change: func(d *dataPlane) { unlisted(d); d.managers["b"].Status.State = "unknown" }},
		"its manager has gone":          {change: func(d *dataPlane) { stopped(d); delete(d.managers, "b") }},
		"its node is not Ready":         {change: func(d *dataPlane) { unlisted(d); d.ready["b"] = false }},
		"stopped":                       {change: unlisted, proven: true},
		"replaced": {proven: true, change: func(d *dataPlane) {
			var listed lh.Instance
			listed.Status.UUID, d.replicas[1].Status.UUID = "new", "new"
			d.managers["b"].Status.Replicas["b"] = listed
		}},
	} {
		d := newModel(false, true).plane()
		survivors, _ := d.admit("a")
		tc.change(d)
		if why := d.unproven(storagefence.Volume{Survivors: survivors[:1]}); (why == "") != tc.proven {
			t.Errorf("%s: it says %q", name, why)
		}
	}
}

// disowned is a volume whose fence has failed the replica on node a, and has yet to cut it.
func disowned() (*dataPlane, storagefence.Volume) {
	d, v := newModel(true, true).plane(), storagefence.Volume{Handle: simVolume, ID: simFence}
	v.Survivors, _ = d.admit("a")
	own := d.replicas[0]
	own.Spec.HealthyAt, own.Spec.FailedAt, own.Annotations = "", "now", map[string]string{annotationFence: v.ID}
	return d, v
}

func TestTheMaintenanceTicketAvoidsCordonedNodes(t *testing.T) {
	d, v := disowned()
	spare := *d.managers["b"]
	spare.Spec.NodeID, d.managers["d"], d.ready["d"], d.cordoned = "d", &spare, true, map[string]bool{}
	for _, want := range []string{"b", "c", "d", ""} {
		if m := d.next("a", v, false); m.holdOn != want || (want == "") != (m.waiting == noHost) {
			t.Errorf("with %v cordoned, got %+v", d.cordoned, m)
		}
		d.cordoned[want] = true
	}
}

func TestAFenceLeavesAVolumeThatANewGuestHas(t *testing.T) {
	d, v := disowned()
	d.tickets.Annotations, d.volume.Spec.NodeID = map[string]string{annotationFence: v.ID}, "b"
	d.tickets.Spec.Tickets = map[string]lh.Ticket{TicketID(simVolume, "b"): {Type: TicketCSI, NodeID: "b"}}
	d.replicas[2].Spec.HealthyAt = "rebuilt"
	for _, ended := range []bool{false, true} {
		if m := d.next("a", v, ended); m.disown != nil || m.salvage != nil || m.holdOn != "" || ended != (m.stage == storagefence.Lifted) {
			t.Errorf("ended %t: got %+v", ended, m)
		}
	}
}

func TestARevivedReplicaIsDisownedAgain(t *testing.T) {
	d, v := disowned()
	d.tickets.Annotations = map[string]string{annotationFence: v.ID}
	own := d.replicas[0]
	d.replicas[1].Spec.FailedAt, d.replicas[2].Spec.FailedAt = "now", "now"
	if m := d.next("a", v, true); !strings.Contains(m.remedy, "spec.healthyAt") {
		t.Errorf("with no survivor, got %+v", m)
	}
	own.Spec.HealthyAt = "again"
	for _, ended := range []bool{false, true} {
		if m := d.next("a", v, ended); m.disown != own {
			t.Errorf("ended %t: got %+v", ended, m)
		}
	}
	// Without the cut, the node's guest can use it once Longhorn has salvaged it.
	uncut, _ := disowned()
	uncut.replicas = d.replicas
	for failedAt, want := range map[string]*process{"now": own, "": nil} {
		own.Spec.FailedAt = failedAt
		if m := uncut.next("a", v, false); m.disown != want {
			t.Errorf("uncut, and failed at %q: got %+v", failedAt, m)
		}
	}
	// An operator follows the remedy, and Longhorn salvages it.
	own.Annotations, own.Spec.FailedAt = nil, ""
	if m := d.next("a", v, true); m.disown == own || m.disown == nil {
		t.Errorf("after the remedy, got %+v", m)
	}
}

func TestOnlyTheFencesOwnSalvageIsWithdrawn(t *testing.T) {
	for name, change := range map[string]func(*dataPlane){
		"":           func(*dataPlane) {},
		"not ours":   func(d *dataPlane) { d.engines[0].Annotations = nil },
		"faulted":    func(d *dataPlane) { d.volume.Status.Robustness = "faulted" },
		"restarting": func(d *dataPlane) { d.engines[0].Status.State = "stopped" },
		"begun":      func(d *dataPlane) { d.replicas[0].Annotations = d.engines[0].Annotations },
	} {
		d := newModel(false, true).plane()
		d.volume.Status.Robustness, d.engines[0].Spec.SalvageRequested, d.engines[0].Annotations = "healthy", true, map[string]string{annotationFence: simFence}
		change(d)
		if m := d.undo("a", storagefence.Volume{Handle: simVolume, ID: simFence}, false); (m.unsalvage != nil) != (name == "") {
			t.Errorf("%q: got %+v", name, m)
		}
	}
}
