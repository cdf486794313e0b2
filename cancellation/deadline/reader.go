package deadline

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
	"github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// longhornSetting is in no Longhorn release. It is honoured where one adds it.
const longhornSetting = "node-down-pod-deletion-timeout"

// Options configure a Reader. The zero value reads everything from the cluster.
type Options struct {
	// MigrationTimeout and NodeDownTimeout, if set, stand in for the cluster's
	// settings, which are then not read. Unbounded disables one.
	MigrationTimeout, NodeDownTimeout time.Duration
	// KubeVirtNamespace holds the KubeVirt CR. By default all are searched.
	KubeVirtNamespace string
}

// Reader calculates windows from a cluster's settings.
type Reader struct {
	client *kube.Client
	opts   Options
}

// NewReader returns a Reader.
func NewReader(host belay.Host, opts Options) (*Reader, error) {
	for _, timeout := range []time.Duration{opts.MigrationTimeout, opts.NodeDownTimeout} {
		if timeout != 0 && timeout < time.Second {
			return nil, fmt.Errorf("deadline: a timeout of %s is under one second; use deadline.Unbounded to disable it", timeout)
		}
	}
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	return &Reader{client: client, opts: opts}, nil
}

// Read returns the window for a migration of the VMI. The configuration frozen
// in the VMI counts only if it carries the migration's UID; with an empty UID,
// that of a migration under way counts. With no such VMI, the size is unknown.
//
// An absent source falls through to the next. So does one that is unreadable or
// malformed, and the error then names each such source: the Result is usable
// even with an error, but may not be what the operator meant.
func (r *Reader) Read(ctx context.Context, vmi types.NamespacedName, migration types.UID) (Result, error) {
	in := Inputs{MigrationTimeout: r.opts.MigrationTimeout, NodeDownTimeout: r.opts.NodeDownTimeout}
	var problems []error
	if in.MigrationTimeout == 0 && vmi.Name != "" {
		problems = r.readMigration(ctx, &in, vmi, migration)
	}
	if in.NodeDownTimeout == 0 {
		problems = append(problems, r.readLonghorn(ctx, &in))
		if in.LonghornTimeout == 0 {
			problems = append(problems, r.readHarvester(ctx, &in))
		}
	}
	for i, err := range problems {
		problems[i] = kube.UnlessAbsent(err)
	}
	return Calculate(in), errors.Join(problems...)
}

// readMigration reads only as far as the first rate, so that a source which is
// overridden cannot be a problem.
func (r *Reader) readMigration(ctx context.Context, in *Inputs, key types.NamespacedName, migration types.UID) []error {
	vmi, err := kubevirt.VMIs.Get(ctx, r.client, key.Namespace, key.Name)
	if vmi == nil {
		return []error{err}
	}
	in.GuestBytes = vmi.MigrationBytes()
	var problems []error
	if state := frozenState(vmi, migration); state != nil && state.Configuration != nil {
		in.VMIRate, err = checkRate(state.Configuration.CompletionTimeoutPerGiB, kubevirt.VMIs.RefTo(vmi))
		problems = append(problems, err)
	}
	if in.VMIRate == nil {
		problems = append(problems, r.readPolicy(ctx, in, vmi))
	}
	if in.VMIRate == nil && in.PolicyRate == nil {
		problems = append(problems, r.readInstallation(ctx, in))
	}
	return problems
}

func frozenState(vmi *kubevirt.VMI, migration types.UID) *kubevirt.MigrationState {
	if state := vmi.Status.MigrationState; migration == "" && state != nil && state.End == nil {
		return state
	}
	return vmi.StateOf(migration)
}

func (r *Reader) readPolicy(ctx context.Context, in *Inputs, vmi *kubevirt.VMI) error {
	policies, err := kubevirt.Policies.List(ctx, r.client, "", kube.All)
	if len(policies) == 0 {
		return err
	}
	namespace, err := kube.Namespaces.Get(ctx, r.client, "", vmi.Namespace)
	if namespace == nil {
		return err
	}
	policy := matchPolicy(policies, vmi.Labels, namespace.Labels)
	if policy == nil {
		return nil
	}
	in.PolicyName = policy.Name
	in.PolicyRate, err = checkRate(policy.Spec.CompletionTimeoutPerGiB, kubevirt.Policies.RefTo(policy))
	return err
}

// matchPolicy picks as KubeVirt does, from policies in order of name: most
// labels, then most VMI labels, then the first.
func matchPolicy(policies []*kubevirt.Policy, vmiLabels, namespaceLabels map[string]string) *kubevirt.Policy {
	var best *kubevirt.Policy
	bestTotal, bestVMI := -1, -1
	for _, policy := range policies {
		want := policy.Spec.Selectors
		if want == nil || !hasAll(vmiLabels, want.VMI) || !hasAll(namespaceLabels, want.Namespace) {
			continue
		}
		if total := len(want.VMI) + len(want.Namespace); total > bestTotal || total == bestTotal && len(want.VMI) > bestVMI {
			best, bestTotal, bestVMI = policy, total, len(want.VMI)
		}
	}
	return best
}

func hasAll(have, want labels.Set) bool { return want.AsSelectorPreValidated().Matches(have) }

func (r *Reader) readInstallation(ctx context.Context, in *Inputs) error {
	installations, err := kubevirt.Installations.List(ctx, r.client, r.opts.KubeVirtNamespace, kube.All)
	if len(installations) == 0 {
		return err
	}
	cr := installations[0]
	in.KubeVirtVersion = cr.Status.Version
	in.KubeVirtRate, err = checkRate(cr.Spec.Configuration.Migrations.CompletionTimeoutPerGiB, kubevirt.Installations.RefTo(cr))
	return err
}

func checkRate(rate *int64, object belay.Ref) (*int64, error) {
	if rate != nil && *rate < 0 {
		return nil, kube.Invalid(object, fmt.Errorf("completionTimeoutPerGiB is negative (%d)", *rate))
	}
	return rate, nil
}

func (r *Reader) readLonghorn(ctx context.Context, in *Inputs) error {
	found, err := longhorn.Settings.Get(ctx, r.client, r.client.LonghornNamespace, longhornSetting)
	if found == nil {
		return err
	}
	value, err := strconv.ParseUint(strings.TrimSpace(found.Value), 10, 64)
	switch {
	case err != nil:
		return kube.Invalid(longhorn.Settings.RefTo(found), fmt.Errorf("value %.64q is not a whole number of seconds", found.Value))
	case value == 0:
		in.LonghornTimeout = Unbounded
	default:
		in.LonghornTimeout = time.Duration(min(value, math.MaxInt32)) * time.Second
	}
	return nil
}

func (r *Reader) readHarvester(ctx context.Context, in *Inputs) error {
	policy, err := harvester.ReadForceResetPolicy(ctx, r.client)
	switch {
	case policy == nil:
		return err
	case !policy.Enabled:
		in.HarvesterTimeout = Unbounded
	case policy.After == 0:
		return kube.Invalid(harvester.Settings.Ref("", harvester.ForceResetSetting), errors.New("it is enabled, but its period is missing or 0"))
	default:
		in.HarvesterTimeout = policy.After
	}
	return nil
}
