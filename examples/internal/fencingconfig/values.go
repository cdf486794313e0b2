package fencingconfig

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

// Duration is positive where it is given: the library would take a zero for its default.
type Duration time.Duration

// UnmarshalYAML implements yaml.Unmarshaler.
func (d *Duration) UnmarshalYAML(node *yaml.Node) error {
	parsed, err := time.ParseDuration(node.Value)
	if err != nil || parsed <= 0 {
		return want(node, "a positive duration with a unit, such as 90s")
	}
	*d = Duration(parsed)
	return nil
}

// MarshalYAML implements yaml.Marshaler.
func (d Duration) MarshalYAML() (any, error) { return time.Duration(d).String(), nil }

// Percent is decimal and whole. As YAML's own numbers, 060 would be 48, and 66.6 would be 66.
type Percent int

// UnmarshalYAML implements yaml.Unmarshaler.
func (p *Percent) UnmarshalYAML(node *yaml.Node) error {
	parsed, err := strconv.Atoi(strings.TrimSpace(strings.TrimSuffix(node.Value, "%")))
	if err != nil || parsed < 1 || parsed > 99 {
		return want(node, "a whole number from 1 to 99")
	}
	*p = Percent(parsed)
	return nil
}

func want(node *yaml.Node, what string) error {
	return &yaml.TypeError{Errors: []string{fmt.Sprintf("line %d: want %s", node.Line, what)}}
}
