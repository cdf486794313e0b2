package instance

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/internal/again"
	"github.com/belay-k8s/belay/fencing/internal/remedy"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

const (
	// annotationResume, on a VM that belay has halted, is its run strategy before.
	annotationResume = "fencing.harvesterhci.io/run-strategy"
	// annotationHosts lists where its launchers then were, with commas between.
	annotationHosts = "fencing.harvesterhci.io/hosts"

	halted = "Halted"
)

// KubeVirtOptions configure [NewKubeVirt].
type KubeVirtOptions struct {
	// HostEvidence is the infrastructure cluster's fencing evidence. Without it,
	// a VM reads as unknown while a host that may have run it is not Ready.
	HostEvidence fencing.Reader
	// Hosts are the labels of the infrastructure's nodes that can run the VMs.
	// The default is all of its nodes.
	Hosts labels.Set
	// VMs are labels that the guest cluster's VMs have, and no others. A kubelet
	// writes its own provider ID, so only such a VM is halted. Without them, a VM is
	// halted only if the Node reports its firmware UUID, and that is a random one:
	// KubeVirt used to derive it from the VM's name.
	VMs labels.Set
}

type kubeVirt struct {
	guest, infra *kube.Client
	namespace    string
	evidence     fencing.Reader
	hosts, vms   labels.Set
}

// NewKubeVirt returns the provider for a guest cluster whose VMs are in one
// namespace of the infrastructure cluster. Their nodes have the provider ID
// "harvester://<VM's UID>" or "kubevirt://<VM's name>".
//
// A VMI that has ended or vanished shows only that an object changed: a host that
// is cut off runs its guests on. So the VM is off, or gone, only if no launcher
// of it may still run and each host that it may have run on is Ready or fenced.
// A vanished VMI may have run on any.
func NewKubeVirt(guest, infra belay.Host, namespace string, opts KubeVirtOptions) (Provider, error) {
	p := &kubeVirt{namespace: namespace, evidence: opts.HostEvidence, hosts: maps.Clone(opts.Hosts), vms: maps.Clone(opts.VMs)}
	var err error
	if p.guest, err = kube.NewClient(guest); err != nil {
		return nil, fmt.Errorf("instance: the guest cluster: %w", err)
	}
	if p.infra, err = kube.NewClient(infra); err != nil {
		return nil, fmt.Errorf("instance: the infrastructure cluster: %w", err)
	}
	if namespace == "" {
		return nil, errors.New("instance: the namespace of the VMs is empty")
	}
	return p, nil
}

// Name returns "kubevirt".
func (*kubeVirt) Name() string { return "kubevirt" }

// Lookup returns the node's VM. One that is missing is not found only if the VM
// of another of the guest's nodes is there, which shows that the cluster and the
// namespace are the right ones.
func (p *kubeVirt) Lookup(ctx context.Context, node *corev1.Node) (Instance, error) {
	seen, err := p.observe(ctx, node)
	if err != nil {
		return Instance{}, err
	}
	if found, ok := seen.running(); ok {
		return found, nil
	}
	if seen.vm == nil {
		siblings, err := kube.Nodes.List(ctx, p.guest, "", kube.All)
		if err != nil {
			return Instance{}, err
		}
		if !slices.ContainsFunc(siblings, seen.hasVMOf) {
			return Instance{}, fmt.Errorf("the namespace %s holds the VM of no node of this cluster: it may be the wrong one", p.namespace)
		}
	}
	// The hosts are read last, so that they were alive after the VMI ended.
	hosts, err := kube.Nodes.List(ctx, p.infra, "", kube.All)
	if err != nil {
		return Instance{}, err
	}
	hosts = slices.DeleteFunc(hosts, func(host *corev1.Node) bool {
		return !p.hosts.AsSelectorPreValidated().Matches(labels.Set(host.Labels))
	})
	for _, doubt := range seen.doubts(hosts) {
		if fenced, err := p.fenced(ctx, doubt.host, seen.started(doubt.host)); err != nil || !fenced {
			return Instance{State: doubt.state, SystemUUID: seen.systemUUID(), Detail: doubt.detail}, err
		}
	}
	if seen.vm == nil {
		return Instance{}, &NotFoundError{ProviderID: node.Spec.ProviderID}
	}
	return Instance{State: fencing.Off, SystemUUID: seen.systemUUID(), Detail: fmt.Sprintf("%s is stopped", vms.RefTo(seen.vm))}, nil
}

