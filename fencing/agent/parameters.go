package agent

import (
	"cmp"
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

var parameterName = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9_-]*$`)

// aliases are the older names that agents still accept.
var aliases = map[string]string{
	"debug": "debug_file", "ipaddr": "ip", "login": "username", "passwd": "password",
	"passwd_script": "password_script", "port": "plug", "secure": "ssh", "sudo": "use_sudo",
}

// canonical is the one name of a parameter that agents know under several.
func canonical(name string) string {
	name = strings.ReplaceAll(name, "-", "_")
	return cmp.Or(aliases[name], name)
}

// parameters are an agent's input, by canonical name.
type parameters map[string]string

// merge joins sets of parameters. Its errors quote no value.
func merge(sets ...map[string]string) (parameters, error) {
	merged := parameters{}
	for _, set := range sets {
		for name, value := range set {
			if err := checkParameter(name, value); err != nil {
				return nil, fmt.Errorf("the parameter %q %w", name, err)
			}
			if _, twice := merged[canonical(name)]; twice {
				return nil, fmt.Errorf("the parameter %q is given twice", canonical(name))
			}
			merged[canonical(name)] = value
		}
	}
	return merged, nil
}

// encode renders parameters as an agent reads them, one to a line. Each keeps the
// name that it has in the given sets, since an agent need not know every alias.
func (p parameters) encode(sets ...map[string]string) string {
	written := map[string]string{}
	for _, set := range sets {
		for name := range set {
			written[canonical(name)] = name
		}
	}
	var lines []string
	for name, value := range p {
		// Agents trim a line, and then drop one pair of quotes.
		if value != strings.TrimSpace(value) || strings.HasPrefix(value, `"`) {
			value = `"` + value + `"`
		}
		lines = append(lines, cmp.Or(written[name], name)+"="+value+"\n")
	}
	slices.Sort(lines)
	return strings.Join(lines, "")
}

func checkParameter(name, value string) error {
	if !parameterName.MatchString(name) {
		return errors.New(`is not a name such as "ip" or "ssl_insecure"`)
	}
	if strings.ContainsAny(value, "\n\r\x00") {
		return errors.New("holds a line break or NUL, which could start another parameter")
	}
	switch name = canonical(name); name {
	case "action":
		return errors.New("is set by belay")
	case "delay":
		return errors.New("would use up the time that a power-off has; use failover's grace period")
	case "verbose", "verbose_level", "debug_file", "boto3_debug":
		return errors.New("would have the agent log its credentials")
	case "password_script", "snmp_priv_passwd_script":
		return errors.New("would supply a credential that belay cannot hide; put that in the device's Secret")
	case "ssl_insecure", "insecure":
		// Agents test only whether it is there. Dropping it is no answer either: to
		// some it is what turns TLS on.
		if !slices.Contains([]string{"1", "yes", "on", "true"}, strings.ToLower(value)) {
			return errors.New(`turns verification off whatever its value; to verify, leave it out, and set "ssl_secure" if the agent has it`)
		}
	}
	if why := agents.FalseOff[name]; why != "" {
		return errors.New(why)
	}
	return nil
}

func (d Device) check(opts Options) error {
	if d.Agent == "" || !filepath.IsAbs(d.Agent) && strings.ContainsAny(d.Agent, `/\ `) {
		return fmt.Errorf("the agent %q is neither a program's name nor an absolute path", d.Agent)
	}
	switch program, why := filepath.Base(d.Agent), agents.NoPower(d.Agent); {
	case program == agents.Dummy && opts.AllowDummyForTests:
	case program == agents.Dummy:
		return fmt.Errorf("the agent %s %s; in a test, set allowDummyForTests", d.Agent, why)
	case why != "":
		return fmt.Errorf("the agent %s %s, so its \"off\" is no evidence", d.Agent, why)
	case program == "fence_vmware":
		return fmt.Errorf("the agent %s puts its password on a command line; use fence_vmware_rest", d.Agent)
	}
	for name := range d.Parameters {
		if confidential.MatchString(canonical(name)) {
			return fmt.Errorf("the parameter %q belongs in the device's Secret", name)
		}
	}
	if _, err := merge(d.Parameters); err != nil {
		return err
	}
	if d.Secret == (types.NamespacedName{}) {
		return nil
	}
	return secret.CheckName(d.Secret)
}
