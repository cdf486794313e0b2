package fencingconfig

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/dynamic"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/examples/internal/kubeconfig"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/agent"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/fencing/heartbeat"
	"github.com/belay-k8s/belay/fencing/instance"
	"github.com/belay-k8s/belay/fencing/medik8s"
	"github.com/belay-k8s/belay/fencing/redfish"
	"github.com/belay-k8s/belay/fencing/seeder"
)

// Store returns the evidence store of a namespace. If the file has a heartbeat,
// it also returns its reader, which must be run.
func (c Config) Store(host belay.Host, namespace string) (*fencing.Store, *heartbeat.Reader, error) {
	opts := fencing.StoreOptions{Namespace: namespace, AllowAssumed: c.AllowAssumed}
	var reader *heartbeat.Reader
	if c.Heartbeat != nil {
		var err error
		if reader, err = c.Heartbeat.reader(host); err != nil {
			return nil, nil, fmt.Errorf("heartbeat: %w", err)
		}
		opts.Heartbeat = reader
	}
	store, err := fencing.NewStore(host, opts)
	return store, reader, err
}

func (h Heartbeat) reader(host belay.Host) (*heartbeat.Reader, error) {
	if h.Directory == "" {
		return nil, errors.New("directory is required")
	}
	nodes, err := labels.Parse(h.NodeSelector)
	if err != nil {
		return nil, fmt.Errorf("nodeSelector: %w", err)
	}
	return heartbeat.NewReader(host, os.DirFS(h.Directory), heartbeat.ReaderOptions{Window: time.Duration(h.Window), Nodes: nodes})
}

// Failover returns the options that the file sets, fencers included. Their
// Secrets are in secretNamespace.
func (c Config) Failover(host belay.Host, secretNamespace string) (failover.Options, error) {
	opts := failover.Options{
		PowerOff: c.PowerOff, LeaveOff: c.PowerOn != nil && !*c.PowerOn, NodeSelector: c.NodeSelector,
		LookAfter: time.Duration(c.LookAfter), UnreadyGrace: time.Duration(c.UnreadyGrace), MinHealthyPercent: int(c.MinHealthyPercent),
		LeaveIsolatedRunning: c.LeaveIsolatedRunning, LockNamespace: c.LockNamespace,
		DeleteGoneNodes: c.DeleteGoneNodes, DeleteAttachments: c.DeleteAttachments,
		FenceLonghorn: c.Storage.Longhorn, NetworkFenceClasses: c.Storage.NetworkFenceClasses,
	}
	for i, stage := range c.Fencers {
		fencer, err := stage.fencer(host, secretNamespace)
		if err = cmp.Or(stage.checkNames(), err); err != nil {
			return opts, fmt.Errorf("fencer %d: %w", i+1, err)
		}
		opts.Fencers = append(opts.Fencers, failover.Stage{Fencer: fencer, Timeout: cmp.Or(time.Duration(stage.Timeout), stage.defaultTimeout())})
	}
	return opts, nil
}

// checkNames finds names that no object can have, which would otherwise show only
// when a node dies.
func (s Stage) checkNames() (err error) {
	check := func(what, name string) {
		if name != "" && len(validation.IsDNS1123Subdomain(name)) > 0 {
			err = cmp.Or(err, fmt.Errorf("%s is not a Kubernetes name: use lower-case letters, digits and inner hyphens or dots", what))
		}
	}
	for _, node := range s.Nodes() {
		check(fmt.Sprintf("node %q", node), node)
		check("the secret of "+node, s.Redfish[node].Secret)
		for _, device := range s.Agent[node] {
			check("a secret of "+node, device.Secret)
		}
	}
	switch {
	case s.Medik8s != nil:
		check("namespace", s.Medik8s.Namespace)
		check("template", s.Medik8s.Template)
	case s.Seeder != nil:
		check("namespace", s.Seeder.Namespace)
	case s.KubeVirt != nil:
		check("namespace", s.KubeVirt.Namespace)
	}
	return err
}

