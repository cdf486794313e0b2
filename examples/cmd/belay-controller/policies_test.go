package main

import (
	"context"
	"strings"
	"testing"

	"github.com/go-logr/logr/funcr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func TestTheLogSaysWhichPoliciesAreInForce(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: -1})
	if !cell.ServesPolicies() {
		t.Skip("admission policies need Kubernetes 1.30")
	}
	cell.Enforce(policy.Bar)
	ctx, stop := context.WithTimeout(t.Context(), testbed.Patience)
	defer stop()
	var lines []string
	host := cell.Host("tokens")
	host.Log = funcr.New(func(_, line string) {
		if lines = append(lines, line); len(lines) == len(policy.All) {
			stop()
		}
	}, funcr.Options{})
	cell.Must(logPolicies(host, cell.TokenNamespace)(ctx))
	for _, want := range []string{`"belay-migration-bar" "state"="InForce"`, `"belay-migration-gate" "state"="Off"`} {
		if !strings.Contains(strings.Join(lines, "\n"), want) {
			t.Errorf("the log lacks %s: %q", want, lines)
		}
	}
}

func TestUninstallLiftsABarOnceItsTargetHasStopped(t *testing.T) {
	testbed.Long(t)
	s := newSite(t)
	if !s.ServesPolicies() {
		t.Skip("admission policies need Kubernetes 1.30")
	}
	s.Enforce(policy.Bar)
	c := controller(nil).Start(s.Cell)
	m := s.Migrate("", s.Nodes[1], kubevirt.BeforePorts)
	release := s.Hold(standin.PodStop, standin.OnNode(s.Nodes[1]))
	s.Must(m.Delete(s.Context()))
	s.Until("the target's deletion", func() bool { return m.TargetPod().DeletionTimestamp != nil })
	terminate(t, c)
	uninstall := func(roles ...string) (barred bool, output string, err error) {
		output, err = execute(t, "uninstall", "--kubeconfig", s.Client(append(roles, "tokens", "teardown")...).Kubeconfig(), "-n", s.Namespace, "--token-namespace", s.TokenNamespace)
		vmi, missing := s.Dynamic.Resource(kubevirt.VMIs).Namespace(s.Namespace).Get(s.Context(), s.VM.Name, metav1.GetOptions{})
		s.Must(missing)
		return vmi.GetLabels()[policy.LabelBarred] != "", output, err
	}
	if barred, output, err := uninstall("migration-compute"); !barred || !s.HoldsBar() || err == nil || !strings.Contains(output, m.TargetPod().Name) {
		t.Errorf("with the target running, got %v and %q; barred: %t", err, output, barred)
	}
	release()
	s.Must(m.AwaitGone(s.Context()))
	if _, output, err := uninstall(); err == nil || !strings.Contains(output, policy.Bar.Name) {
		t.Errorf("with no right to the policy, got %v and %q", err, output)
	}
	if barred, output, err := uninstall("migration-compute"); barred || s.HoldsBar() || err != nil {
		t.Errorf("got %v and %q; barred: %t", err, output, barred)
	}
}
