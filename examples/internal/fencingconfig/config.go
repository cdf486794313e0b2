// Package fencingconfig reads the example controller's fencing file.
package fencingconfig

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"time"

	// Unlike sigs.k8s.io/yaml, it keeps a value's text: outlet 010 stays 010,
	// and does not become 8.
	"go.yaml.in/yaml/v3"
)

// Config is the file. Its zero value takes no power action.
type Config struct {
	PowerOff             bool          `yaml:"powerOff,omitempty"`
	PowerOn              bool          `yaml:"powerOn,omitempty"`
	NodeSelector         string        `yaml:"nodeSelector,omitempty"`
	LookAfter            time.Duration `yaml:"lookAfter,omitempty"`
	UnreadyGrace         time.Duration `yaml:"unreadyGrace,omitempty"`
	MinHealthyPercent    *int          `yaml:"minHealthyPercent,omitempty"`
	LeaveIsolatedRunning bool          `yaml:"leaveIsolatedRunning,omitempty"`
	LockNamespace        string        `yaml:"lockNamespace,omitempty"`
	DeleteGoneNodes      bool          `yaml:"deleteGoneNodes,omitempty"`
	DeleteAttachments    bool          `yaml:"deleteAttachments,omitempty"`
	AllowAssumed         bool          `yaml:"allowAssumed,omitempty"`
	Heartbeat            *Heartbeat    `yaml:"heartbeat,omitempty"`
	Fencers              []Stage       `yaml:"fencers,omitempty"`
}

// Heartbeat says where the nodes write their second heartbeat.
type Heartbeat struct {
	Directory    string        `yaml:"directory"`
	Window       time.Duration `yaml:"window,omitempty"`
	NodeSelector string        `yaml:"nodeSelector,omitempty"`
}

// Stage is one rung of the escalation. It names exactly one driver.
type Stage struct {
	Timeout  time.Duration       `yaml:"timeout,omitempty"`
	Redfish  map[string]BMC      `yaml:"redfish,omitempty"`
	Agent    map[string][]Device `yaml:"agent,omitempty"`
	Medik8s  *Medik8s            `yaml:"medik8s,omitempty"`
	Seeder   *Seeder             `yaml:"seeder,omitempty"`
	KubeVirt *KubeVirt           `yaml:"kubevirt,omitempty"`
}

// BMC is a node's Redfish service. Its Secret is in the evidence namespace.
type BMC struct {
	Endpoint           string `yaml:"endpoint"`
	Secret             string `yaml:"secret"`
	System             string `yaml:"system,omitempty"`
	InsecureSkipVerify bool   `yaml:"insecureSkipVerify,omitempty"`
}

// Device is one power feed of a node. Its Secret is in the evidence namespace.
type Device struct {
	Agent      string            `yaml:"agent"`
	Parameters map[string]string `yaml:"parameters,omitempty"`
	Secret     string            `yaml:"secret,omitempty"`
}

// Medik8s names a kind of remediation. Without a template it is only adopted.
type Medik8s struct {
	Kind      string `yaml:"kind"`
	Namespace string `yaml:"namespace"`
	Template  string `yaml:"template,omitempty"`
}

// Seeder says where Harvester's Inventories are.
type Seeder struct {
	Namespace string `yaml:"namespace,omitempty"`
}

// KubeVirt leads to the cluster whose VMs are this cluster's nodes.
type KubeVirt struct {
	Kubeconfig        string `yaml:"kubeconfig"`
	Namespace         string `yaml:"namespace"`
	EvidenceNamespace string `yaml:"evidenceNamespace,omitempty"`
}

// Load reads a file. It refuses whatever it would otherwise have to ignore.
func Load(path string) (Config, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return Config{}, err
	}
	config, err := parse(text)
	if err != nil {
		return Config{}, fmt.Errorf("%s: %w", path, err)
	}
	return config, nil
}

func parse(text []byte) (Config, error) {
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	decoder.KnownFields(true)
	var config *Config
	if err := decoder.Decode(&config); err != nil && !errors.Is(err, io.EOF) {
		return Config{}, reword(err)
	}
	if config == nil {
		return Config{}, errors.New("the file is empty; for the defaults, write {}")
	}
	for {
		var further any
		switch err := decoder.Decode(&further); {
		case errors.Is(err, io.EOF):
			return *config, nil
		case err != nil || further != nil:
			return Config{}, errors.New("the file holds more than one YAML document")
		}
	}
}

var (
	unknownKey = regexp.MustCompile(`field (.*) not found in type \S+`)
	wrongType  = regexp.MustCompile("(?s)cannot unmarshal .* into (\\S+)$")
)

// reword replaces Go's type names. It also drops the quoted value, which could
// be a password in the wrong place.
func reword(err error) error {
	var mismatch *yaml.TypeError
	if !errors.As(err, &mismatch) {
		return err
	}
	var problems []string
	for _, problem := range mismatch.Errors {
		problem = unknownKey.ReplaceAllString(problem, `unknown key "$1"`)
		if match := wrongType.FindStringSubmatch(problem); match != nil {
			problem = strings.TrimSuffix(problem, match[0]) + "want " + describe(match[1])
		}
		problems = append(problems, problem)
	}
	return errors.New(strings.Join(problems, "; "))
}

func describe(goType string) string {
	switch {
	case goType == "time.Duration":
		return "a duration with a unit, such as 90s"
	case goType == "bool":
		return "true or false"
	case goType == "int":
		return "a whole number"
	case goType == "string":
		return "a single value"
	case strings.HasPrefix(goType, "[]"):
		return `a list, each item starting with "- "`
	}
	return "keys with values"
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
