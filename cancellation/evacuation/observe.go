package evacuation

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/annotations"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/upstream/medik8s"
)

// records are the migrations and their tokens, by the key of their VMI.
type records struct {
	migrations map[types.NamespacedName][]*kubevirt.Migration
	tokens     map[types.NamespacedName][]cancellation.Token
}

// observe reads migrations before VMIs. A migration that finishes in between then
// shows as unfinished, and never as absent for a VM that seems not to have moved.
func (c *Controller) observe(ctx context.Context, node string, record bool) (*snapshot, error) {
	if problems := validation.IsDNS1123Subdomain(node); len(problems) > 0 {
		return nil, fmt.Errorf("%q is not the name of a node: %s", node, problems[0])
	}
	s := &snapshot{opts: c.opts, node: node}
	strategy, err := c.observeNode(ctx, s)
	if err != nil {
		return nil, err
	}
	migrations, err := kubevirt.Migrations.List(ctx, c.client, c.opts.Namespace, kube.All)
	if err != nil {
		return nil, err
	}
	r := records{migrations: map[types.NamespacedName][]*kubevirt.Migration{}}
	for _, m := range migrations {
		vm := types.NamespacedName{Namespace: m.Namespace, Name: m.Spec.VMIName}
		r.migrations[vm] = append(r.migrations[vm], m)
	}
	if r.tokens, err = c.observeTokens(ctx, s, record); err != nil {
		return nil, err
	}
	onNode := kube.All
	if len(validation.IsValidLabelValue(node)) == 0 {
		onNode = kube.Label(kubevirt.LabelNodeName, node)
	}
	vmis, err := kubevirt.VMIs.List(ctx, c.client, c.opts.Namespace, onNode)
	if err != nil {
		return nil, err
	}
	for _, vmi := range vmis {
		if vmi.Status.NodeName == node && !vmi.Ending() {
			s.guests = append(s.guests, r.guest(vmi, strategy))
		}
	}
	return s, c.observeRepeats(ctx, s, r, migrations)
}

// observeNode returns the cluster's default eviction strategy.
func (c *Controller) observeNode(ctx context.Context, s *snapshot) (string, error) {
	settings, err := kubevirt.Installations.List(ctx, c.client, c.opts.KubeVirtNamespace, kube.All)
	if err != nil {
		return "", err
	}
	cr := &kubevirt.Installation{}
	if len(settings) > 0 {
		cr = settings[0]
	}
	s.settings = kubevirt.Installations.RefTo(cr)
	s.drainKey = cmp.Or(cr.Spec.Configuration.Migrations.NodeDrainTaintKey, kubevirt.DefaultDrainTaintKey)
	node, err := kube.Nodes.Get(ctx, c.client, "", s.node)
	if node == nil {
		return "", err
	}
	s.nodeUID, s.tainted = node.UID, hasTaint(node, s.drainKey)
	s.upgrading = harvester.Upgrading(node)
	s.silent = slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionUnknown
	})
	s.maintenanceMode = harvester.DrainRequested(node)
	s.withdrawn = node.Annotations[annotations.MaintenanceWithdrawn] != "" && !s.maintenanceMode && !s.upgrading
	maintenances, err := medik8s.Maintenances.List(ctx, c.client, "", kube.All)
	if kube.UnlessAbsent(err) != nil {
		return "", err
	}
	for _, m := range maintenances {
		if m.Spec.NodeName == s.node && m.DeletionTimestamp == nil {
			s.maintenance = append(s.maintenance, medik8s.Maintenances.RefTo(m))
		}
	}
	return cr.Spec.Configuration.EvictionStrategy, nil
}

func hasTaint(node *corev1.Node, key string) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == key && t.Effect == corev1.TaintEffectNoSchedule })
}

// observeTokens finds the drain's token, records a pending cancel if it may, and
// returns the migrations' tokens.
func (c *Controller) observeTokens(ctx context.Context, s *snapshot, record bool) (map[types.NamespacedName][]cancellation.Token, error) {
	all, err := c.tokens.List(ctx)
	// Another subject's malformed token must not hold up this node.
	if err != nil && !kube.IsInvalid(err) {
		return nil, err
	}
	if s.now, err = c.tokens.Now(ctx); err != nil {
		return nil, err
	}
	byVM := map[types.NamespacedName][]cancellation.Token{}
	// A node is drained many times, and a settled token stays for a while. So do
	// the children of one that was deleted, which must not pass for the next one's.
	series, drains := string(s.nodeUID)+"-drain-", 0
	for _, token := range all {
		drains = max(drains, serial(token.Subject.UID, series), serial(token.Parent, series))
		switch subject := token.Subject; {
		case subject.Kind == kubevirt.Migrations.Kind:
			vm := types.NamespacedName{Namespace: subject.Namespace, Name: token.Facts[kubevirt.FactVM]}
			byVM[vm] = append(byVM[vm], token)
		case s.isFor(token):
			s.parent = subject.UID
		case subject.Ref() != s.ref():
		case token.Settled():
			s.last = token
		default:
			s.drain = token
		}
	}
	s.nextDrain = types.UID(series + strconv.Itoa(drains+1))
	if s.drain.State == "" {
		return byVM, nil
	}
	s.children = slices.DeleteFunc(all, func(t cancellation.Token) bool { return t.Parent != s.drain.Subject.UID })
	if cause, pending := s.drain.Pending(s.now); pending && s.drain.State == cancellation.Active {
		s.drain.State, s.drain.Cause = cancellation.Cancelled, cause
		if record {
			s.drain, err = c.tokens.Resolve(ctx, s.drain.Subject.UID)
		}
	}
	return byVM, err
}

