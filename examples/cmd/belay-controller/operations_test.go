package main

import (
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/examples/internal/operations"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/testbed"
)

func TestEachOperationIsARoleWithATimeout(t *testing.T) {
	s := newSite(t)
	image := cancellation.Subject{UID: rig.CreateImage(s.Cell, "iso")}
	controller(operations.Names(), "--import-timeout=1s").Start(s.Cell)
	expectAborted(t, s.AwaitOutcome(image.Operation("import", 1).UID), cancellation.CauseDeadline)
}

func TestAMaintenanceIsAbortedOnTime(t *testing.T) {
	testbed.Long(t)
	s := newSite(t)
	m := s.PrepareMaintenance(time.Hour)
	m.GoHalfWay()
	controller([]string{"migration", "evacuation", "maintenance"}, "--maintenance-timeout=1s").Start(s.Cell)
	node, err := s.Kube.CoreV1().Nodes().Get(s.Context(), s.Nodes[0], metav1.GetOptions{})
	s.Must(err)
	expectAborted(t, s.AwaitOutcome(cancellation.Subject{UID: node.UID}.Operation("maintenance", 1).UID), cancellation.CauseDeadline)
	if s.CheckSettledOn(node.Name); m.Stopped.RunsOn() == "" {
		t.Errorf("want it running: %s", m.Stopped)
	}
}
