package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay/examples/internal/kubeconfig"
	"github.com/belay-k8s/belay/examples/internal/operations"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/longhorn"
)

const programName = "belay-controller"

// connection is what every command that talks to a cluster needs.
type connection struct {
	kubeconfig, context       string
	namespace, tokenNamespace string
}

func (c *connection) bind(flags *pflag.FlagSet) {
	flags.StringVar(&c.kubeconfig, "kubeconfig", "", "the kubeconfig `file` (default $KUBECONFIG, ~/.kube/config, or the pod's account)")
	flags.StringVar(&c.context, "context", "", "the kubeconfig's context")
	flags.StringVarP(&c.namespace, "namespace", "n", "", "look after the VMs of this namespace only (default all)")
	flags.StringVar(&c.tokenNamespace, "token-namespace", leases.DefaultNamespace, "where the tokens are")
}

func (c connection) config() (*rest.Config, error) {
	config, err := kubeconfig.Load(c.kubeconfig, c.context)
	if err != nil {
		return nil, err
	}
	config.UserAgent = programName
	return config, nil
}

type options struct {
	connection
	roles                                                   []string
	kubevirtNamespace, longhornNamespace, evidenceNamespace string

	migrationTimeout, nodeDownTimeout, abortTimeout time.Duration
	strict                                          bool

	removeFinalizers              []string
	abortRepeats, moveExternal    bool
	finalizerGrace, backupTimeout time.Duration
	deleteRestoredVM              bool
	// timeouts are those of package operations, by name.
	timeouts map[string]*time.Duration

	fencingConfig, nodeName string
	outsideCluster          bool

	leaderElect                   bool
	healthAddress, metricsAddress string
}

func (o *options) bind(flags *pflag.FlagSet) {
	o.connection.bind(flags)
	flags.StringSliceVar(&o.roles, "roles", []string{allMigrationRoles}, "what to run: any of "+roleNames())
	flags.StringVar(&o.kubevirtNamespace, "kubevirt-namespace", "", "where the KubeVirt object is (default any)")
	flags.StringVar(&o.longhornNamespace, "longhorn-namespace", longhorn.DefaultNamespace, "where Longhorn's objects are")
	flags.StringVar(&o.evidenceNamespace, "evidence-namespace", evidence.DefaultNamespace, "where fencing evidence and the fencers' Secrets are")

	flags.DurationVar(&o.migrationTimeout, "migration-timeout", 0, "replace KubeVirt's timeout in a migration's window")
	flags.DurationVar(&o.nodeDownTimeout, "node-down-timeout", 0, "replace the cluster's node-down timeout in a migration's window")
	flags.DurationVar(&o.abortTimeout, "abort-timeout", 0, "abort any migration that takes longer, healthy or not")
	flags.BoolVar(&o.strict, "strict", false, "abort any migration that outlasts one window, healthy or not")

	flags.StringSliceVar(&o.removeFinalizers, "remove-finalizers", nil, "upstream's finalizers that a teardown may remove once their purpose is met")
	flags.DurationVar(&o.finalizerGrace, "finalizer-grace", time.Minute, "how long such a finalizer is left to its own controller")
	flags.BoolVar(&o.abortRepeats, "abort-repeats", false, "abort an evacuation from a node that its VM has already left")
	flags.BoolVar(&o.moveExternal, "move-external", false, "migrate evicted VMs whose eviction strategy is External")
	flags.DurationVar(&o.backupTimeout, "backup-timeout", 0, "abort any backup or restore that takes longer")
	flags.BoolVar(&o.deleteRestoredVM, "delete-restored-vm", false, "let a restore's abort delete its new VM, if that has never booted")
	o.timeouts = map[string]*time.Duration{}
	for _, name := range operations.Names() {
		o.timeouts[name] = flags.Duration(name+timeoutFlag, 0, "abort any "+strings.ReplaceAll(name, "-", " ")+" that takes longer")
	}

	flags.StringVar(&o.fencingConfig, "fencing-config", "", "the `file` of fencers and fencing policy")
	flags.StringVar(&o.nodeName, "node-name", "", "the node that this process runs on, which it never powers off")
	flags.BoolVar(&o.outsideCluster, "outside-cluster", false, "this process runs on none of the cluster's nodes")

	flags.BoolVar(&o.leaderElect, "leader-elect", false, "work in one replica at a time; failover runs in all")
	flags.StringVar(&o.healthAddress, "health-address", "", "serve /healthz and /readyz on `host:port`")
	flags.StringVar(&o.metricsAddress, "metrics-address", "", "serve Prometheus' /metrics on `host:port`")
}

// complete checks the flags against each other, and puts the roles in order.
func (o *options) complete(flags *pflag.FlagSet) (err error) {
	if o.roles, err = parseRoles(o.roles); err != nil {
		return err
	}
	if err := checkHeeded(flags, o.roles); err != nil {
		return err
	}
	flags.Visit(func(flag *pflag.Flag) {
		if value, other := flags.GetDuration(flag.Name); other == nil && value <= 0 {
			err = fmt.Errorf("--%s must be positive; for its default, leave it out", flag.Name)
		}
	})
	if err != nil {
		return err
	}
	for _, name := range []string{"namespace", "token-namespace", "kubevirt-namespace", "longhorn-namespace", "evidence-namespace"} {
		// An empty value would stand for the default, and slip past the check below.
		flag := flags.Lookup(name)
		if value := flag.Value.String(); value != flag.DefValue && len(validation.IsDNS1123Label(value)) > 0 {
			return fmt.Errorf("--%s: %q is not a namespace's name", name, value)
		}
	}
	if o.nodeName != "" && len(validation.IsDNS1123Subdomain(o.nodeName)) > 0 {
		return fmt.Errorf("--node-name: %q is not a node's name", o.nodeName)
	}
	if slices.Contains(o.roles, roleStatus) && o.metricsAddress == "" {
		return errors.New("the role status only keeps gauges, so it needs --metrics-address")
	}
	if o.nodeName != "" && o.outsideCluster {
		return errors.New("--node-name and --outside-cluster contradict each other")
	}
	if o.tokenNamespace == o.evidenceNamespace {
		return errors.New("--evidence-namespace must differ from --token-namespace: whoever can write there can have disks released")
	}
	return nil
}

func (o *options) self() string {
	if o.outsideCluster {
		return failover.OutsideCluster
	}
	return o.nodeName
}
