// Package fencingconfig reads the example controller's fencing file.
package fencingconfig

import (
	"errors"
	"maps"
	"slices"
	"strings"

	// Unlike sigs.k8s.io/yaml, it keeps a value's text: outlet 010 stays 010,
	// and does not become 8.
	"go.yaml.in/yaml/v3"
)

// Config is the file. Its zero value takes no power action.
type Config struct {
	PowerOff             bool       `yaml:"powerOff,omitempty"`
	PowerOn              *bool      `yaml:"powerOn,omitempty"`
	NodeSelector         string     `yaml:"nodeSelector,omitempty"`
	LookAfter            Duration   `yaml:"lookAfter,omitempty"`
	UnreadyGrace         Duration   `yaml:"unreadyGrace,omitempty"`
	MinHealthyPercent    Percent    `yaml:"minHealthyPercent,omitempty"`
	LeaveIsolatedRunning bool       `yaml:"leaveIsolatedRunning,omitempty"`
	LockNamespace        string     `yaml:"lockNamespace,omitempty"`
	DeleteGoneNodes      bool       `yaml:"deleteGoneNodes,omitempty"`
	DeleteAttachments    bool       `yaml:"deleteAttachments,omitempty"`
	AllowAssumed         bool       `yaml:"allowAssumed,omitempty"`
	Heartbeat            *Heartbeat `yaml:"heartbeat,omitempty"`
	Fencers              []Stage    `yaml:"fencers,omitempty"`
	Storage              Storage    `yaml:"storage,omitempty"`
}

// Storage says which volumes are fenced at the storage when no fencer can show that their
// node has stopped.
type Storage struct {
	Longhorn            bool     `yaml:"longhorn,omitempty"`
	NetworkFenceClasses []string `yaml:"networkFenceClasses,omitempty"`
}

// On reports whether any are.
func (s Storage) On() bool { return s.Longhorn || len(s.NetworkFenceClasses) > 0 }

// Heartbeat says where the nodes write their second heartbeat.
type Heartbeat struct {
	Directory    string   `yaml:"directory"`
	Window       Duration `yaml:"window,omitempty"`
	NodeSelector string   `yaml:"nodeSelector,omitempty"`
}

// Stage is one rung of the escalation. It names exactly one driver.
type Stage struct {
	// Name tells two agent stages apart.
	Name     string              `yaml:"name,omitempty"`
	Timeout  Duration            `yaml:"timeout,omitempty"`
	Redfish  map[string]BMC      `yaml:"redfish,omitempty"`
	Agent    map[string][]Device `yaml:"agent,omitempty"`
	Medik8s  *Medik8s            `yaml:"medik8s,omitempty"`
	Seeder   *Seeder             `yaml:"seeder,omitempty"`
	KubeVirt *KubeVirt           `yaml:"kubevirt,omitempty"`
	// AllowDummyForTests lets an agent stage use fence_dummy.
	AllowDummyForTests bool `yaml:"allowDummyForTests,omitempty"`
}

// BMC is a node's Redfish service. Its Secret is in the evidence namespace.
type BMC struct {
	Endpoint           string `yaml:"endpoint"`
	Secret             string `yaml:"secret"`
	System             string `yaml:"system,omitempty"`
	UUID               string `yaml:"uuid,omitempty"`
	Fingerprint        string `yaml:"fingerprint,omitempty"`
	ServerName         string `yaml:"serverName,omitempty"`
	RSAKeyExchange     bool   `yaml:"rsaKeyExchange,omitempty"`
	InsecureSkipVerify bool   `yaml:"insecureSkipVerify,omitempty"`
}

// Device is one power feed of a node. Its Secret is in the evidence namespace.
type Device struct {
	Agent      string            `yaml:"agent"`
	Parameters map[string]string `yaml:"parameters,omitempty"`
	Secret     string            `yaml:"secret,omitempty"`
	Outlet     bool              `yaml:"outlet,omitempty"`
}

// Medik8s names a kind of remediation. Without a template it is only adopted.
type Medik8s struct {
	Kind      string `yaml:"kind"`
	Namespace string `yaml:"namespace"`
	Template  string `yaml:"template,omitempty"`
}

// Seeder says where Harvester's Inventories are.
type Seeder struct {
	Namespace string   `yaml:"namespace,omitempty"`
	Settle    Duration `yaml:"settle,omitempty"`
}

// KubeVirt leads to the cluster whose VMs are this cluster's nodes.
type KubeVirt struct {
	Kubeconfig        string            `yaml:"kubeconfig"`
	Namespace         string            `yaml:"namespace"`
	EvidenceNamespace string            `yaml:"evidenceNamespace,omitempty"`
	HostLabels        map[string]string `yaml:"hostLabels,omitempty"`
	VMLabels          map[string]string `yaml:"vmLabels,omitempty"`
}

// Nodes returns those that the stage lists, sorted. Only redfish and agent list any.
func (s Stage) Nodes() []string {
	return append(slices.Sorted(maps.Keys(s.Redfish)), slices.Sorted(maps.Keys(s.Agent))...)
}

// Nodes returns those that any stage lists, sorted.
func (c Config) Nodes() (nodes []string) {
	for _, stage := range c.Fencers {
		nodes = append(nodes, stage.Nodes()...)
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}

// String returns the configuration in its plainest form.
func (c Config) String() string {
	var text strings.Builder
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	if err := errors.Join(encoder.Encode(c), encoder.Close()); err != nil {
		return err.Error()
	}
	return text.String()
}
