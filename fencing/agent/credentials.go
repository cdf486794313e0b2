package agent

import (
	"cmp"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/belay-k8s/belay/fencing/internal/secret"
)

var (
	// confidential matches the canonical names of what only a Secret may hold.
	confidential = regexp.MustCompile(`(password|passwd|community|token|api_?key|secret_key|hexadecimal_kg)$`)
	// oneWord matches a user name that stays one argument, and is no option, where
	// agents write it unquoted into ssh's command line.
	oneWord = regexp.MustCompile(`^[\pL\pN_][^\s\pZ\pC]*$`)
)

// checkCredentials refuses a Secret that holds anything else. Other parameters
// name programs to run and addresses to ask, so whoever could write the Secret
// could run code in the controller, or answer for a device.
func checkCredentials(data secret.Data) error {
	for key, value := range data {
		switch name := canonical(key); {
		case name == "username":
			if value != "" && !oneWord.MatchString(value) {
				return fmt.Errorf("the key %q must start with a letter or digit, and hold no space or line break", key)
			}
		case name != "access_key" && !confidential.MatchString(name):
			return fmt.Errorf("the key %q is no credential: move it to the device's parameters", key)
		}
	}
	return nil
}

// inherited are the variables that an agent gets from this process: how to find
// programs, reach a device and verify it.
var inherited = []string{
	"PATH", "HOME", "TMPDIR", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE",
	"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy",
}

func environment() []string {
	env := []string{"LC_ALL=C.UTF-8"}
	for _, name := range inherited {
		if value, ok := os.LookupEnv(name); ok {
			env = append(env, name+"="+value)
		}
	}
	return env
}

// divert takes out of the parameters those credentials that the agent would pass
// to another program as arguments, which every process on the node can read. It
// returns the variables through which that program gets them instead.
func (c *command) divert(p parameters) (env []string, err error) {
	switch filepath.Base(c.agent) {
	case "fence_ipmilan", "fence_ipmilanplus", "fence_idrac", "fence_ilo3", "fence_ilo4", "fence_ilo5", "fence_imm":
		return divertIPMI(p)
	case "fence_apc_snmp", "fence_eaton_snmp", "fence_emerson", "fence_ibmblade", "fence_intelmodular",
		"fence_ipdu", "fence_lindypdu", "fence_tripplite_snmp":
		if c.dir, err = os.MkdirTemp("", "belay-snmp-"); err != nil {
			return nil, fmt.Errorf("the SNMP tools' credentials need a writable TMPDIR: %w", err)
		}
		env = []string{"SNMPCONFPATH=" + c.dir, "SNMP_PERSISTENT_DIR=" + c.dir}
		return env, os.WriteFile(filepath.Join(c.dir, "snmp.conf"), []byte(divertSNMP(p)), 0o600)
	}
	return nil, nil
}

// divertIPMI has ipmitool read its environment. The agent has no parameter for
// further options, but it splits its timeout into words, and puts those after the
// empty password that they must override. An agent that did otherwise would fail
// to log in.
func divertIPMI(p parameters) (env []string, err error) {
	options := ""
	if password, ok := p["password"]; ok {
		env, options = append(env, "IPMI_PASSWORD="+password), " -E"
	}
	if digits, ok := p["hexadecimal_kg"]; ok {
		raw, err := hex.DecodeString(digits)
		key := strings.TrimRight(string(raw), "\x00") // ipmitool pads it again
		if err != nil || strings.Contains(key, "\x00") {
			return nil, errors.New(`"hexadecimal_kg" must be pairs of hexadecimal digits, with 00 only at the end: ipmitool takes any other key only as an argument`)
		}
		env, options = append(env, "IPMI_KGKEY="+key), options+" -K"
	}
	delete(p, "password")
	delete(p, "hexadecimal_kg")
	if options != "" {
		p["ipmitool_timeout"] = cmp.Or(p["ipmitool_timeout"], "2") + options
	}
	return env, nil
}

// divertSNMP returns an snmp.conf with the credentials.
func divertSNMP(p parameters) string {
	var conf strings.Builder
	_, authenticates := p["password"]
	if _, encrypts := p["snmp_priv_passwd"]; authenticates && encrypts {
		conf.WriteString("defSecurityLevel authPriv\n") // as the agent would infer
	}
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`)
	for name, directive := range map[string]string{"community": "defCommunity", "password": "defAuthPassphrase", "snmp_priv_passwd": "defPrivPassphrase"} {
		if value, ok := p[name]; ok {
			fmt.Fprintf(&conf, "%s \"%s\"\n", directive, escape.Replace(value))
		}
	}
	delete(p, "password")
	delete(p, "snmp_priv_passwd")
	if _, ok := p["community"]; ok {
		// The tools then use the file's. Without one, the agent would pass its default.
		p["community"] = ""
	}
	return conf.String()
}
