package longhorn

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
)

// change is one write, in the notation of the recordings. Used as a pattern, it
// matches a write whose subject begins alike and which has all its fields.
type change struct {
	subject string
	fields  []string
}

func write(subject string, fields ...string) change { return change{subject, fields} }

func (pattern change) matches(c change) bool {
	return strings.HasPrefix(c.subject, pattern.subject) &&
		!slices.ContainsFunc(pattern.fields, func(field string) bool { return !slices.Contains(c.fields, field) })
}

// run is what a replay or a recording shows.
type run struct {
	history []change
	end     longhorn.State
}

// inOrder checks that the writes happen in this order, whatever comes between.
func (r run) inOrder(want []change) error {
	rest := r.history
	for n, pattern := range want {
		i := slices.IndexFunc(rest, pattern.matches)
		if i < 0 {
			return fmt.Errorf("no %v after %v", pattern, want[:n])
		}
		rest = rest[i+1:]
	}
	return nil
}

// outcome sums up an end state.
type outcome struct{ volume, engines, replicas, tickets string }

func outcomeOf(s longhorn.State, short func(string) string) outcome {
	v := s.Volume
	pair := func(wanted, is string) string {
		if wanted == is {
			return cmp.Or(is, "none")
		}
		return cmp.Or(is, "none") + "→" + cmp.Or(wanted, "none")
	}
	volume := fmt.Sprintf("%s %s on %s", v.Status.State, v.Status.Robustness, pair(v.Spec.NodeID, v.Status.CurrentNodeID))
	if migration := pair(v.Spec.MigrationNodeID, v.Status.CurrentMigrationNodeID); migration != "none" {
		volume += ", migrating to " + migration
	}
	instance := func(spec longhorn.InstanceSpec, status longhorn.InstanceStatus) string {
		if spec.Active {
			return pair(spec.DesireState, status.CurrentState)
		}
		return pair(spec.DesireState, status.CurrentState) + " inactive"
	}
	var engines, replicas, tickets []string
	for _, e := range s.Engines {
		engines = append(engines, fmt.Sprintf("%s %s on %s", e.Name, instance(e.Spec.InstanceSpec, e.Status.InstanceStatus), cmp.Or(e.Spec.NodeID, "none")))
	}
	counts := map[string]int{}
	for _, r := range s.Replicas {
		state := instance(r.Spec.InstanceSpec, r.Status)
		if r.Spec.FailedAt != "" {
			state += " failed"
		}
		counts[state+" of "+r.Spec.EngineName]++
	}
	for _, kind := range slices.Sorted(maps.Keys(counts)) {
		replicas = append(replicas, fmt.Sprint(counts[kind], " ", kind))
	}
	for _, node := range s.CSINodes() {
		if !s.Satisfied(longhorn.TicketID(v.Name, node)) {
			node += " waiting"
		}
		tickets = append(tickets, node)
	}
	join := func(parts []string) string { return short(strings.Join(parts, ", ")) }
	return outcome{short(volume), join(engines), join(replicas), join(tickets)}
}

// replicaSubject tells the replicas that a scenario began with from their clones.
func replicaSubject(original bool, node string) string {
	if original {
		return "Replica original " + node
	}
	return "Replica clone " + node
}

// history returns the writes to the volume's objects since it was first attached.
func (p *play) history() []change {
	var history []change
	for _, entry := range p.Journal.Entries() {
		if entry.Revision <= p.began || entry.Object.GetLabels()[longhorn.VolumeLabel] != vol {
			continue
		}
		subject, now := p.describe(entry, entry.Object)
		_, before := p.describe(entry, entry.Old)
		c := change{subject: p.short(subject)}
		switch {
		case entry.Gone:
			c.fields = append(c.fields, "removed")
		case entry.Old == nil:
			c.fields = append(c.fields, "created")
		case entry.Deleting():
			c.fields = append(c.fields, "deleting=yes")
		}
		for key, value := range now {
			if value != before[key] {
				c.fields = append(c.fields, p.short(key+"="+cmp.Or(value, "-")))
			}
		}
		history = append(history, c)
	}
	return history
}

func decode[T any](p *play, object metav1.Object) *T {
	decoded, err := longhorn.Decode[T](object.(*unstructured.Unstructured))
	p.Must(err)
	return decoded
}

func (p *play) describe(entry testbed.Entry, object metav1.Object) (subject string, fields map[string]string) {
	if object == nil {
		return "", nil
	}
	instance := func(spec longhorn.InstanceSpec, status longhorn.InstanceStatus) map[string]string {
		return map[string]string{"nodeID": spec.NodeID, "active": fmt.Sprint(spec.Active), "desire": spec.DesireState, "current": status.CurrentState}
	}
	switch entry.Resource {
	case longhorn.Volumes:
		v := decode[longhorn.Volume](p, object)
		return "Volume:", map[string]string{
			"spec.nodeID": v.Spec.NodeID, "spec.migrationNodeID": v.Spec.MigrationNodeID,
			"currentNodeID": v.Status.CurrentNodeID, "currentMigrationNodeID": v.Status.CurrentMigrationNodeID,
			"state": v.Status.State, "robustness": v.Status.Robustness, "ownerID": v.Status.OwnerID,
		}
	case longhorn.Engines:
		e := decode[longhorn.Engine](p, object)
		return "Engine " + e.Name, instance(e.Spec.InstanceSpec, e.Status.InstanceStatus)
	case longhorn.Replicas:
		r := decode[longhorn.Replica](p, object)
		fields = instance(r.Spec.InstanceSpec, r.Status)
		if r.Spec.FailedAt != "" {
			fields["failed"] = "yes"
		}
		return replicaSubject(p.originals[r.Name], r.Spec.NodeID), fields
	}
	a := decode[longhorn.Attachment](p, object)
	fields = map[string]string{}
	for _, node := range p.Nodes {
		id, spec, status := longhorn.TicketID(vol, node), "", ""
		if ticket, ok := a.Spec.Tickets[id]; ok {
			spec = fmt.Sprint("gen", ticket.Generation)
		}
		if answer, ok := a.Status.Tickets[id]; ok {
			status = fmt.Sprintf("satisfied=%t,gen%d", answer.Satisfied, answer.Generation)
		}
		fields["spec["+node+"]"], fields["status["+node+"]"] = spec, status
	}
	return "VolumeAttachment:", fields
}

// flushJournal waits until the journal has every write so far: each kind's watch
// delivers in order, so it is enough to see one more write to each.
func (p *play) flushJournal() {
	p.t.Helper()
	s := p.lh.Cached(vol)
	for resource, name := range map[schema.GroupVersionResource]string{
		longhorn.Volumes: vol, longhorn.Attachments: vol, longhorn.Engines: s.Engines[0].Name, longhorn.Replicas: s.Replicas[0].Name,
	} {
		p.Must(p.patch(resource, name, `{"metadata":{"annotations":{"end":"true"}}}`))
		p.Await("the journal to catch up", func(e testbed.Entry) bool { return e.Is(resource, name) && e.Object.GetAnnotations()["end"] != "" })
	}
}
