package kubevirt

import (
	"cmp"
	"context"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"
)

// DrainTaint is the default NodeDrainTaintKey.
const DrainTaint = "kubevirt.io/drain"

// Configuration is the KubeVirt object's spec.configuration.migrations. A zero
// value means upstream's default.
type Configuration struct {
	// ParallelPerCluster is 5 by default, and ParallelPerNode 2.
	ParallelPerCluster      int    `json:"parallelMigrationsPerCluster,omitempty"`
	ParallelPerNode         int    `json:"parallelOutboundMigrationsPerNode,omitempty"`
	CompletionTimeoutPerGiB *int64 `json:"completionTimeoutPerGiB,omitempty"`
	ProgressTimeout         *int64 `json:"progressTimeout,omitempty"`
	AllowPostCopy           *bool  `json:"allowPostCopy,omitempty"`
	NodeDrainTaintKey       string `json:"nodeDrainTaintKey,omitempty"`
}

type installation struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Configuration struct {
			Migrations Configuration `json:"migrations"`
		} `json:"configuration"`
	} `json:"spec"`
	Status struct {
		Phase   string  `json:"phase,omitempty"`
		Version Release `json:"observedKubeVirtVersion,omitempty"`
	} `json:"status"`
}

func (k *KubeVirt) install(ctx context.Context) error {
	installations := newStore(k.world, Installations, "KubeVirt", ownKey[*installation])
	wanted := &installation{ObjectMeta: metav1.ObjectMeta{Namespace: k.world.TokenNamespace, Name: "kubevirt"}}
	wanted.Spec.Configuration.Migrations = k.opts.Migrations
	created, err := installations.create(ctx, authorOperator, wanted)
	if err != nil {
		return err
	}
	deployed := func(i *installation) { i.Status.Phase, i.Status.Version = "Deployed", k.opts.Release }
	if err := installations.update(ctx, authorOperator, created, deployed, "status"); err != nil {
		return err
	}
	return installations.watch(func(_ string, i *installation) {
		k.configuration.Store(&i.Spec.Configuration.Migrations)
		if k.real != nil {
			k.real.operator.Add("")
		}
	})
}

// config returns the cluster's configuration, with its defaults.
func (k *KubeVirt) config() Configuration {
	c := *k.configuration.Load()
	perGiB := int64(150)
	if k.legacy() {
		perGiB = 800
	}
	return Configuration{
		ParallelPerCluster:      cmp.Or(c.ParallelPerCluster, 5),
		ParallelPerNode:         cmp.Or(c.ParallelPerNode, 2),
		CompletionTimeoutPerGiB: cmp.Or(c.CompletionTimeoutPerGiB, &perGiB),
		ProgressTimeout:         cmp.Or(c.ProgressTimeout, ptr.To[int64](150)),
		AllowPostCopy:           cmp.Or(c.AllowPostCopy, ptr.To(false)),
		NodeDrainTaintKey:       cmp.Or(c.NodeDrainTaintKey, DrainTaint),
	}
}

type policy struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		CompletionTimeoutPerGiB *int64 `json:"completionTimeoutPerGiB"`
		AllowPostCopy           *bool  `json:"allowPostCopy"`
		Selectors               *struct {
			Namespace labels.Set `json:"namespaceSelector"`
			VMI       labels.Set `json:"virtualMachineInstanceSelector"`
		} `json:"selectors"`
	} `json:"spec"`
}

// configFor applies the best matching MigrationPolicy. Policies are
// cluster-wide, so a test's must select its own namespace.
func (k *KubeVirt) configFor(ctx context.Context, vmi *VMI) (config Configuration, policyName string, err error) {
	config = k.config()
	policies, err := k.policies()
	if len(policies) == 0 || err != nil {
		return config, "", err
	}
	namespace, err := k.world.As(authorController).Kube.CoreV1().Namespaces().Get(ctx, vmi.Namespace, metav1.GetOptions{})
	if err != nil {
		return config, "", err
	}
	policies = slices.DeleteFunc(policies, func(p *policy) bool {
		s := p.Spec.Selectors
		return s == nil || !s.VMI.AsSelector().Matches(labels.Set(vmi.Labels)) || !s.Namespace.AsSelector().Matches(labels.Set(namespace.Labels))
	})
	if len(policies) == 0 {
		return config, "", nil
	}
	best := slices.MinFunc(policies, func(a, b *policy) int {
		x, y := a.Spec.Selectors, b.Spec.Selectors
		return cmp.Or(len(y.VMI)+len(y.Namespace)-len(x.VMI)-len(x.Namespace), len(y.VMI)-len(x.VMI), cmp.Compare(a.Name, b.Name))
	})
	config.CompletionTimeoutPerGiB = cmp.Or(best.Spec.CompletionTimeoutPerGiB, config.CompletionTimeoutPerGiB)
	config.AllowPostCopy = cmp.Or(best.Spec.AllowPostCopy, config.AllowPostCopy)
	return config, best.Name, nil
}

func (k *KubeVirt) policies() ([]*policy, error) {
	informer, err := k.world.Informer(Policies)
	if err != nil {
		return nil, err
	}
	var policies []*policy
	for _, item := range informer.Informer().GetStore().List() {
		decoded, err := decode[policy](item.(*unstructured.Unstructured))
		if err != nil {
			return nil, err
		}
		policies = append(policies, decoded)
	}
	return policies, nil
}