// isFor reports whether the token is that of the maintenance which drains the node. One
// that was cancelled is not the parent of a later drain, even if nobody finishes its abort.
func (s *snapshot) isFor(token cancellation.Token) bool {
	uid, operation := leases.SplitUID(token.Subject.UID)
	return uid == s.nodeUID && strings.HasPrefix(operation, annotations.MaintenanceOperation+"-") && !token.Settled() &&
		(s.withdrawn && s.now.Sub(token.Cause.At) < harvester.DrainTimeout+time.Minute || s.maintenanceMode && token.State == cancellation.Active)
}

// serial returns the number of a drain in the series, and 0 for any other UID.
func serial(uid types.UID, series string) int {
	number, found := strings.CutPrefix(string(uid), series)
	if n, err := strconv.ParseInt(number, 10, 31); found && err == nil {
		return int(n)
	}
	return 0
}

func (r records) guest(vmi *kubevirt.VMI, defaultStrategy string) *guest {
	key := kube.Key(vmi)
	g := &guest{key: key, uid: vmi.UID, strategy: cmp.Or(vmi.Spec.EvictionStrategy, defaultStrategy), marked: vmi.Marked(), tokens: r.tokens[key]}
	if ok, reason := vmi.Migratable(); !ok {
		g.immovable = cmp.Or(reason, "it has not finished starting")
	}
	// moved has an entry for each migration that has left a trace.
	moved := map[string]bool{}
	for _, token := range g.tokens {
		moved[token.Subject.Name] = token.Outcome == cancellation.Migrated
		g.drains = append(g.drains, token.Parent)
	}
	for _, m := range r.migrations[key] {
		moved[m.Name] = moved[m.Name] || m.Status.Phase == kubevirt.PhaseSucceeded
		g.drains = append(g.drains, types.UID(m.Annotations[annotationDrain]))
		if !m.Final() {
			g.moves = append(g.moves, r.move(m, vmi))
		}
	}
	for attempt := 1; ; attempt++ {
		g.next = fmt.Sprintf("%s-%d", stay(vmi.UID, vmi.Status.NodeName), attempt)
		succeeded, made := moved[g.next]
		if !made {
			return g
		}
		if g.ended = g.next; succeeded {
			g.ended = ""
		}
	}
}

func (r records) move(m *kubevirt.Migration, vmi *kubevirt.VMI) move {
	state := vmi.Status.MigrationState
	found := move{
		key: kube.Key(m), uid: m.UID, created: m.CreationTimestamp.Time,
		from: evacuates(m.Annotations), by: m.Annotations[annotationBy], drain: types.UID(m.Annotations[annotationDrain]),
		deleted: m.DeletionTimestamp != nil, handedOff: state != nil && state.MigrationUID == m.UID,
	}
	for _, token := range r.tokens[kube.Key(vmi)] {
		if token.Subject.UID == m.UID {
			found.token = token
		}
	}
	return found
}

// evacuates returns the node that a migration is meant to empty, or "".
func evacuates(annotations map[string]string) string {
	return cmp.Or(annotations[kubevirt.AnnotationEvacuation], annotations[annotationFrom])
}

func (c *Controller) observeRepeats(ctx context.Context, s *snapshot, r records, migrations []*kubevirt.Migration) error {
	for _, m := range migrations {
		key := types.NamespacedName{Namespace: m.Namespace, Name: m.Spec.VMIName}
		if m.Final() || evacuates(m.Annotations) != s.node || s.find(key) != nil {
			continue
		}
		vmi, err := kubevirt.VMIs.Get(ctx, c.client, key.Namespace, key.Name)
		if err != nil {
			return err
		}
		if vmi == nil || vmi.Ending() || vmi.Marked() {
			continue
		}
		found, state := repeat{move: r.move(m, vmi), vm: key, now: vmi.Status.NodeName}, vmi.Status.MigrationState
		if found.now == "" || found.now == s.node || found.handedOff && state.SourceNode == s.node {
			continue
		}
		// If the new node is being drained too, KubeVirt would only make another.
		node, err := kube.Nodes.Get(ctx, c.client, "", found.now)
		if err != nil {
			return err
		}
		found.twin = state != nil && slices.ContainsFunc(r.migrations[key], func(first *kubevirt.Migration) bool {
			return first.UID == state.MigrationUID && first.Annotations[annotationFrom] == s.node
		})
		if node == nil || !hasTaint(node, s.drainKey) {
			s.repeats = append(s.repeats, found)
		}
	}
	return nil
}

func (s *snapshot) find(key types.NamespacedName) *guest {
	if i := slices.IndexFunc(s.guests, func(g *guest) bool { return g.key == key }); i >= 0 {
		return s.guests[i]
	}
	return nil
}
