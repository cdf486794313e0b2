package explain

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

// Status is everything that is stuck at one time.
type Status struct {
	Time metav1.Time `json:"time"`
	// Findings are ordered by severity, then by how much they hold up, then by age.
	Findings []Finding `json:"findings"`
	// Hidden is what could not be read. Nothing is concluded from it.
	Hidden []authorizationv1.ResourceAttributes `json:"hidden,omitempty"`
	// OpenTokens counts the tokens that have no outcome. It is nil if they were not read.
	OpenTokens *int `json:"openTokens,omitempty"`
	// NodesWithoutFencer counts the Ready nodes that no fencer has read as on during this
	// boot. It is nil for a namespace, and if that was not read.
	NodesWithoutFencer *int `json:"nodesWithoutFencer,omitempty"`
}

// Finding is one cause, with all that waits for it.
type Finding struct {
	// Severity is Critical if a guest is down or has lost a disk, Stuck if an operation does
	// not end, and Warning if nothing waits for it yet.
	Severity string `json:"severity"`
	belay.Blocker
	// Since is when the wait began. It is zero if nothing in the cluster says.
	Since   metav1.Time `json:"since"`
	HoldsUp []belay.Ref `json:"holdsUp,omitempty"`
}

// The severities, worst first.
const severityCritical, severityStuck, severityWarning = "Critical", "Stuck", "Warning"

var severities = []string{severityCritical, severityStuck, severityWarning}

func severityOf(reason belay.Reason) string {
	switch reason {
	case belay.ReasonFencingRequired, ReasonNotFailedOver, ReasonPausedOnError, ReasonManualRecovery, "GuestUnlocated", longhorn.ReasonNotServing,
		longhorn.ReasonMigrationStalled, volume.ReasonDiskUnmounted, volume.ReasonNotPublished, volume.ReasonBackendVolumeMissing:
		return severityCritical
	case reasonDistrusted, reasonUnverified, reasonNodeNotReady:
		return severityWarning
	}
	return severityStuck
}

// Status returns what is stuck in a namespace or, if that is empty, in the cluster. Unlike
// a [Tree] it leaves out what is merely under way, so a healthy cluster has no finding.
//
// It lists each resource once, in pages, and reads more only about what seems stuck.
func (e *Explainer) Status(ctx context.Context, namespace string) (*Status, error) {
	if namespace != "" && len(validation.IsDNS1123Label(namespace)) > 0 {
		return nil, fmt.Errorf("%q is not the name of a namespace", namespace)
	}
	s := e.snapshot(ctx)
	if err := s.readAhead(namespace); err != nil {
		return nil, err
	}
	f := &findings{s: s, index: map[belay.Blocker]int{}, causing: map[belay.Ref][]int{}}
	status := &Status{Time: metav1.NewTime(s.now)}
	f.addWorkloads(namespace)
	f.addVolumes(namespace)
	f.addBackups(namespace)
	status.NodesWithoutFencer = f.addNodes(namespace)
	status.OpenTokens = f.addTokens(namespace)
	f.add(causesOf(fault, s.malformed...))
	if namespace == "" {
		for _, omitted := range s.opts.Omitted {
			s.hide(access{Namespace: omitted})
		}
	}
	if s.err != nil {
		return nil, s.err
	}
	status.Findings, status.Hidden = f.sorted(), s.unseen()
	return status, nil
}

