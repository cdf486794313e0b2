package kubevirt

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed/controlplane"
	"github.com/belay-k8s/belay/internal/testbed/crds"
	"github.com/belay-k8s/belay/internal/testbed/process"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// realController is a virt-controller process that runs in place of the played
// controllers. Each world has its own, behind a proxy that shows it only that world.
type realController struct {
	*KubeVirt
	process *process.Process
	// operator passes the world's configuration on.
	operator *standin.Runner
	// refused holds each hold for which the proxy has refused a write.
	refused sync.Map
}

func (r *realController) start(ctx context.Context) error {
	if err := r.prepare(ctx); err != nil {
		return err
	}
	dir, remove, err := process.TempDir("belay-virt-controller-")
	if err != nil {
		return err
	}
	r.world.OnClose(remove)
	config, err := r.startProxy()
	if err != nil {
		return err
	}
	kubeconfig := filepath.Join(dir, "kubeconfig")
	if err := controlplane.WriteKubeconfig(kubeconfig, config); err != nil {
		return err
	}
	output, sink, err := os.Pipe()
	if err != nil {
		return err
	}
	// Without a certificate it serves no metrics, and says so once a minute.
	missing := filepath.Join(dir, "none.pem")
	r.process, err = process.Start(sink, []string{"GOGC=400"}, crds.VirtController(),
		"--kubeconfig", kubeconfig, "--listen", "127.0.0.1", "--port", "0", "--prom-cert-file", missing, "--prom-key-file", missing,
		"--leader-elect-lease-duration", "60m", "--leader-elect-renew-deadline", "50m", "--leader-elect-retry-period", "10m")
	_ = sink.Close()
	if err != nil {
		_ = output.Close()
		return fmt.Errorf("BELAY_VIRT_CONTROLLER: %w", err)
	}
	r.world.OnClose(r.process.Kill)
	started := make(chan struct{})
	go r.follow(output, sync.OnceFunc(func() { close(started) }))
	select {
	case <-started:
		return nil
	case <-r.process.Exited():
		return fmt.Errorf("%s ended before it started its controllers, with %s", crds.VirtController(), fmt.Sprint(r.process.Wait()))
	case <-time.After(3 * time.Minute):
		return fmt.Errorf("%s did not start its controllers", crds.VirtController())
	}
}

// follow notes in the journal each error of the controller's, once, and whatever
// else it prints that is no log record, such as a panic.
func (r *realController) follow(output io.ReadCloser, started func()) {
	defer output.Close()
	noted := map[string]bool{}
	for lines := bufio.NewReader(output); ; {
		line, err := lines.ReadString('\n')
		if err != nil {
			return
		}
		if strings.Contains(line, "STARTING controllers") {
			started()
		}
		var record struct{ Level, Msg, Reason string }
		if json.Unmarshal([]byte(line), &record) == nil {
			if line = record.Msg + " " + record.Reason; record.Level == "info" && record.Reason == "" {
				continue
			}
		}
		if line = strings.TrimSpace(line); line != "" && !noted[line] {
			noted[line] = true
			r.world.Logf("%s: %.400s", authorController, line)
		}
	}
}

func (r *realController) setStopped(stopped bool) {
	signal := syscall.SIGCONT
	if stopped {
		signal = syscall.SIGSTOP
	}
	if err := r.process.Signal(signal); err != nil {
		r.world.Logf("%s: %v", authorController, err)
	}
}

// resume lets a VM's migrations go on once their holds are released. After a refused
// write the controller backs off, and a change to the migration cuts that short.
func (r *realController) resume(ctx context.Context, vm string) (time.Duration, error) {
	var released bool
	for _, point := range []Point{Queued, BeforeHandoff, Unattended} {
		if !r.held(vm, point) {
			_, was := r.refused.LoadAndDelete(hold{vm, point})
			released = released || was
		}
	}
	var failures []error
	for _, m := range r.migrations.list(vm) {
		if target := r.targetPod(vm, m.UID); target != nil {
			failures = append(failures, r.fitTarget(ctx, vm, m.UID, target))
		}
		if released {
			patch := fmt.Appendf(nil, `{"metadata":{"annotations":{"testbed.belay.test/released":%q}}}`, time.Now().Format(time.RFC3339Nano))
			_, err := r.migrations.client(authorTestbed, m.Namespace).Patch(ctx, m.Name, types.MergePatchType, patch, metav1.PatchOptions{})
			failures = append(failures, ignoreGone(err))
		}
	}
	return 0, errors.Join(failures...)
}
