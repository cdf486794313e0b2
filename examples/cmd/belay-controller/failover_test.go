package main

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/examples/internal/fencingconfig"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/process"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
	"github.com/belay-k8s/belay/internal/testbed/standin/medik8s"
	"github.com/belay-k8s/belay/internal/testbed/standin/seeder"
)

// outage is a cell without workloads, whose first node fails.
type outage struct {
	*rig.Site
	t      *testing.T
	victim string
	config fencingconfig.Config
}

func newOutage(t *testing.T) *outage {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Heartbeat: time.Second})
	cell.Must(longhorn.InstallElsewhere(cell.World))
	config := fencingconfig.Config{LookAfter: fencingconfig.Duration(3 * time.Second), UnreadyGrace: fencingconfig.Duration(time.Second), PowerOn: new(bool)}
	return &outage{Site: &rig.Site{Cell: cell}, t: t, victim: cell.Nodes[0], config: config}
}

func (o *outage) start(file, grant string, args ...string) *rig.Controller {
	command := controller([]string{"failover"}, append(args, "--fencing-config", file)...)
	command.Grants = []string{grant}
	return command.Start(o.Cell)
}

func (o *outage) cutOff() {
	o.Machine(o.victim).CutOff()
	o.MarkUnknown(o.victim)
}

func (o *outage) evidence() *fencing.Evidence {
	store, err := fencing.NewStore(belay.Host{Client: o.Dynamic}, fencing.StoreOptions{Namespace: o.EvidenceNamespace, AllowAssumed: true})
	o.Must(err)
	evidence, err := store.Evidence(o.Context(), o.victim)
	o.Must(err)
	return evidence
}

func (o *outage) awaitEvidence(method string) {
	o.t.Helper()
	o.Until("evidence from "+method, func() bool {
		evidence := o.evidence()
		return evidence != nil && evidence.Method == method
	})
	if o.Machine(o.victim).Powered() {
		o.t.Error("there is evidence, and the machine runs")
	}
}

func (o *outage) awaitRefusal(c *rig.Controller, reason belay.Reason) {
	o.t.Helper()
	c.AwaitLog(string(reason))
	if !o.Machine(o.victim).Powered() || o.evidence() != nil {
		o.t.Errorf("the node was fenced in spite of %s", reason)
	}
	terminate(o.t, c)
}

func TestRedfishPowersOffOnlyOnRequestAndNeverItsOwnNode(t *testing.T) {
	o := newOutage(t)
	o.cutOff()
	file := o.AddBMCs(o.config)
	o.awaitRefusal(o.start(file, "fencer-power"), belay.ReasonFencingRequired)

	config, err := fencingconfig.Load(file)
	o.Must(err)
	config.PowerOff = true
	file = o.FencingFile(config)
	o.awaitRefusal(o.start(file, "fencer-power", "--node-name", o.victim), failover.ReasonOwnNode)

	o.start(file, "fencer-power", "--node-name", o.Nodes[1], "--leader-elect")
	o.awaitEvidence("redfish")
}

func TestAMissingSecretShowsAtTheStart(t *testing.T) {
	o := newOutage(t)
	file := o.AddBMCs(o.config)
	o.Must(o.Kube.CoreV1().Secrets(o.EvidenceNamespace).Delete(o.Context(), o.victim, metav1.DeleteOptions{}))
	c := o.start(file, "fencer-power")
	c.AwaitLog(`Warning: .* node=` + o.victim + ` blocker="FencerFailed: .*does not exist`)
}

