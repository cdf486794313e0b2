package fencingconfig

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
)

// Load reads a file. It refuses whatever it would otherwise have to ignore. Its
// errors quote no value, which could be a password in the wrong place.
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

func parse(text []byte) (config Config, err error) {
	document, err := onlyDocument(text)
	if err != nil {
		return Config{}, errors.Join(err, strayCharacter(text))
	}
	// Only a Decoder can refuse unknown keys.
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	decoder.KnownFields(true)
	if err := decoder.Decode(&config); err != nil {
		return Config{}, errors.Join(reword(err), strayCharacter(text))
	}
	return config, checkValues(document)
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

// checkValues refuses what decodes without complaint, but not as it was meant. A
// bare "heartbeat:", for one, would turn the veto off.
func checkValues(node *yaml.Node) error {
	switch {
	case isNull(node):
		return fmt.Errorf("line %d: the value is missing; give one, or {} for a driver with no settings", node.Line)
	case strings.ContainsAny(node.Value, "“”„‘’"):
		return fmt.Errorf("line %d: it has curly quotes; use straight ones", node.Line)
	case strings.ContainsAny(node.Value, invisible):
		return fmt.Errorf("line %d: %s", node.Line, invisibleHint)
	}
	for _, child := range node.Content {
		if err := checkValues(child); err != nil {
			return err
		}
	}
	return nil
}

const (
	invisible     = "\u00a0\u200b\u202f"
	invisibleHint = "it has a no-break or zero-width space, as text copied from a web page may"
)

// strayCharacter names what the parser's own message does not explain.
func strayCharacter(text []byte) error {
	if bytes.ContainsRune(text, 0) {
		return nil // UTF-16, which the parser reads if it has a byte-order mark.
	}
	for i, line := range strings.Split(string(text), "\n") {
		content, _, _ := strings.Cut(line, "#")
		switch {
		case !utf8.ValidString(line):
			return fmt.Errorf("line %d: it is not UTF-8; save the file as that", i+1)
		case strings.HasPrefix(strings.TrimLeft(line, " "), "\t"):
			return fmt.Errorf("line %d: it is indented with a tab; use spaces", i+1)
		case strings.HasPrefix(line, "```"):
			return fmt.Errorf("line %d: it is a Markdown code fence; remove it", i+1)
		case strings.ContainsAny(content, invisible):
			return fmt.Errorf("line %d: %s", i+1, invisibleHint)
		}
	}
	return nil
}

var (
	unknownKey = regexp.MustCompile(`field (.*) not found in type \S+`)
	wrongType  = regexp.MustCompile(`(?s)cannot unmarshal .* into (\S+)$`)
)

// reword replaces Go's type names, and drops quoted values.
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
	case goType == "bool":
		return "true or false, without quotes"
	case goType == "string":
		return "a single value"
	case strings.HasPrefix(goType, "[]"):
		return `a list, each item starting with "- "`
	}
	return "keys with values"
}
