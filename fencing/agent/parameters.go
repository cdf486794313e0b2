package agent

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/fencing/internal/agents"
	"github.com/belay-k8s/belay/fencing/internal/secret"
)

var (
	parameterName = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9_-]*$`)
	// credential matches canonical names. Only a Secret's values are redacted.
	credential = regexp.MustCompile(`(password|passwd|community|token|apikey|secret_key|hexadecimal_kg)$`)
)

// canonical is the name as agents match it.
func canonical(name string) string { return strings.ReplaceAll(name, "-", "_") }

func (d Device) check() error {
	if d.Agent == "" || !filepath.IsAbs(d.Agent) && strings.ContainsAny(d.Agent, `/\ `) {
		return fmt.Errorf("the agent %q is neither a program's name nor an absolute path", d.Agent)
	}
	if why := agents.NoPower(d.Agent); why != "" {
		return fmt.Errorf("the agent %s %s, so its \"off\" is no evidence", d.Agent, why)
	}
	for name := range d.Parameters {
		if credential.MatchString(canonical(name)) {
			return fmt.Errorf("the parameter %q belongs in the device's Secret", name)
		}
	}
	if _, err := encode(d.Parameters); err != nil {
		return err
	}
	if d.Secret == (types.NamespacedName{}) {
		return nil
	}
	return secret.CheckName(d.Secret)
}

// encode renders sets of parameters as an agent reads them, one to a line. Its
// errors quote no value.
func encode(sets ...map[string]string) (string, error) {
	var lines []string
	seen := map[string]bool{}
	for _, set := range sets {
		for name, value := range set {
			if err := checkParameter(name, value); err != nil {
				return "", fmt.Errorf("the parameter %q %w", name, err)
			}
			if seen[canonical(name)] {
				return "", fmt.Errorf("the parameter %q is given twice", canonical(name))
			}
			seen[canonical(name)] = true
			// Agents trim a line, and then drop one pair of quotes.
			if value != strings.TrimSpace(value) || strings.HasPrefix(value, `"`) {
				value = `"` + value + `"`
			}
			lines = append(lines, name+"="+value+"\n")
		}
	}
	slices.Sort(lines)
	return strings.Join(lines, ""), nil
}

func checkParameter(name, value string) error {
	switch {
	case !parameterName.MatchString(name):
		return errors.New(`is not a name such as "ip" or "ssl_insecure"`)
	case name == "action":
		return errors.New("is set by belay")
	case canonical(name) == "missing_as_off":
		return errors.New("would make a wrong plug read as off")
	case strings.ContainsAny(value, "\n\r\x00"):
		return errors.New("holds a line break or NUL, which could start another parameter")
	}
	return nil
}
