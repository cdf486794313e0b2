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
			var listed managedProcess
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
