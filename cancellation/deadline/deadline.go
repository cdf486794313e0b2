// Package deadline works out a migration token's window: how long the token
// lives without renewal.
//
// The window is not the time that a migration may take. A healthy migration's
// token is renewed, and KubeVirt enforces its own limits on the transfer.
//
//	window = min(migration timeout, node-down timeout)
//
// [Calculate] is the formula, and a [Reader] feeds it a cluster's settings.
// Each result says where its operands came from.
package deadline

import (
	"fmt"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/util/version"
)

// Unbounded is a disabled timeout.
const Unbounded time.Duration = math.MaxInt64

const (
	fallbackMigration = 800 * time.Second
	fallbackNodeDown  = 300 * time.Second

	// longest is the most that a Lease's duration can hold.
	longest = math.MaxInt32 * time.Second
)

// The sources, each before those that it overrides.
const (
	sourceCaller = "Caller"

	sourceVMI             = "VirtualMachineInstance"
	sourceMigrationPolicy = "MigrationPolicy"
	sourceKubeVirt        = "KubeVirt"
	sourceKubeVirtDefault = "KubeVirtDefault"

	sourceLonghorn  = "LonghornSetting"
	sourceHarvester = "HarvesterSetting"

	sourceFallback = "Fallback"
)

// Inputs are the settings that a window depends on. A zero or nil field is
// absent, and so is a negative one.
type Inputs struct {
	// MigrationTimeout and NodeDownTimeout are the caller's own values.
	MigrationTimeout, NodeDownTimeout time.Duration

	// GuestBytes is what a migration copies: memory, and any migrated disks.
	GuestBytes int64
	// The rates are completionTimeoutPerGiB as frozen in the VMI, in the
	// matching MigrationPolicy and in the KubeVirt CR. Zero disables the timeout.
	VMIRate, PolicyRate, KubeVirtRate *int64
	// PolicyName names the policy behind PolicyRate.
	PolicyName string
	// KubeVirtVersion, such as "v1.4.1", selects the default rate.
	KubeVirtVersion string

	// LonghornTimeout is Longhorn's node-down-pod-deletion-timeout, and
	// HarvesterTimeout the total of Harvester's vm-force-reset-policy.
	LonghornTimeout, HarvesterTimeout time.Duration
}

// Result is a window and its operands.
type Result struct {
	// Window is in whole seconds, and at least one.
	Window time.Duration
	// Migration and NodeDown are the two timeouts.
	Migration, NodeDown struct {
		// Timeout is positive, or Unbounded.
		Timeout time.Duration
		// Source is Caller, VirtualMachineInstance, MigrationPolicy, KubeVirt, KubeVirtDefault,
		// LonghornSetting, HarvesterSetting or Fallback.
		Source string
		// Detail names the setting and shows the arithmetic.
		Detail string
	}
}

func (r Result) String() string {
	return fmt.Sprintf("%s = min(migration %s [%s], node down %s [%s])",
		seconds(r.Window), seconds(r.Migration.Timeout), r.Migration.Detail, seconds(r.NodeDown.Timeout), r.NodeDown.Detail)
}

type operand struct {
	Timeout        time.Duration
	Source, Detail string
}

func seconds(d time.Duration) string {
	if d == Unbounded {
		return "unbounded"
	}
	return fmt.Sprintf("%d s", d/time.Second)
}

// Calculate returns the window for the inputs. With none, or with both timeouts
// disabled, it is 300 s.
func Calculate(in Inputs) Result {
	result := Result{Migration: in.migration(), NodeDown: in.nodeDown()}
	window := min(result.Migration.Timeout, result.NodeDown.Timeout)
	if window == Unbounded {
		window = fallbackNodeDown
	}
	result.Window = max(min(window, longest).Truncate(time.Second), time.Second)
	return result
}

func (in Inputs) migration() operand {
	if in.MigrationTimeout > 0 {
		return operand{in.MigrationTimeout, sourceCaller, "the caller's value"}
	}
	for _, candidate := range []struct {
		rate   *int64
		source string
		from   string
	}{
		{in.VMIRate, sourceVMI, "frozen in the VMI"},
		{in.PolicyRate, sourceMigrationPolicy, "MigrationPolicy " + in.PolicyName},
		{in.KubeVirtRate, sourceKubeVirt, "the KubeVirt CR"},
		{defaultRate(in.KubeVirtVersion), sourceKubeVirtDefault, "the default of KubeVirt " + in.KubeVirtVersion},
	} {
		if candidate.rate == nil || *candidate.rate < 0 {
			continue
		}
		if *candidate.rate == 0 {
			return operand{Unbounded, candidate.source, candidate.from + ": completionTimeoutPerGiB is 0"}
		}
		if in.GuestBytes <= 0 {
			return operand{fallbackMigration, sourceFallback, "fallback: the guest's size is unknown"}
		}
		// Despite the setting's name, KubeVirt counts decimal gigabytes, rounded up.
		size := (in.GuestBytes-1)/1e9 + 1
		timeout := longest
		if *candidate.rate <= math.MaxInt32/size {
			timeout = time.Duration(*candidate.rate*size) * time.Second
		}
		return operand{timeout, candidate.source, fmt.Sprintf("%s: %d s × %d GB", candidate.from, *candidate.rate, size)}
	}
	return operand{fallbackMigration, sourceFallback, "fallback"}
}

// defaultRate is nil for an image tag that is no version, such as a digest.
func defaultRate(tag string) *int64 {
	v, err := version.ParseGeneric(tag)
	if err != nil {
		return nil
	}
	rate := int64(800)
	if v.AtLeast(version.MustParseGeneric("1.4")) {
		rate = 150
	}
	return &rate
}

func (in Inputs) nodeDown() operand {
	switch {
	case in.NodeDownTimeout > 0:
		return operand{in.NodeDownTimeout, sourceCaller, "the caller's value"}
	case in.LonghornTimeout > 0:
		return operand{in.LonghornTimeout, sourceLonghorn, "Longhorn's " + longhornSetting}
	case in.HarvesterTimeout > 0:
		return operand{in.HarvesterTimeout, sourceHarvester, "Harvester's vm-force-reset-policy"}
	}
	return operand{fallbackNodeDown, sourceFallback, "fallback"}
}
