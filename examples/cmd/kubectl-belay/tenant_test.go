package main

import (
	"context"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/examples/manifests"
	"github.com/belay-k8s/belay/internal/testbed/controlplane"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

func TestATenantAbortsAndSeesTheOutcome(t *testing.T) {
	site := newSite(t)
	ctx, o := site.Context(), newOperator(t, site.Cell)
	// No proxy stands between, as the API server answers a refused write before it has read it.
	site.Must(controlplane.WriteKubeconfig(o.flags[1], o.Config()))
	roles, err := manifests.Roles("tenant")
	site.Must(err)
	named, asTenant := metav1.ObjectMeta{Name: "tenant"}, kubernetes.NewForConfigOrDie(o.Config())
	_, err = site.Kube.RbacV1().Roles(site.Namespace).Create(ctx, &rbacv1.Role{ObjectMeta: named, Rules: roles[0].Rules}, metav1.CreateOptions{})
	site.Must(err)
	_, err = site.Kube.RbacV1().RoleBindings(site.Namespace).Create(ctx, &rbacv1.RoleBinding{
		ObjectMeta: named, RoleRef: rbacv1.RoleRef{Kind: "Role", Name: named.Name},
		Subjects: []rbacv1.Subject{{Kind: rbacv1.GroupKind, Name: "system:serviceaccounts:" + site.TokenNamespace}},
	}, metav1.CreateOptions{})
	site.Must(err)
	site.Eventually("the role", func() error {
		_, err := asTenant.CoreV1().Pods(site.Namespace).List(ctx, metav1.ListOptions{})
		return err
	})

	o.run(exitNotFound, "abort", "vm/vm1").prints("nothing unfinished")
	site.Migrate("move", site.Nodes[1], kubevirt.Transfer)
	o.run(exitOK, "explain", "vm/vm1").prints("VirtualMachineInstanceMigration .*/move", "PersistentVolumeClaim .*/root", "^Hidden, .*nodes.*persistentvolumes.*leases")
	o.run(exitOK, "status").prints("^Nothing that can be seen is stuck")
	o.run(exitFailed, "status", "-A").prints("forbidden.*--namespace")
	o.run(exitFailed, "abort", "drain/"+site.Nodes[0]).prints("forbidden")
	o.run(exitOK, "abort", "vm/vm1", "--dry-run").prints("^would annotate ")
	if out, err := site.Kubectl("get", "vmim", "move", "-n", site.Namespace, "-o", "yaml"); err != nil || strings.Contains(out, cancellation.AnnotationAbort) {
		t.Fatalf("after a dry run: %v\n%s", err, out)
	}
	abort := o.start("abort", "vm/vm1")
	abort.awaitOutput(site.Cell, "No belay controller has reported")

	host, events := site.Host(abortRoles...), record.NewBroadcaster(record.WithContext(ctx))
	events.StartRecordingToSink(&corev1client.EventSinkImpl{Interface: site.Kube.CoreV1().Events("")})
	host.Events = events.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "test"})
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: site.TokenNamespace})
	site.Must(err)
	controller, err := migration.New(host, tokens, migration.Options{Namespace: site.Namespace})
	site.Must(err)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	for _, run := range []func(context.Context) error{tokens.Run, controller.Run} {
		running.Go(func() { _ = run(t.Context()) })
	}
	abort.exits(exitOK).prints("^vmim/move: Aborted$")
	site.CheckSettledOn(site.Nodes[0])
}
