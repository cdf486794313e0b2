package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	utilversion "k8s.io/apimachinery/pkg/util/version"

	"github.com/belay-k8s/belay/examples/internal/version"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/policy"
	harvesterviews "github.com/belay-k8s/belay/internal/upstream/harvester"
	kubevirtviews "github.com/belay-k8s/belay/internal/upstream/kubevirt"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// verdict is how a check came out.
type verdict string

const (
	passed  verdict = "ok"
	warned  verdict = "warning"
	failed  verdict = "failed"
	unknown verdict = "unknown"
)

type checkResult struct {
	Name    string  `json:"name"`
	Verdict verdict `json:"verdict"`
	Detail  string  `json:"detail"`
	Remedy  string  `json:"remedy,omitempty"`
}

// checker is one run of the command check.
type checker struct {
	*session
	client              *kube.Client
	controllerNamespace string
	// roles are the controller's, if it was found.
	roles   []string
	results []checkResult
}

func checkCommand(s *session) *cobra.Command {
	c := &checker{session: s}
	command := &cobra.Command{
		Use:   "check",
		Short: "Test an installation: versions, rights, namespaces, policies, fencers and Harvester's timer",
		Long: `Test an installation: versions, rights, namespaces, policies, fencers and Harvester's timer.

It reads the controller's roles and namespaces from its Deployment, and changes nothing.
The exit code is 5 if a check fails, and otherwise 1 if one could not be made.`,
		Args: cobra.NoArgs,
		RunE: s.connected(func(ctx context.Context, _ []string) error { return c.run(ctx) }),
	}
	command.Flags().StringVar(&c.controllerNamespace, "controller-namespace", "belay-system", "Where the Deployment belay-controller is")
	return command
}

func (c *checker) run(ctx context.Context) error {
	c.client = &kube.Client{Host: c.host}
	if err := c.checkVersions(ctx); err != nil {
		return err
	}
	c.checkController(ctx)
	c.checkNamespacesExist(ctx)
	c.checkPolicies(ctx)
	c.checkFencers(ctx)
	c.checkTimer(ctx)
	err := c.result(map[string][]checkResult{"checks": c.results}, func() {
		for _, r := range c.results {
			c.say("%-8s %s: %s", r.Verdict, r.Name, r.Detail)
			if r.Remedy != "" {
				c.say("%-8s Remedy: %s", "", r.Remedy)
			}
		}
	})
	has := func(v verdict) bool {
		return slices.ContainsFunc(c.results, func(r checkResult) bool { return r.Verdict == v })
	}
	switch {
	case err != nil:
		return err
	case has(failed):
		return exitQuietly(exitBlocked)
	case has(unknown):
		return exitQuietly(exitFailed)
	}
	return nil
}

func (c *checker) note(name string, v verdict, detail, remedy string) {
	c.results = append(c.results, checkResult{name, v, detail, remedy})
}

// could notes a check that an error has prevented.
func (c *checker) could(name string, err error) bool {
	if err != nil {
		c.note(name, unknown, err.Error(), "")
	}
	return err == nil
}

// checkVersions fails if the cluster cannot be reached at all.
func (c *checker) checkVersions(ctx context.Context) error {
	reply, err := c.askServer(ctx, "/version")
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	var server struct{ GitVersion string }
	if err := json.NewDecoder(reply.Body).Decode(&server); err != nil || server.GitVersion == "" {
		return fmt.Errorf("ask the API server for its version: %s", reply.Status)
	}
	c.note(programName, passed, version.String(), "")
	c.checkVersion("Kubernetes", "1.28", server.GitVersion, true, nil)

	installations, err := kubevirtviews.Installations.List(ctx, c.client, c.kubeVirtNamespace, kube.All)
	installation := cmp.Or(append(installations, &kubevirtviews.Installation{})...)
	c.checkVersion("KubeVirt", "1.1", installation.Status.Version, len(installations) > 0, err)
	storage, err := lh.Settings.Get(ctx, c.client, c.longhornNamespace, "current-longhorn-version")
	c.checkVersion("Longhorn", "1.5", cmp.Or(storage, &lh.Setting{}).Value, storage != nil, err)
	platform, err := harvesterviews.Settings.Get(ctx, c.client, "", "server-version")
	c.checkVersion("Harvester", "1.3", cmp.Or(platform, &harvesterviews.Setting{}).Value, platform != nil, err)
	return nil
}