func TestAFenceAgentIsVetoedByTheHeartbeat(t *testing.T) {
	testbed.Long(t)
	o := newOutage(t)
	dir, agent := t.TempDir(), filepath.Join(t.TempDir(), "fence_test")
	// It calls outlet 010 off once there is such a file, whatever the truth.
	script := "#!/bin/sh\ngrep -qx plug=010 || exit 1\n[ -e \"$0.off\" ] || exit 0\necho 'Status: OFF'\nexit 2\n"
	o.Must(os.WriteFile(agent, []byte(script), 0o700))
	writer, err := process.Start(t.Output(), programEnv, os.Args[0], "heartbeat", "--directory", dir, "--node-name", o.victim, "--interval=200ms")
	o.Must(err)
	defer writer.Kill()
	feeds := []fencingconfig.Device{{Agent: agent, Parameters: map[string]string{"plug": "010"}}}
	o.config.Fencers = []fencingconfig.Stage{{Name: "pdu", Agent: map[string][]fencingconfig.Device{o.victim: feeds, "misspelt": {{Agent: agent}}}}}
	o.config.Heartbeat = &fencingconfig.Heartbeat{Directory: dir}
	c := o.start(o.FencingFile(o.config), "fencer-power")
	c.AwaitLog(`Warning: the cluster has no such node" .*node=misspelt`)
	c.AwaitBelief(o.victim)

	o.cutOff()
	o.Must(os.WriteFile(agent+".off", nil, 0o600))
	c.AwaitLog(string(failover.ReasonHeartbeatAlive))
	if o.evidence() != nil {
		t.Fatal("there is evidence on a node that writes its heartbeat")
	}
	o.Machine(o.victim).PowerOff()
	writer.Kill()
	o.awaitEvidence("pdu")
}

func TestFencingThroughSeeder(t *testing.T) {
	testbed.Long(t)
	o := newOutage(t)
	played, err := seeder.Start(o.World, func(node string) seeder.Machine { return o.Machine(node) })
	o.Must(err)
	o.Must(played.Enrol(o.victim))
	o.config.PowerOff, o.config.Fencers = true, []fencingconfig.Stage{{Seeder: &fencingconfig.Seeder{Namespace: o.TokenNamespace, Settle: fencingconfig.Duration(time.Second)}}}
	o.start(o.FencingFile(o.config), "fencer-seeder", "--outside-cluster").AwaitBelief(o.victim)
	o.cutOff()
	o.awaitEvidence("seeder")
}

func TestFencingThroughMedik8s(t *testing.T) {
	testbed.Long(t)
	o := newOutage(t)
	o.Must(medik8s.StartFenceAgents(o.World, func(node string) medik8s.Machine { return o.Machine(node) }))
	o.Must(medik8s.FenceAgents.CreateTemplate(o.World, "ipmi", map[string]any{"agent": "fence_ipmilan", "sharedparameters": map[string]any{"--action": "off"}}))
	stage := fencingconfig.Stage{Medik8s: &fencingconfig.Medik8s{Kind: medik8s.FenceAgents.Name, Namespace: o.Namespace, Template: "ipmi"}}
	o.config.PowerOff, o.config.Fencers = true, []fencingconfig.Stage{stage}
	o.start(o.FencingFile(o.config), "fencer-medik8s", "--outside-cluster")
	o.cutOff()
	o.awaitEvidence("fence-agents-remediation")
}

// One cluster plays both: the victim is a VM, and the second node its only host.
func TestFencingANodeThatIsAVM(t *testing.T) {
	testbed.Long(t)
	o := newOutage(t)
	infra, err := kubevirt.Start(o.World, kubevirt.Options{})
	o.Must(err)
	vm, err := infra.CreateVM(o.Context(), kubevirt.VMOptions{Node: o.Nodes[1]})
	o.Must(err)
	patch := fmt.Appendf(nil, `{"spec":{"providerID":"kubevirt://%s"}}`, vm.Name)
	_, err = o.Kube.CoreV1().Nodes().Patch(o.Context(), o.victim, types.MergePatchType, patch, metav1.PatchOptions{})
	o.Must(err)
	o.config.Fencers = []fencingconfig.Stage{{KubeVirt: &fencingconfig.KubeVirt{
		Kubeconfig: o.Client("fencer-kubevirt").Kubeconfig(), Namespace: o.Namespace, HostLabels: map[string]string{"kubernetes.io/hostname": o.Nodes[1]},
	}}}
	o.start(o.FencingFile(o.config), "failover").AwaitBelief(o.victim)
	o.Must(vm.SetRunStrategy(o.Context(), kubevirt.Halted))
	o.Machine(o.victim).PowerOff()
	o.awaitEvidence("kubevirt")
}
