package longhorn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

// fewVolumes is the most that are read by name; more are listed.
const fewVolumes = kube.AtOnce

var errNotInstalled = fmt.Errorf("no CRDs of longhorn.io: %w", volume.ErrBackendAbsent)

// objects are the results of the requests, not yet joined.
type objects struct {
	attachments []*lh.Attachment
	volumes     []*lh.Volume
	engines     []*lh.Engine
	frontends   []*lh.Frontend
	replicas    []*lh.Replica
	nodes       []*lh.Node
	managers    []*corev1.Pod
	// frontendsRead is false with no v2 volume, and before Longhorn 1.12.
	frontendsRead bool
}

func (b *Backend) read(ctx context.Context, handles []string) (map[string]State, error) {
	if slices.Contains(handles, "") {
		return nil, errors.New("read a Longhorn volume: the handle is empty")
	}
	found, err := b.fetch(ctx, handles)
	if err != nil {
		return nil, err
	}
	states := found.join(b.namespace, handles)
	// Every installation has Nodes. Without this, a wrong namespace would read
	// as "no such volume", and so as "detached".
	if len(found.volumes) == 0 && len(found.nodes) == 0 {
		return nil, kube.InvalidWithRemedy(belay.Ref{Kind: "Namespace", Name: b.namespace},
			errors.New("it has no Longhorn node, so Host.LonghornNamespace is wrong"), "Set that, or the flag --longhorn-namespace, to where Longhorn runs.")
	}
	return states, nil
}

// fetch reads in the order in which Longhorn reacts, so that no effect is older
// than its cause, and a write guarded by the tickets' version covers the rest.
func (b *Backend) fetch(ctx context.Context, handles []string) (found objects, err error) {
	if mustList(handles) {
		handles = nil
	}
	found.attachments, err = byName(ctx, b, lh.Attachments, handles)
	if err != nil && !errors.Is(err, kube.ErrNotServed) {
		return found, err
	}
	ticketsErr := err
	found.volumes, err = byName(ctx, b, lh.Volumes, handles)
	if ticketsErr != nil && errors.Is(err, kube.ErrNotServed) {
		return found, errNotInstalled
	}
	if err = cmp.Or(ticketsErr, err); err != nil {
		return found, err
	}
	if found.engines, err = byLabel(ctx, b, lh.Engines, handles); err != nil {
		return found, err
	}
	if slices.ContainsFunc(found.volumes, isV2) {
		found.frontends, err = byLabel(ctx, b, lh.Frontends, handles)
		if found.frontendsRead = err == nil; err != nil && !errors.Is(err, kube.ErrNotServed) {
			return found, err
		}
	}
	if found.replicas, err = byLabel(ctx, b, lh.Replicas, handles); err != nil {
		return found, err
	}
	if found.nodes, err = lh.Nodes.List(ctx, b.client, b.namespace, kube.All); err != nil {
		return found, err
	}
	found.managers, err = kube.Pods.List(ctx, b.client, b.namespace, kube.Label(lh.LabelApp, lh.AppManager))
	return found, err
}

// mustList reports whether the handles are many, or one is such as no request may hold.
// Nothing checks what a PersistentVolume gives as its handle.
func mustList(handles []string) bool {
	return len(handles) > fewVolumes || slices.ContainsFunc(handles, func(handle string) bool { return len(validation.IsValidLabelValue(handle)) > 0 })
}

func isV2(v *lh.Volume) bool { return v.Spec.DataEngine == "v2" }

// runsOn returns the node of a v2 engine or frontend. Longhorn blanks spec.nodeID to
// stop one, and its owner then still has it.
func runsOn(node, owner, phase string, deleting bool) string {
	if node == "" && (deleting || phase != "" && phase != "stopped") {
		return owner
	}
	return node
}

func byName[T any](ctx context.Context, b *Backend, kind kube.Resource[T], handles []string) ([]*T, error) {
	if len(handles) == 0 {
		return kind.List(ctx, b.client, b.namespace, kube.All)
	}
	return kind.GetEach(ctx, b.client, b.namespace, distinct(handles))
}

func byLabel[T any](ctx context.Context, b *Backend, kind kube.Resource[T], handles []string) ([]*T, error) {
	if len(handles) == 0 {
		return kind.List(ctx, b.client, b.namespace, kube.All)
	}
	return kind.Labelled(ctx, b.client, b.namespace, lh.LabelVolume, handles)
}