// readAhead reads in the order in which the cluster reacts, so that no effect is seen
// without its cause: storage before attachments, and migrations before VMIs before pods.
func (s *snapshot) readAhead(namespace string) error {
	all(s, lh.Attachments, s.client.LonghornNamespace, kube.All)
	all(s, lh.Volumes, s.client.LonghornNamespace, kube.All)
	all(s, lh.Engines, s.client.LonghornNamespace, kube.All)
	all(s, lh.Replicas, s.client.LonghornNamespace, kube.All)
	all(s, kube.Attachments, "", kube.All)
	all(s, kubevirt.VMs, namespace, kube.All)
	all(s, kubevirt.Migrations, namespace, kube.All)
	all(s, kubevirt.VMIs, namespace, kube.All)
	// Without the pods there is nothing to say, and silence would pass for health.
	if _, err := kube.Pods.List(s.ctx, s.client, namespace, kube.All); err != nil {
		return cmp.Or(s.err, err)
	}
	all(s, kube.Nodes, "", kube.All)
	// A claim that was bound between these two would otherwise seem to have lost its volume.
	claims := all(s, kube.Claims, namespace, kube.All)
	all(s, kube.Volumes, "", kube.All)
	if namespace == "" {
		s.survey()
		return s.err
	}
	names := make([]string, len(claims))
	for i, claim := range claims {
		names[i] = claim.Name
	}
	s.inspect(namespace, names...)
	return s.err
}

// findings gathers causes, each once.
type findings struct {
	s   *snapshot
	all []Finding
	// index finds a cause by its reason and object, and causing by what it holds up.
	index   map[belay.Blocker]int
	causing map[belay.Ref][]int
}

func (f *findings) add(causes []cause, holdsUp ...belay.Ref) {
	for _, c := range causes {
		if !f.s.overdue(c) {
			continue
		}
		key := belay.Blocker{Reason: c.Reason, Object: c.Object}
		i, seen := f.index[key]
		if !seen {
			i, f.index[key] = len(f.all), len(f.all)
			f.all = append(f.all, Finding{Severity: severityOf(c.Reason), Blocker: c.Blocker})
			f.all[i].Remedy = afterWaiting(c.Remedy)
		}
		f.all[i].Since.Time = earliest(f.all[i].Since.Time, c.since)
		for _, ref := range holdsUp {
			f.hold(i, ref)
		}
	}
}

func (f *findings) hold(i int, ref belay.Ref) {
	if slices.Contains(f.causing[ref], i) {
		return
	}
	if f.causing[ref] = append(f.causing[ref], i); ref != f.all[i].Object {
		f.all[i].HoldsUp = append(f.all[i].HoldsUp, ref)
	}
}

func (f *findings) sorted() []Finding {
	sorted := append([]Finding{}, f.all...)
	for i := range sorted {
		slices.SortFunc(sorted[i].HoldsUp, func(a, b belay.Ref) int { return cmp.Compare(a.String(), b.String()) })
	}
	slices.SortFunc(sorted, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(slices.Index(severities, a.Severity), slices.Index(severities, b.Severity)), cmp.Compare(len(b.HoldsUp), len(a.HoldsUp)),
			a.Since.Compare(b.Since.Time), cmp.Compare(a.String(), b.String()))
	})
	return sorted
}

func (f *findings) addWorkloads(namespace string) {
	s, seen := f.s, sets.New[belay.Ref]()
	visit := func(namespace, name string) {
		if key := kubevirt.VMIs.Ref(namespace, name); !seen.Has(key) {
			seen.Insert(key)
			g := s.guest(namespace, name)
			f.add(g.causes(), g.ref())
			for _, m := range g.migrations {
				f.add(g.migrationCauses(m), kubevirt.Migrations.RefTo(m))
			}
		}
	}
	for _, vm := range all(s, kubevirt.VMs, namespace, kube.All) {
		visit(vm.Namespace, vm.Name)
	}
	for _, vmi := range all(s, kubevirt.VMIs, namespace, kube.All) {
		visit(vmi.Namespace, vmi.Name)
	}
	for _, m := range all(s, kubevirt.Migrations, namespace, kube.All) {
		visit(m.Namespace, m.Spec.VMIName)
	}
	for _, pod := range all(s, kube.Pods, namespace, kube.All) {
		switch {
		case kubevirt.IsLauncher(pod) && vmiOf(pod) != "":
			visit(pod.Namespace, vmiOf(pod))
		case !kubevirt.IsHotplug(pod) && len(kube.PodClaims(pod)) > 0:
			// A workload's own crashes are not the cluster's to explain.
			f.add(slices.DeleteFunc(s.podCauses(pod), func(c cause) bool { return c.Reason == ReasonContainerFailing }), kube.Pods.RefTo(pod))
		}
	}
}

