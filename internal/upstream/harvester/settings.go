// Package harvester holds typed views of Harvester's objects.
package harvester

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/belay-k8s/belay/internal/kube"
)

// GroupVersion is that of Harvester's API.
var GroupVersion = schema.GroupVersion{Group: "harvesterhci.io", Version: "v1beta1"}

// Settings are cluster-scoped.
var Settings = kube.Resource[Setting]{GVR: GroupVersion.WithResource("settings"), Kind: "Setting.harvesterhci.io"}

// Setting is one of Harvester's settings. An empty value means the default.
type Setting struct {
	metav1.ObjectMeta `json:"metadata"`
	Value             string `json:"value"`
	Default           string `json:"default"`
}

// ForceResetSetting names the setting behind ForceResetPolicy.
const ForceResetSetting = "vm-force-reset-policy"

// ForceResetPolicy says when Harvester releases an unready node's VMs, on a
// timer and without proof that the node has stopped.
type ForceResetPolicy struct {
	Enabled bool
	// After is the period plus, since Harvester 1.7, vmMigrationTimeout. It is 0
	// if there is no period, since Harvester then rejects the whole value.
	After time.Duration
}

// defaultMigrationTimeout is how many seconds Harvester 1.7 and later take an
// omitted or zero vmMigrationTimeout for.
const defaultMigrationTimeout = 180

// ReadForceResetPolicy returns nil if the cluster has no such setting.
func ReadForceResetPolicy(ctx context.Context, c *kube.Client) (*ForceResetPolicy, error) {
	setting, err := Settings.Get(ctx, c, "", ForceResetSetting)
	if kube.UnlessAbsent(err) != nil {
		return nil, err
	}
	if setting == nil || cmp.Or(setting.Value, setting.Default) == "" {
		return nil, nil
	}
	policy, err := parseForceResetPolicy(setting)
	if err != nil {
		return nil, kube.Invalid(Settings.RefTo(setting), err)
	}
	return policy, nil
}

func parseForceResetPolicy(setting *Setting) (*ForceResetPolicy, error) {
	var fields struct {
		Enable           bool  `json:"enable"`
		Period           int64 `json:"period"`
		MigrationTimeout int64 `json:"vmMigrationTimeout"`
	}
	if err := json.Unmarshal([]byte(cmp.Or(setting.Value, setting.Default)), &fields); err != nil {
		return nil, fmt.Errorf(`value is not JSON like {"enable":true,"period":300}: %w`, err)
	}
	if !fields.Enable {
		return &ForceResetPolicy{}, nil
	}
	if fields.Period < 0 || fields.MigrationTimeout < 0 {
		return nil, errors.New("period and vmMigrationTimeout must not be negative")
	}
	if fields.Period == 0 {
		return &ForceResetPolicy{Enabled: true}, nil
	}
	// An upgrade rewrites the default and leaves the value, so only the default tells
	// which release reads it.
	if strings.Contains(setting.Default, `"vmMigrationTimeout"`) {
		fields.MigrationTimeout = cmp.Or(fields.MigrationTimeout, defaultMigrationTimeout)
	}
	seconds := min(fields.Period, math.MaxInt32) + min(fields.MigrationTimeout, math.MaxInt32)
	return &ForceResetPolicy{Enabled: true, After: time.Duration(seconds) * time.Second}, nil
}