// join groups the objects by volume: those named, or else all.
func (o objects) join(namespace string, handles []string) map[string]State {
	down := o.managersDown()
	all := make(map[string]*State, len(o.volumes))
	of := func(name string) *State {
		if all[name] == nil {
			all[name] = &State{Namespace: namespace, Name: name, Presence: NoSuchVolume, ManagersDown: down}
		}
		return all[name]
	}
	v2 := map[string]bool{}
	for _, v := range o.volumes {
		v2[v.Name] = isV2(v)
		of(v.Name).setVolume(v)
		of(v.Name).HasFrontends = isV2(v) && o.frontendsRead
	}
	for _, a := range o.attachments {
		of(a.Name).setTickets(a)
	}
	rebuilding := map[string]bool{}
	for _, e := range o.engines {
		s := of(cmp.Or(e.Labels[lh.LabelVolume], e.Spec.VolumeName))
		node := e.Spec.NodeID
		if v2[s.Name] {
			node = runsOn(node, e.Status.OwnerID, e.Status.CurrentState, e.DeletionTimestamp != nil)
		}
		s.Engines = append(s.Engines, Engine{
			Name: e.Name, Node: node, Active: e.Spec.Active, Deleting: e.DeletionTimestamp != nil,
			Phase: e.Status.CurrentState, read: versionOf(e),
		})
		for replica, mode := range e.Status.ReplicaModeMap {
			if mode == "WO" {
				rebuilding[replica] = true
			}
		}
	}
	for _, f := range o.frontends {
		s, deleting := of(cmp.Or(f.Labels[lh.LabelVolume], f.Spec.VolumeName)), f.DeletionTimestamp != nil
		s.Frontends = append(s.Frontends, Frontend{
			Name: f.Name, Node: runsOn(f.Spec.NodeID, f.Status.OwnerID, f.Status.CurrentState, deleting), Engine: f.Spec.EngineName,
			Active: f.Spec.Active, Deleting: deleting, Phase: f.Status.CurrentState, Endpoint: f.Status.Endpoint,
		})
	}
	for _, r := range o.replicas {
		s := of(cmp.Or(r.Labels[lh.LabelVolume], r.Spec.VolumeName))
		s.Replicas = append(s.Replicas, Replica{
			Name: r.Name, Node: r.Spec.NodeID, Engine: r.Spec.EngineName, MigrationEngine: r.Spec.MigrationEngineName,
			Active: r.Spec.Active, Deleting: r.DeletionTimestamp != nil, Rebuilding: rebuilding[r.Name],
		})
	}
	states := map[string]State{}
	for _, handle := range handles {
		states[handle] = *of(handle)
	}
	if len(handles) == 0 {
		for name, s := range all {
			states[name] = *s
		}
	}
	return states
}

func (s *State) setVolume(v *lh.Volume) {
	s.Presence, s.Deleting, s.volumeRead = Present, v.DeletionTimestamp != nil, versionOf(v)
	s.Shared = v.Spec.AccessMode == "rwx" && !v.Spec.Migratable
	s.StrictLocal = v.Spec.DataLocality == "strict-local"
	s.Phase, s.Robustness, s.Owner = v.Status.State, v.Status.Robustness, v.Status.OwnerID
	s.Node, s.MigrationNode = v.Spec.NodeID, v.Spec.MigrationNodeID
	s.CurrentNode, s.CurrentMigrationNode = v.Status.CurrentNodeID, v.Status.CurrentMigrationNodeID
	s.EngineNode, s.Switchover = v.Status.CurrentEngineNodeID, v.Status.SwitchoverState
}

func (s *State) setTickets(a *lh.Attachment) {
	s.ticketsRead = versionOf(a)
	s.LastLocked, _, _ = strings.Cut(a.Annotations[lh.AnnotationLastLock], "/")
	for id, t := range a.Spec.Tickets {
		status := a.Status.Tickets[id]
		ticket := Ticket{
			ID: id, Type: t.Type, Node: t.NodeID, FrontendDisabled: t.Parameters["disableFrontend"] == "true",
			// An answer to an earlier generation is no answer to this one.
			Satisfied: status.Satisfied && status.Generation == t.Generation,
		}
		if !ticket.Satisfied {
			ticket.Why = status.Conditions.Get("Satisfied").Text()
		}
		s.Tickets = append(s.Tickets, ticket)
	}
	for id := range a.Status.Tickets {
		if _, requested := a.Spec.Tickets[id]; !requested {
			s.Tickets = append(s.Tickets, Ticket{ID: id, Withdrawn: true})
		}
	}
	slices.SortFunc(s.Tickets, func(a, b Ticket) int { return cmp.Compare(a.ID, b.ID) })
}

// managersDown asks both Longhorn's Nodes and the managers' pods: when every
// manager is down, none is left to say so.
func (o objects) managersDown() map[string]string {
	ready := map[string]bool{}
	for _, pod := range o.managers {
		ready[pod.Spec.NodeName] = ready[pod.Spec.NodeName] || slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
		})
	}
	down := map[string]string{}
	for _, node := range o.nodes {
		condition := node.Status.Conditions.Get("Ready")
		podReady, hasPod := ready[node.Name]
		switch {
		case condition.Status == "False" && condition.Reason != "KubernetesNodePressure":
			down[node.Name] = fmt.Sprintf("Longhorn reports that node as not ready (%s)", condition.Reason)
		case !hasPod:
			down[node.Name] = "it has no pod"
		case !podReady:
			down[node.Name] = "its pod is not Ready"
		}
	}
	return down
}