func (f *findings) addVolumes(namespace string) {
	s := f.s
	for _, pvc := range all(s, kube.Claims, namespace, kube.All) {
		for _, r := range s.inspect(pvc.Namespace, pvc.Name) {
			causes := s.volumeCauses(r)
			// A claim may wait for its first pod for ever, so only an error counts.
			if r.Claim.State == volume.ClaimUnbound && pvc.DeletionTimestamp == nil {
				causes = dated(pvc.CreationTimestamp.Time, slices.DeleteFunc(s.unboundCauses(r), func(c cause) bool { return c.depth == waiting }))
			}
			f.add(causes, subjectOf(r))
		}
	}
	for _, r := range s.surveyed {
		if r.Claim.State == "" {
			f.add(s.volumeCauses(r), subjectOf(r))
		}
	}
}

func (f *findings) addBackups(namespace string) {
	s := f.s
	for _, snapshot := range all(s, harvester.Snapshots, namespace, kube.All) {
		f.add(s.snapshotCauses(snapshot, ""), harvester.Snapshots.RefTo(snapshot))
	}
	for _, b := range all(s, harvester.Backups, namespace, kube.All) {
		f.add(s.backupCauses(b), harvester.Backups.RefTo(b))
	}
	for _, r := range all(s, harvester.Restores, namespace, kube.All) {
		f.add(s.restoreCauses(r), harvester.Restores.RefTo(r))
	}
}

func (f *findings) addNodes(namespace string) (withoutFencer *int) {
	s, draining := f.s, sets.New[belay.Ref]()
	nodes := all(s, kube.Nodes, "", kube.All)
	for _, node := range nodes {
		d, leaving := s.drainOf(node)
		if !leaving {
			continue
		}
		holdsUp := []belay.Ref{d.ref()}
		if d.upgrade != nil {
			holdsUp = append(holdsUp, harvester.Upgrades.RefTo(d.upgrade))
		}
		for _, w := range d.waits(namespace, false) {
			draining.Insert(holdsUp...)
			f.add(w.causes, holdsUp...)
		}
	}
	if namespace != "" {
		return nil
	}
	for _, upgrade := range s.upgrades() {
		ref := harvester.Upgrades.RefTo(upgrade)
		f.add(s.upgradeCauses(upgrade, draining.Has(ref)), ref)
	}
	for _, node := range nodes {
		if !f.blames(node) {
			f.add(idleNodeCauses(node))
		}
	}
	f.add(s.storageFenceCauses(nodes))
	causes, withoutFencer := s.fencerCauses(nodes)
	f.add(causes)
	return withoutFencer
}

func (f *findings) blames(node *corev1.Node) bool {
	down := f.s.nodeCauses(node.Name)
	if len(down) == 0 {
		return false
	}
	_, found := f.index[belay.Blocker{Reason: down[0].Reason, Object: down[0].Object}]
	return found
}

func (f *findings) addTokens(namespace string) *int {
	tokens, invalid, known := f.s.tokens()
	if !known {
		return nil
	}
	if namespace == "" {
		f.add(invalid)
	}
	open := 0
	for _, t := range tokens {
		if subject := t.Subject.Ref(); namespace == "" || subject.Namespace == namespace {
			open++
			f.add(f.s.tokenCauses(t, len(f.causing[subject]) > 0), subject)
		}
	}
	return &open
}

// age is zero if it is not known.
func (f Finding) age(now time.Time) time.Duration {
	if f.Since.IsZero() {
		return 0
	}
	return max(0, now.Sub(f.Since.Time))
}
