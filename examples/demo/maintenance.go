package main

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"text/tabwriter"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/maintenance"
)

// callOffMaintenance uses the plugin, which is built beside the controller.
func callOffMaintenance(s *stage) {
	node, m := s.Nodes[0], s.PrepareMaintenance(time.Hour)
	s.say("No belay controller runs. %s has three VMs, and vm3 is labelled to stop for a maintenance.\n", node)
	s.narrate()
	m.GoHalfWay()
	s.stopNarrating()

	user := s.Client(rig.Rights("migration", "maintenance")...)
	user.Name = "kubectl belay"
	plugin := func(args ...string) (string, error) {
		out, err := exec.CommandContext(s.Context(), filepath.Join(filepath.Dir(s.take.controller), "kubectl-belay"), append(args,
			"--kubeconfig", user.Kubeconfig(), "--token-namespace", s.TokenNamespace, "--kubevirt-namespace", s.TokenNamespace,
			"--longhorn-namespace", s.LonghornNamespace, "--evidence-namespace", s.EvidenceNamespace)...).CombinedOutput()
		if err != nil {
			err = fmt.Errorf("%w: %s", err, out)
		}
		return strings.TrimSpace(string(out)), err
	}
	user.After(func(testbed.Write) error {
		if now, err := s.Kube.CoreV1().Nodes().Get(s.Context(), node, metav1.GetOptions{}); err == nil && now.Annotations[maintenance.Requested] == "" {
			m.TimeOut()
		}
		return nil
	})
	s.say("vm2 has moved, vm3 is stopped and vm1 is migrating. Harvester offers no way back yet.")
	s.say("Its drain is made to give up now; a real one evicts again for up to four minutes.")
	s.say("$ kubectl belay abort node/%s --reason 'wrong node'\n", node)
	s.narrate()
	aborted, err := plugin("abort", "node/"+node, "--reason", "wrong node")
	s.stopNarrating()
	listing, unlisted := plugin("list")
	s.Must(errors.Join(err, unlisted))
	s.say("%s\n\n$ kubectl belay list", aborted[strings.LastIndex(aborted, "\n")+1:])
	// Without the cell's prefix, the columns need aligning again.
	table := tabwriter.NewWriter(s.take.out, 0, 0, 3, ' ', 0)
	listing = regexp.MustCompile(` {3,}`).ReplaceAllString(strings.ReplaceAll(listing, s.Unique(""), ""), "\t")
	fmt.Fprintln(table, strings.ReplaceAll(listing, "└─vmim", "  └─vmim")+"\n")
	s.Must(table.Flush())

	s.CheckSettledOn(node)
	after, err := s.Kube.CoreV1().Nodes().Get(s.Context(), node, metav1.GetOptions{})
	s.Must(err)
	if after.Spec.Unschedulable || m.Stopped.RunsOn() == "" || !strings.Contains(aborted, "Aborted (Moved already: "+s.Namespace+"/vm2.)") {
		s.Must(fmt.Errorf("the node is cordoned: %t; %s; the plugin said: %s", after.Spec.Unschedulable, m.Stopped, aborted))
	}
	s.say("%s takes VMs again. vm1 never left it, and vm3 runs again, on %s.", node, m.Stopped.RunsOn())
}