func (c *checker) checkVersion(project, oldest, text string, installed bool, err error) {
	switch parsed, unreadable := utilversion.ParseGeneric(text); {
	case !c.could(project, kube.UnlessAbsent(err)):
	case !installed:
		c.note(project, passed, "not found", "")
	case unreadable != nil:
		c.note(project, warned, fmt.Sprintf("%q is not a release's version", text), "")
	case parsed.LessThan(utilversion.MustParseGeneric(oldest)):
		c.note(project, failed, text+" is too old", "Upgrade to "+oldest+" or later.")
	default:
		c.note(project, passed, text, "")
	}
}

func (c *checker) plays(role string) bool { return slices.Contains(c.roles, role) }

func (c *checker) lockNamespace() string { return cmp.Or(c.fencing.LockNamespace, "medik8s-leases") }

func (c *checker) checkNamespacesExist(ctx context.Context) {
	wanted := []string{c.tokenNamespace, c.evidenceNamespace}
	if c.plays("failover") && c.fencing.PowerOff {
		wanted = append(wanted, c.lockNamespace())
	}
	for _, name := range wanted {
		switch namespace, err := kube.Namespaces.Get(ctx, c.client, "", name); {
		case !c.could("namespace "+name, err):
		case namespace == nil || namespace.DeletionTimestamp != nil:
			c.note("namespace "+name, failed, "it does not exist, or is being deleted", "Run `kubectl create namespace "+name+"`.")
		default:
			c.note("namespace "+name, passed, "exists", "")
		}
	}
	switch nodes, err := lh.Nodes.List(ctx, c.client, c.longhornNamespace, kube.All); {
	case kube.UnlessAbsent(err) == nil && err != nil, !c.could("namespace "+c.longhornNamespace, err):
	case len(nodes) == 0:
		c.note("namespace "+c.longhornNamespace, failed, "Longhorn's CRDs are installed, and it has no Longhorn node", "Set --longhorn-namespace to where Longhorn runs.")
	default:
		c.note("namespace "+c.longhornNamespace, passed, "Longhorn runs there", "")
	}
}

func (c *checker) checkPolicies(ctx context.Context) {
	for _, p := range policy.Probe(ctx, c.host, c.tokenNamespace) {
		switch name := "policy " + p.Name; {
		case p.State == policy.InForce:
			c.note(name, passed, "in force: it refuses "+p.Purpose, "")
		case p.State == policy.Stale:
			c.note(name, failed, p.Detail, "Restart the API servers.")
		case p.State == policy.Unknown:
			c.note(name, unknown, p.Detail, "")
		case p.OnRequest:
			c.note(name, passed, "not asked for", "")
		default:
			c.note(name, warned, "not in force, so nothing refuses "+p.Purpose, "On Kubernetes 1.30 or later, install the component policies.")
		}
	}
}

func (c *checker) checkFencers(ctx context.Context) {
	const name = "fencers"
	explainer, err := c.explainer(ctx, 0)
	if !c.could(name, err) {
		return
	}
	status, err := explainer.Status(ctx, "")
	if !c.could(name, err) {
		return
	}
	before := len(c.results)
	for _, f := range status.Findings {
		if f.Reason == failover.ReasonSourceDistrusted || f.Reason == failover.ReasonSourceUnverified {
			c.note("fencer of node "+f.Object.Name, failed, f.Message, f.Remedy)
		}
	}
	switch without := status.NodesWithoutFencer; {
	case len(c.results) > before:
	case without == nil:
		c.note(name, unknown, "you may not read the ConfigMaps of namespace "+c.evidenceNamespace, "")
	case *without == 0:
		c.note(name, passed, "every Ready node has one that is believed", "")
	case !c.plays("failover"):
		c.note(name, passed, "failover is not turned on, so a dead node waits for `kubectl belay fence --attest --failover`", "")
	default:
		c.note(name, warned, fmt.Sprintf("%d Ready nodes have no fencer that has read them as on", *without),
			"List each node in the fencing file, and read its Events. A fencer that only assumes, or leaves the reading to medik8s, never counts.")
	}
}

func (c *checker) checkTimer(ctx context.Context) {
	const name = "Harvester's timer"
	switch timer, err := harvesterviews.ReadForceResetPolicy(ctx, c.client); {
	case !c.could(name, err):
	case timer == nil || !timer.Enabled:
		c.note(name, passed, "off", "")
	case policy.Guarded(ctx, c.client, c.tokenNamespace):
		c.note(name, passed, "on, and refused by the guards", "")
	case c.plays("failover"):
		c.note(name, warned, fmt.Sprintf("Harvester releases an unready node's VMs after %s, with no proof that it has stopped", timer.After),
			"Set enable to false in the setting "+harvesterviews.ForceResetSetting+", and leave that to failover.")
	default:
		c.note(name, passed, "on, after "+timer.After.String(), "")
	}
}
