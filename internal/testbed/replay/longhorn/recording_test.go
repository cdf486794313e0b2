package longhorn

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

var (
	writeLine = regexp.MustCompile(`^ *[\d.]+ [^# ]+ +(\w+) ?([^@:]*)@?([^:]*): (.*)`)
	stateLine = regexp.MustCompile(`^    (\w+) (\S+): ?(.*)`)
)

// recording reads the trace of a scenario, if the recordings are at hand.
func recording(t *testing.T, scenario string) (r run, found bool) {
	t.Helper()
	upstream := os.Getenv("BELAY_UPSTREAM")
	if upstream == "" || scenario == "" {
		return r, false
	}
	paths, _ := filepath.Glob(filepath.Join(upstream, "observed/longhorn/traces", scenario+"-*.txt"))
	if len(paths) != 1 {
		t.Fatalf("scenario %s has traces %q, want one", scenario, paths)
	}
	text, err := os.ReadFile(paths[0])
	if err != nil {
		t.Fatal(err)
	}
	originals, ended := map[string]bool{}, false
	for line := range strings.Lines(string(text)) {
		ended = ended || strings.Contains(line, "end state")
		if m := stateLine.FindStringSubmatch(line); m != nil && ended {
			addObject(&r.end, m[1], m[2], m[3])
		} else if m != nil && len(r.history) == 0 {
			originals[m[2]] = true
		}
		if m := writeLine.FindStringSubmatch(line); m != nil {
			subject := m[1] + ":"
			switch m[1] {
			case "Engine":
				subject = "Engine " + m[2]
			case "Replica":
				subject = replicaSubject(originals[m[2]], m[3])
			}
			r.history = append(r.history, change{subject, strings.Fields(m[4])})
		}
	}
	return r, true
}

func addObject(s *longhorn.State, kind, name, text string) {
	f := map[string]string{}
	for _, field := range strings.Fields(text) {
		if key, value, _ := strings.Cut(field, "="); value != "-" {
			f[key] = value
		}
	}
	spec := longhorn.InstanceSpec{NodeID: f["nodeID"], Active: f["active"] == "true", DesireState: f["desire"]}
	status := longhorn.InstanceStatus{CurrentState: f["current"]}
	switch kind {
	case "Engine":
		e := &longhorn.Engine{Spec: longhorn.EngineSpec{InstanceSpec: spec}, Status: longhorn.EngineStatus{InstanceStatus: status}}
		e.Name = name
		s.Engines = append(s.Engines, e)
	case "Replica":
		s.Replicas = append(s.Replicas, &longhorn.Replica{
			Spec: longhorn.ReplicaSpec{InstanceSpec: spec, EngineName: f["engineName"], FailedAt: f["failed"]}, Status: status,
		})
	case "Volume":
		s.Volume = &longhorn.Volume{
			Spec: longhorn.VolumeSpec{NodeID: f["spec.nodeID"], MigrationNodeID: f["spec.migrationNodeID"]},
			Status: longhorn.VolumeStatus{
				CurrentNodeID: f["currentNodeID"], CurrentMigrationNodeID: f["currentMigrationNodeID"], State: f["state"], Robustness: f["robustness"],
			},
		}
		s.Volume.Name = name
	case "VolumeAttachment":
		tickets, answers := map[string]longhorn.Ticket{}, map[string]longhorn.TicketStatus{}
		for key, value := range f {
			part, node, _ := strings.Cut(strings.TrimSuffix(key, "]"), "[")
			switch id := longhorn.TicketID(name, node); part {
			case "spec":
				tickets[id] = longhorn.NewTicket(id, longhorn.TicketCSI, node, false)
			case "status":
				answers[id] = longhorn.TicketStatus{Satisfied: strings.HasPrefix(value, "satisfied=true")}
			}
		}
		s.Attachment = &longhorn.Attachment{Spec: longhorn.AttachmentSpec{Tickets: tickets}, Status: longhorn.AttachmentStatus{Tickets: answers}}
	}
}
