package medik8s

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/belay-k8s/belay/fencing/internal/agents"
)

// agentCall is the command line that a FenceAgentsRemediation runs for one node,
// but for the parameters in Secrets, which belay cannot see.
type agentCall struct {
	agent string
	args  []string
}

func parseAgentCall(raw runtime.RawExtension, node string) (agentCall, error) {
	var spec struct {
		Agent  string                       `json:"agent"`
		Shared map[string]string            `json:"sharedparameters"`
		Nodes  map[string]map[string]string `json:"nodeparameters"`
	}
	if len(raw.Raw) > 0 && json.Unmarshal(raw.Raw, &spec) != nil {
		return agentCall{}, errors.New("its parameters cannot be read")
	}
	parameters := map[string]string{}
	maps.Copy(parameters, spec.Shared)
	for name, values := range spec.Nodes {
		if value, ok := values[node]; ok {
			parameters[name] = value
		}
	}
	call := agentCall{agent: spec.Agent}
	for name, value := range parameters {
		// A name becomes an argument as it is, so it may hold its own value.
		if value != "" {
			name += "=" + value
		}
		call.args = append(call.args, name)
	}
	return call, nil
}

// values returns what an option is set to, in lower case, under any spelling that
// agents accept: any start of its long name, or its letter if it has one.
func (c agentCall) values(long, letter string) []string {
	var values []string
	for _, arg := range c.args {
		name, value, _ := strings.Cut(arg, "=")
		switch {
		case len(name) > len("--") && strings.HasPrefix("--"+long, name):
		case letter != "" && strings.HasPrefix(arg, "-"+letter):
			value = strings.TrimPrefix(arg[len("-"+letter):], "=")
		default:
			continue
		}
		values = append(values, strings.ToLower(value))
	}
	return values
}

func other(than ...string) func(string) bool {
	return func(value string) bool { return !slices.Contains(than, value) }
}

// checkAgent refuses a remediation's spec whose call succeeds while the machine runs
// on, and so is no evidence. A SelfNodeRemediation has no agent, and passes.
func checkAgent(spec runtime.RawExtension, node string) error {
	c, err := parseAgentCall(spec, node)
	if err != nil {
		return err
	}
	if why := agents.NoPower(c.agent); why != "" && filepath.Base(c.agent) != agents.SBD {
		return fmt.Errorf("its agent %s %s", c.agent, why)
	}
	for name, why := range agents.FalseOff {
		if long := strings.ReplaceAll(name, "_", "-"); len(c.values(long, "")) > 0 {
			return fmt.Errorf("its parameter --%s %s", long, why)
		}
	}
	if slices.ContainsFunc(c.values("action", "o"), other("off", "reboot")) {
		return errors.New("its action is neither off nor reboot")
	}
	return nil
}

func (c agentCall) reboots() bool {
	actions := c.values("action", "o")
	return len(actions) == 0 || slices.ContainsFunc(actions, other("off"))
}

// unverified returns the agent or parameter with which a call stops the machine
// without seeing it off, or "".
func (c agentCall) unverified() string {
	// Nobody reads a remediation's device while the node lives.
	if filepath.Base(c.agent) == agents.SBD || agents.OffByDefault(c.agent) {
		return filepath.Base(c.agent)
	}
	methods := c.values("method", "m")
	cycles := slices.ContainsFunc(methods, other("onoff")) || len(methods) == 0 && agents.CyclesByDefault(c.agent)
	if cycles && c.reboots() {
		return "--method=cycle"
	}
	return ""
}
