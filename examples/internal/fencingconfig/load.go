package fencingconfig

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"go.yaml.in/yaml/v3"
)

// Load reads a file. It refuses whatever it would otherwise have to ignore.
func Load(path string) (Config, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return Config{}, err
	}
	config, err := Parse(text)
	if err != nil {
		return Config{}, fmt.Errorf("%s: %w", path, err)
	}
	return config, nil
}

// Parse is Load for a file's content.
func Parse(text []byte) (config Config, err error) {
	document, err := onlyDocument(text)
	if err != nil {
		return Config{}, err
	}
	// Only a Decoder can refuse unknown keys.
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	decoder.KnownFields(true)
	if err := decoder.Decode(&config); err != nil {
		return Config{}, err
	}
	return config, refuseNulls(document)
}

func onlyDocument(text []byte) (*yaml.Node, error) {
	var only *yaml.Node
	for decoder, first := yaml.NewDecoder(bytes.NewReader(text)), true; ; first = false {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF) && only == nil:
			return nil, errors.New("the file is empty; for the defaults, write {}")
		case errors.Is(err, io.EOF):
			return only, nil
		case err != nil:
			return nil, err
		case isNull(document.Content[0]):
		case !first:
			return nil, fmt.Errorf(`line %d: "---" starts a second document, and there can be only one`, document.Line)
		default:
			only = &document
		}
	}
}

func isNull(node *yaml.Node) bool { return node.ShortTag() == "!!null" }

// refuseNulls finds a key with no value, which decodes as if it were not there. A
// bare "heartbeat:", for one, would turn the veto off.
func refuseNulls(node *yaml.Node) error {
	if isNull(node) {
		return fmt.Errorf("line %d: the value is missing; give one, or {} for a driver with no settings", node.Line)
	}
	for _, child := range node.Content {
		if err := refuseNulls(child); err != nil {
			return err
		}
	}
	return nil
}
