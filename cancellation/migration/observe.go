package migration

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/internal/guest"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

func (p *pass) observe(ctx context.Context) error {
	s := &p.snapshot
	s.facts = decodeFacts(s.token.Facts)
	s.facts.vmi = cmp.Or(p.vmiName, s.facts.vmi)
	if err := p.observeVMI(ctx); err != nil {
		return err
	}
	// While a migration only runs, hotplug pods matter only if a disk needs one.
	if s.token.State != cancellation.Active || len(s.liveClaims()) > len(kubevirt.Claims(nil, s.pods)) {
		if err := p.observeHotplug(ctx); err != nil {
			return err
		}
	}
	s.learn()
	return p.observeNodes(ctx)
}

// observeVMI finds the VMI through a live link where one is left, and through the
// token's facts only where none is. A list by label costs an old API server a scan
// of the namespace, so none is made that cannot add anything.
func (p *pass) observeVMI(ctx context.Context) error {
	s := &p.snapshot
	if s.migration != nil {
		s.facts.vmi = s.migration.Spec.VMIName
	}
	known := s.facts.vmiUID != ""
	var failure error
	if known {
		if failure = p.readVMI(ctx); s.linked {
			return failure
		}
	}
	labelled, err := kube.Pods.List(ctx, p.client, s.subject.Namespace, kube.Label(kubevirt.LabelMigrationUID, string(s.subject.UID)))
	if err != nil {
		return err
	}
	for _, pod := range labelled {
		owner := metav1.GetControllerOf(pod)
		if owner != nil && owner.Kind == kubevirt.VMIs.Kind && (s.migration == nil || owner.Name == s.facts.vmi) {
			s.facts.vmi, s.facts.vmiUID, s.linked = owner.Name, owner.UID, true
		}
	}
	if known && !s.linked {
		return failure
	}
	return p.readVMI(ctx)
}

// readVMI reads the VMI that the facts name, and its launchers.
func (p *pass) readVMI(ctx context.Context) error {
	s, namespace := &p.snapshot, p.subject.Namespace
	s.vmi, s.newVMI, s.pods = nil, nil, nil
	if name(s.facts.vmi) == "" {
		return nil
	}
	vmi, err := kubevirt.VMIs.Get(ctx, p.client, namespace, s.facts.vmi)
	if err != nil {
		return err
	}
	if vmi != nil && !s.linked && s.belongsTo(vmi) {
		// A younger VMI is the migration's only if that is unfinished, which a cache cannot vouch for.
		if s.facts.vmiUID == "" && vmi.StateOf(s.subject.UID) == nil && s.migration.CreationTimestamp.Before(&vmi.CreationTimestamp) {
			if err := kube.NeedLive(ctx); err != nil {
				return err
			}
		}
		s.facts.vmiUID, s.linked = vmi.UID, true
	}
	if vmi != nil && vmi.UID == s.facts.vmiUID {
		s.vmi = vmi
	} else {
		s.newVMI = vmi
	}
	if s.facts.vmiUID == "" {
		return nil
	}
	if s.pods, err = kubevirt.Launchers(ctx, p.client, namespace, s.facts.vmiUID); err != nil {
		return err
	}
	if slices.ContainsFunc(s.pods, func(pod *corev1.Pod) bool { return metav1.GetControllerOf(pod).Name != s.facts.vmi }) {
		return kube.Invalid(s.token.Lease, fmt.Errorf("its facts %q and %q name different VMIs", factVMI, factVMIUID))
	}
	s.linked = s.linked || slices.ContainsFunc(s.pods, s.ours)
	return nil
}

// observeHotplug adds the launchers' hotplug pods, once.
func (p *pass) observeHotplug(ctx context.Context) error {
	if p.hotplugRead || len(p.pods) == 0 {
		return nil
	}
	hotplug, err := kubevirt.HotplugPodsOf(ctx, p.client, p.subject.Namespace, p.pods)
	p.pods, p.hotplugRead = slices.Concat(p.pods, hotplug), err == nil
	return err
}

// belongsTo reports whether the VMI of the migration's name is the migration's, and
// not one that was started after it ended.
func (s *snapshot) belongsTo(vmi *kubevirt.VMI) bool {
	if vmi.StateOf(s.subject.UID) != nil {
		return true
	}
	return (s.facts.vmiUID == "" || s.facts.vmiUID == vmi.UID) && s.migration != nil &&
		(!s.migration.Final() || !s.migration.CreationTimestamp.Before(&vmi.CreationTimestamp))
}

func (p *pass) observeNodes(ctx context.Context) error {
	names := []string{p.facts.source, p.facts.target}
	for _, pod := range p.running(func(*corev1.Pod) bool { return true }) {
		names = append(names, pod.Spec.NodeName)
	}
	p.nodes = map[string]node{}
	for _, name := range kubevirt.SortedNames(names) {
		found, err := kube.Nodes.Get(ctx, p.client, "", name)
		if err != nil {
			return err
		}
		if found != nil {
			p.nodes[name] = node{ready: kube.NodeReady(found), upgrading: harvester.Upgrading(found), heartbeat: found.Annotations[kubevirt.AnnotationHeartbeat]}
		}
	}
	return nil
}

// observeRest adds what only a migration with a verdict needs: its successors, and
// the evidence for its losing pods' nodes and for those that are not Ready.
func (p *pass) observeRest(ctx context.Context) error {
	if err := p.observeHotplug(ctx); err != nil {
		return err
	}
	if p.vmi != nil && (p.facts.switched || p.vmi.MovesStorage()) {
		migrations, err := kubevirt.MigrationsOf(ctx, p.client, p.subject.Namespace, p.facts.vmi)
		if err != nil {
			return err
		}
		p.others = nil
		for _, m := range migrations {
			if m.UID != p.subject.UID && !m.Final() {
				p.others = append(p.others, m.UID)
			}
		}
	}
	var names []string
	for _, pod := range p.guest().LosingPods() {
		names = append(names, pod.Spec.NodeName)
	}
	if p.locate() == guest.Unreported {
		names = append(names, p.facts.target)
	}
	for _, name := range []string{p.facts.source, p.facts.target} {
		if !p.nodes[name].ready {
			names = append(names, name)
		}
	}
	for _, name := range kubevirt.SortedNames(names) {
		n := p.nodes[name]
		evidence := p.evidence(ctx, name)
		n.fenced = evidence != nil && !slices.ContainsFunc(p.pods, func(pod *corev1.Pod) bool {
			return pod.Spec.NodeName == name && !kube.PodStopped(pod) && !evidence.Covers(pod.CreationTimestamp.Time)
		})
		p.nodes[name] = n
	}
	p.watchSource()
	return nil
}

// evidence is nil if it cannot be read, which holds up only what needs it.
func (p *pass) evidence(ctx context.Context, node string) *fencing.Evidence {
	if p.opts.Evidence == nil {
		return nil
	}
	evidence, err := p.opts.Evidence.Evidence(ctx, node)
	if p.notice(err); err != nil {
		return nil
	}
	return evidence
}