// fenced accepts no assumed evidence, as the reading will count as observed.
func (p *kubeVirt) fenced(ctx context.Context, host string, started time.Time) (bool, error) {
	if p.evidence == nil {
		return false, nil
	}
	evidence, err := p.evidence.Evidence(ctx, host)
	return evidence.Covers(started) && evidence.Strength != fencing.Assumed, err
}

// Stop halts the VM, and has its launchers killed: a guest that hangs would
// otherwise run out its grace period.
func (p *kubeVirt) Stop(ctx context.Context, node *corev1.Node) error {
	return again.IfStale(ctx, func(ctx context.Context) error { return p.stop(ctx, node) })
}

func (p *kubeVirt) stop(ctx context.Context, node *corev1.Node) error {
	seen, err := p.observe(ctx, node)
	if err != nil {
		return err
	}
	if seen.vm == nil {
		return errors.New("its VM has been deleted, so there is nothing to halt")
	}
	siblings, err := kube.Nodes.List(ctx, p.guest, "", kube.All)
	if err != nil {
		return err
	}
	if err := seen.checkOwner(node, siblings, p.vms); err != nil {
		return err
	}
	if strategy := seen.vm.strategy(); strategy != halted {
		// Deleting a lost host's Node would erase every other trace of where the guest ran.
		notes := kube.Fields{annotationResume: strategy, annotationHosts: strings.Join(seen.launcherHosts(), ",")}
		if err := p.setStrategy(ctx, seen.vm, halted, notes); err != nil {
			return explainRefusal(err, seen.vm)
		}
	}
	for _, pod := range seen.launchers {
		if !beingKilled(pod) {
			if err := kube.Pods.Kill(ctx, p.infra, pod); err != nil {
				return err
			}
		}
	}
	return nil
}

// explainRefusal names the way past Harvester's webhook, which lets no VM be halted
// while it has a backup that is unfinished or has failed, however long ago. Killing
// the launcher instead is no answer, as KubeVirt would start another.
func explainRefusal(err error, vm *vm) error {
	if !kube.IsDenied(err) || !strings.Contains(err.Error(), "there is vmbackup in progress") {
		return err
	}
	return remedy.With(err, fmt.Sprintf("In the infrastructure cluster, delete each backup or snapshot of VM %q that has failed, and wait for or delete any that is unfinished. "+
		"They are among: kubectl -n %q get virtualmachinebackups.harvesterhci.io", vm.Name, vm.Namespace))
}

// Start gives a VM that Stop halted its run strategy back. A VM that someone else
// has stopped stays so, as does one whose strategy is Manual.
func (p *kubeVirt) Start(ctx context.Context, node *corev1.Node) error {
	return again.IfStale(ctx, func(ctx context.Context) error { return p.start(ctx, node) })
}

func (p *kubeVirt) start(ctx context.Context, node *corev1.Node) error {
	seen, err := p.observe(ctx, node)
	if err != nil || seen.vm == nil || seen.vm.Annotations[annotationResume] == "" {
		return err
	}
	strategy := seen.vm.strategy()
	if strategy == halted {
		strategy = seen.vm.Annotations[annotationResume]
	}
	return p.setStrategy(ctx, seen.vm, strategy, kube.Fields{annotationResume: nil, annotationHosts: nil})
}

// setStrategy writes the strategy and the annotations.
func (p *kubeVirt) setStrategy(ctx context.Context, vm *vm, strategy string, annotations kube.Fields) error {
	spec := kube.Fields{"runStrategy": strategy}
	if vm.Spec.Running != nil {
		// A VM has one field or the other, and keeps the one that its owner wrote.
		spec = kube.Fields{"running": strategy != halted}
	}
	_, err := vms.Patch(ctx, p.infra, vm, kube.Fields{
		"metadata": kube.Fields{"annotations": annotations},
		"spec":     spec,
	})
	return err
}

// observe reads owners before what they own, so that nothing that starts
// meanwhile is missed.
func (p *kubeVirt) observe(ctx context.Context, node *corev1.Node) (*snapshot, error) {
	if _, ok := parseID(node); !ok {
		return nil, fmt.Errorf("%w: its provider ID is neither harvester:// nor kubevirt://", fencing.ErrNotManaged)
	}
	allVMs, err := vms.List(ctx, p.infra, p.namespace, kube.All)
	if err != nil {
		return nil, err
	}
	allVMIs, err := vmis.List(ctx, p.infra, p.namespace, kube.All)
	if err != nil {
		return nil, err
	}
	pods, err := kube.Pods.List(ctx, p.infra, p.namespace, kube.Label(kubevirt.LabelComponent, kubevirt.ComponentLauncher))
	if err != nil {
		return nil, err
	}
	return newSnapshot(node, allVMs, allVMIs, pods)
}
