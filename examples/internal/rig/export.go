package rig

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/process"
)

// StartExport runs both processes of examples/export on a new ConfigMap of that name.
func StartExport(cell *testbed.Cell, c Command, name string) (owner, uploader *Controller) {
	job, err := cell.Kube.CoreV1().ConfigMaps(cell.TokenNamespace).Create(cell.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	cell.Must(err)
	start := func(role string) *Controller {
		running := &Controller{Client: cell.Client("tokens", "example-export"), cell: cell}
		running.Client.Name = role
		env := append([]string{"KUBECONFIG=" + running.Client.Kubeconfig()}, c.Env...)
		running.Process, err = process.Start(running, env, c.Program, append(c.Args[:len(c.Args):len(c.Args)], role, cell.TokenNamespace, name, string(job.UID))...)
		cell.Must(err)
		cell.OnClose(running.Kill)
		return running
	}
	uploader = start("uploader")
	return start("owner"), uploader
}