// defaultTimeout allows for the tools that work through another controller.
func (s Stage) defaultTimeout() time.Duration {
	switch {
	case s.Medik8s != nil:
		return 6 * time.Minute
	case s.Seeder != nil:
		return time.Minute + cmp.Or(time.Duration(s.Seeder.Settle), time.Minute)
	}
	return time.Minute
}

// callTimeout keeps a driver from giving up on a call before the stage does.
func (s Stage) callTimeout(least time.Duration) time.Duration {
	return max(time.Duration(s.Timeout), least)
}

func (s Stage) fencer(host belay.Host, secretNamespace string) (fencing.Fencer, error) {
	drivers := 0
	for _, set := range []bool{s.Redfish != nil, s.Agent != nil, s.Medik8s != nil, s.Seeder != nil, s.KubeVirt != nil} {
		if set {
			drivers++
		}
	}
	secret := func(name string) types.NamespacedName {
		if name == "" {
			return types.NamespacedName{}
		}
		return types.NamespacedName{Namespace: secretNamespace, Name: name}
	}
	switch {
	case drivers != 1:
		return nil, fmt.Errorf(`it needs exactly one of redfish, agent, medik8s, seeder and kubevirt, and has %d; a driver with no settings is written "seeder: {}"`, drivers)
	case (s.Name != "" || s.AllowDummyForTests) && s.Agent == nil:
		return nil, errors.New("only an agent fencer takes a name or allowDummyForTests")
	case len(s.Redfish)+len(s.Agent) == 0 && (s.Redfish != nil || s.Agent != nil):
		return nil, errors.New("it lists no node")
	case s.Redfish != nil:
		bmcs := map[string]redfish.BMC{}
		for node, b := range s.Redfish {
			bmcs[node] = redfish.BMC{
				Endpoint: b.Endpoint, Secret: secret(b.Secret), System: b.System, UUID: b.UUID,
				Fingerprint: b.Fingerprint, ServerName: b.ServerName, RSAKeyExchange: b.RSAKeyExchange, InsecureSkipVerify: b.InsecureSkipVerify,
			}
		}
		return redfish.New(host, bmcs, redfish.Options{Timeout: s.callTimeout(30 * time.Second)})
	case s.Agent != nil:
		devices := map[string][]agent.Device{}
		for node, feeds := range s.Agent {
			devices[node] = make([]agent.Device, len(feeds))
			for i, d := range feeds {
				devices[node][i] = agent.Device{Agent: d.Agent, Parameters: d.Parameters, Secret: secret(d.Secret), Outlet: d.Outlet}
			}
		}
		return agent.New(host, devices, agent.Options{Name: s.Name, Timeout: s.callTimeout(time.Minute), AllowDummyForTests: s.AllowDummyForTests})
	case s.Medik8s != nil:
		return medik8s.New(host, medik8s.Kind(s.Medik8s.Kind), s.Medik8s.Namespace, medik8s.Options{Template: s.Medik8s.Template})
	case s.Seeder != nil:
		return seeder.New(host, seeder.Options{Namespace: s.Seeder.Namespace, Settle: time.Duration(s.Seeder.Settle)})
	}
	return s.KubeVirt.fencer(host)
}

func (k KubeVirt) fencer(guest belay.Host) (fencing.Fencer, error) {
	// With no path, it would be the guest cluster itself.
	if k.Kubeconfig == "" {
		return nil, errors.New("kubevirt: kubeconfig is required")
	}
	config, err := kubeconfig.Load(k.Kubeconfig, "")
	if err != nil {
		return nil, fmt.Errorf("kubevirt: %w", err)
	}
	infra := belay.Host{Name: guest.Name, Log: guest.Log}
	if infra.Client, err = dynamic.NewForConfig(config); err != nil {
		return nil, fmt.Errorf("kubevirt: %w", err)
	}
	opts := instance.KubeVirtOptions{Hosts: k.HostLabels, VMs: k.VMLabels}
	if k.EvidenceNamespace != "" {
		if opts.HostEvidence, err = fencing.NewStore(infra, fencing.StoreOptions{Namespace: k.EvidenceNamespace}); err != nil {
			return nil, err
		}
	}
	provider, err := instance.NewKubeVirt(guest, infra, k.Namespace, opts)
	if err != nil {
		return nil, err
	}
	return instance.New(provider)
}
