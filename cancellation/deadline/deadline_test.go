package deadline

import (
	"fmt"
	"math"
	"testing"
	"time"

	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

const gib = 1 << 30

func ExampleCalculate() {
	fmt.Println(Calculate(Inputs{GuestBytes: 8 * gib, KubeVirtVersion: "v1.7.4", HarvesterTimeout: 195 * time.Second}))
	// Output: 195 s = min(migration 1350 s [the default of KubeVirt v1.7.4: 150 s × 9 GB], node down 195 s [Harvester's vm-force-reset-policy])
}

func TestMigrationTimeout(t *testing.T) {
	rate := ptr.To[int64]
	for name, tc := range map[string]struct {
		in      Inputs
		timeout time.Duration
		source  string
	}{
		"nothing to read":         {Inputs{}, 800 * time.Second, sourceFallback},
		"8 GiB on 1.1":            {Inputs{GuestBytes: 8 * gib, KubeVirtVersion: "v1.1.1"}, 7200 * time.Second, sourceKubeVirtDefault},
		"8 GiB on a vendor's 1.3": {Inputs{GuestBytes: 8 * gib, KubeVirtVersion: "1.3.1-150600.5.9.1"}, 7200 * time.Second, sourceKubeVirtDefault},
		"8 GiB since 1.4":         {Inputs{GuestBytes: 8 * gib, KubeVirtVersion: "v1.4.0"}, 1350 * time.Second, sourceKubeVirtDefault},
		"1.10 is after 1.4":       {Inputs{GuestBytes: 8 * gib, KubeVirtVersion: "v1.10.0"}, 1350 * time.Second, sourceKubeVirtDefault},
		"a tag, not a version":    {Inputs{GuestBytes: gib, KubeVirtVersion: "devel"}, 800 * time.Second, sourceFallback},
		"exactly one GB":          {Inputs{GuestBytes: 1e9, KubeVirtRate: rate(10)}, 10 * time.Second, sourceKubeVirt},
		"one byte more":           {Inputs{GuestBytes: 1e9 + 1, KubeVirtRate: rate(10)}, 20 * time.Second, sourceKubeVirt},
		"policy over CR":          {Inputs{GuestBytes: 1, PolicyRate: rate(2), KubeVirtRate: rate(3)}, 2 * time.Second, sourceMigrationPolicy},
		"VMI over policy":         {Inputs{GuestBytes: 1, VMIRate: rate(1), PolicyRate: rate(2)}, time.Second, sourceVMI},
		"caller over all":         {Inputs{MigrationTimeout: time.Minute, GuestBytes: 1, VMIRate: rate(1)}, time.Minute, sourceCaller},
		"zero disables":           {Inputs{GuestBytes: gib, PolicyRate: rate(0), KubeVirtRate: rate(3)}, Unbounded, sourceMigrationPolicy},
		"negative falls through":  {Inputs{GuestBytes: 1, PolicyRate: rate(-1), KubeVirtRate: rate(3)}, 3 * time.Second, sourceKubeVirt},
		"unknown size is not 0":   {Inputs{KubeVirtRate: rate(3)}, 800 * time.Second, sourceFallback},
		"overflow saturates":      {Inputs{GuestBytes: math.MaxInt64, VMIRate: rate(math.MaxInt64)}, longest, sourceVMI},
	} {
		if got := Calculate(tc.in).Migration; got.Timeout != tc.timeout || got.Source != tc.source {
			t.Errorf("%s: got %v from %s, want %v from %s", name, got.Timeout, got.Source, tc.timeout, tc.source)
		}
	}
}

func TestWindow(t *testing.T) {
	for name, tc := range map[string]struct {
		in       Inputs
		window   time.Duration
		nodeDown string
	}{
		"nothing to read":         {Inputs{}, 300 * time.Second, sourceFallback},
		"Longhorn over Harvester": {Inputs{LonghornTimeout: 600 * time.Second, HarvesterTimeout: time.Second}, 600 * time.Second, sourceLonghorn},
		"caller over Longhorn":    {Inputs{NodeDownTimeout: time.Minute, LonghornTimeout: time.Second}, time.Minute, sourceCaller},
		"one disabled":            {Inputs{HarvesterTimeout: Unbounded}, 800 * time.Second, sourceHarvester},
		"both disabled":           {Inputs{MigrationTimeout: Unbounded, HarvesterTimeout: Unbounded}, 300 * time.Second, sourceHarvester},
		"whole seconds":           {Inputs{NodeDownTimeout: 2900 * time.Millisecond}, 2 * time.Second, sourceCaller},
		"never zero":              {Inputs{NodeDownTimeout: time.Millisecond}, time.Second, sourceCaller},
		"fits a Lease":            {Inputs{MigrationTimeout: Unbounded - 1, NodeDownTimeout: Unbounded}, longest, sourceCaller},
	} {
		if got := Calculate(tc.in); got.Window != tc.window || got.NodeDown.Source != tc.nodeDown {
			t.Errorf("%s: got %v, want %v with node-down from %s", name, got, tc.window, tc.nodeDown)
		}
	}
}

func TestMatchPolicy(t *testing.T) {
	type set = map[string]string
	vmi, namespace := set{"a": "1", "b": "2"}, set{"n": "1", "m": "2"}
	for name, tc := range map[string]struct {
		selectors []*kubevirt.Selectors
		want      int
	}{
		"absent selectors match nothing": {[]*kubevirt.Selectors{nil}, -1},
		"empty selectors match all":      {[]*kubevirt.Selectors{nil, {}}, 1},
		"every label must match":         {[]*kubevirt.Selectors{{VMI: set{"a": "1", "c": ""}}, {Namespace: set{"n": "2"}}}, -1},
		"most labels":                    {[]*kubevirt.Selectors{{VMI: set{"a": "1"}}, {Namespace: namespace}}, 1},
		"then most VMI labels":           {[]*kubevirt.Selectors{{Namespace: namespace}, {VMI: vmi}}, 1},
		"then the first name":            {[]*kubevirt.Selectors{{VMI: set{"a": "1"}}, {VMI: set{"b": "2"}}}, 0},
	} {
		var policies []*kubevirt.Policy
		var want *kubevirt.Policy
		for i, selectors := range tc.selectors {
			policy := &kubevirt.Policy{}
			policy.Name, policy.Spec.Selectors = fmt.Sprint("policy-", i), selectors
			policies = append(policies, policy)
			if i == tc.want {
				want = policy
			}
		}
		if got := matchPolicy(policies, vmi, namespace); got != want {
			t.Errorf("%s: got %+v, want %+v", name, got, want)
		}
	}
}
