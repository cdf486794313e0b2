// Package controlplane runs etcd, kube-apiserver, kube-controller-manager and
// kube-scheduler on loopback. Their timers keep Kubernetes' defaults, but for
// the volume binder's resync.
package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"k8s.io/client-go/rest"

	"github.com/belay-k8s/belay/internal/testbed/process"
)

const loopback = "127.0.0.1"

const (
	etcdPort = iota
	etcdPeerPort
	apiPort
	managerPort
	schedulerPort
	portCount
)

var errPortTaken = errors.New("another process took the port")

// Plane is a running control plane.
type Plane struct {
	bin, dir  string
	removeDir func()
	ports     [portCount]string
	config    *rest.Config

	mu      sync.Mutex
	running map[string]*process.Process
}

// Start runs etcd and the API server, and waits until they are ready.
func Start(ctx context.Context) (*Plane, error) {
	bin, err := Binaries(ctx)
	if err != nil {
		return nil, err
	}
	for {
		p := &Plane{bin: bin, running: map[string]*process.Process{}}
		if p.dir, p.removeDir, err = process.TempDir("belay-testbed-"); err != nil {
			return nil, err
		}
		if err = p.start(ctx); err == nil {
			return p, nil
		}
		p.Stop()
		if !errors.Is(err, errPortTaken) {
			return nil, err
		}
	}
}

func (p *Plane) start(ctx context.Context) error {
	if err := p.pickPorts(etcdPort, etcdPeerPort, apiPort); err != nil {
		return err
	}
	if err := p.writeCredentials(); err != nil {
		return err
	}
	if err := p.launch("etcd", p.etcdFlags()); err != nil {
		return err
	}
	if err := p.await(ctx, "etcd", p.url("http", etcdPort)+"/health"); err != nil {
		return err
	}
	return p.StartAPIServer(ctx)
}

// StartControllers runs the controller manager, with any further flags, and the
// scheduler. Install CRDs first: the garbage collector looks for new ones only
// every 30 seconds.
func (p *Plane) StartControllers(ctx context.Context, managerFlags ...string) error {
	for {
		err := p.startControllers(ctx, managerFlags)
		if !errors.Is(err, errPortTaken) {
			return err
		}
		p.kill("kube-controller-manager", "kube-scheduler")
	}
}

func (p *Plane) startControllers(ctx context.Context, managerFlags []string) error {
	if err := p.pickPorts(managerPort, schedulerPort); err != nil {
		return err
	}
	if err := errors.Join(
		p.launch("kube-controller-manager", append(p.managerFlags(), managerFlags...)),
		p.launch("kube-scheduler", p.controllerFlags(schedulerPort)),
	); err != nil {
		return err
	}
	return errors.Join(
		p.await(ctx, "kube-controller-manager", p.url("https", managerPort)+"/healthz"),
		p.await(ctx, "kube-scheduler", p.url("https", schedulerPort)+"/healthz"),
	)
}

// StopAPIServer kills the API server. etcd keeps its data.
func (p *Plane) StopAPIServer() { p.kill("kube-apiserver") }

// StartAPIServer undoes StopAPIServer, on the same port.
func (p *Plane) StartAPIServer(ctx context.Context) error {
	if err := p.launch("kube-apiserver", p.apiServerFlags()); err != nil {
		return err
	}
	return p.await(ctx, "kube-apiserver", p.config.Host+"/readyz")
}

// Stop ends every process and removes the plane's files.
func (p *Plane) Stop() {
	p.kill("kube-scheduler", "kube-controller-manager", "kube-apiserver", "etcd")
	p.removeDir()
}

// Config returns the administrator's, without a rate limit.
func (p *Plane) Config() *rest.Config { return rest.CopyConfig(p.config) }

// Kubeconfig returns the path of Config as a file.
func (p *Plane) Kubeconfig() string { return p.path("kubeconfig") }

// Kubectl returns the path of kubectl.
func (p *Plane) Kubectl() string { return filepath.Join(p.bin, "kubectl") }

// Dir is a folder that goes with the plane. It holds each program's log.
func (p *Plane) Dir() string { return p.dir }

func (p *Plane) path(name string) string { return filepath.Join(p.dir, name) }

func (p *Plane) url(scheme string, port int) string {
	return scheme + "://" + net.JoinHostPort(loopback, p.ports[port])
}

func (p *Plane) pickPorts(ports ...int) error {
	for _, port := range ports {
		listener, err := net.Listen("tcp", loopback+":0")
		if err != nil {
			return err
		}
		defer listener.Close()
		p.ports[port] = strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
	}
	return nil
}

func (p *Plane) launch(program string, flags []string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.running[program] != nil {
		return fmt.Errorf("%s is already running", program)
	}
	log, err := os.Create(p.path(program + ".log"))
	if err != nil {
		return err
	}
	defer log.Close()
	// Collecting garbage less often saves much of the CPU that a start takes.
	started, err := process.Start(log, []string{"GOGC=400"}, filepath.Join(p.bin, program), flags...)
	if err == nil {
		p.running[program] = started
	}
	return err
}

func (p *Plane) kill(programs ...string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, program := range programs {
		if running := p.running[program]; running != nil {
			running.Kill()
			delete(p.running, program)
		}
	}
}

func (p *Plane) await(ctx context.Context, program, url string) error {
	client, err := rest.HTTPClientFor(p.config)
	if err != nil {
		return err
	}
	p.mu.Lock()
	running := p.running[program]
	p.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, 3*time.Minute)
	defer cancel()
	for !healthy(ctx, client, url) {
		select {
		case <-running.Exited():
			log := p.logTail(program)
			if strings.Contains(log, "address already in use") {
				return fmt.Errorf("%s: %w", program, errPortTaken)
			}
			return fmt.Errorf("%s ended while starting:\n%s", program, log)
		case <-ctx.Done():
			return fmt.Errorf("%s is not ready: %w\n%s", program, ctx.Err(), p.logTail(program))
		case <-time.After(100 * time.Millisecond):
		}
	}
	return nil
}

func healthy(ctx context.Context, client *http.Client, url string) bool {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return false
	}
	response, err := client.Do(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK
}

func (p *Plane) logTail(program string) string {
	log, _ := os.ReadFile(p.path(program + ".log"))
	return string(log[max(0, len(log)-3000):])
}
