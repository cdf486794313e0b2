package testbed

import (
	"context"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/belay-k8s/belay/internal/testbed/controlplane"
	"github.com/belay-k8s/belay/internal/testbed/crds"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// Options configure a control plane.
type Options struct {
	// CRDs names the projects whose CRDs to install: files in the crds folder,
	// without ".yaml".
	CRDs []string
	// APIServerOnly leaves out the controller manager and the scheduler. Cells
	// then have no nodes unless they ask for some.
	APIServerOnly bool
	// ManagerFlags are further flags for kube-controller-manager.
	ManagerFlags []string
}

// Bed is a control plane, ready to be divided into cells.
type Bed struct {
	*controlplane.Plane
	cluster   *standin.Cluster
	opts      Options
	journaled []schema.GroupVersionResource
	serial    atomic.Int64
}

// Start runs a control plane. Stop ends it, and so does the end of this process.
func Start(ctx context.Context, opts Options) (*Bed, error) {
	plane, err := controlplane.Start(ctx)
	if err != nil {
		return nil, err
	}
	cluster, err := standin.NewCluster(plane.Config())
	if err != nil {
		plane.Stop()
		return nil, err
	}
	b := &Bed{Plane: plane, cluster: cluster, opts: opts}
	if err := b.prepare(ctx); err != nil {
		b.Stop()
		return nil, err
	}
	return b, nil
}

func (b *Bed) prepare(ctx context.Context) error {
	admin := b.cluster.As("testbed")
	custom, err := crds.Install(ctx, admin.Dynamic, b.opts.CRDs...)
	if err != nil {
		return err
	}
	b.journaled = custom
	b.journaled = append(b.journaled, standin.Pods, standin.Nodes, standin.Claims, standin.PersistentVolumes, standin.VolumeAttachments,
		standin.Leases, corev1.SchemeGroupVersion.WithResource("configmaps"))
	if err := b.cluster.Preload(b.journaled...); err != nil {
		return err
	}
	if !b.opts.APIServerOnly {
		if err := b.StartControllers(ctx, b.opts.ManagerFlags...); err != nil {
			return err
		}
	}
	return wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, Patience, true, func(ctx context.Context) (bool, error) {
		_, err := admin.Kube.CoreV1().Namespaces().Get(ctx, corev1.NamespaceNodeLease, metav1.GetOptions{})
		return err == nil, nil
	})
}

// Stop ends the control plane.
func (b *Bed) Stop() {
	b.cluster.Close()
	b.Plane.Stop()
}

// Silence discards what client-go logs, which is mostly news of watches that a
// test broke on purpose.
func Silence() {
	klog.SetLogger(logr.Discard())
	klog.SetOutput(io.Discard)
}

var shared struct {
	start func() (*Bed, error)
	bed   atomic.Pointer[Bed]
}

// Main is the body of a TestMain. The package's control plane starts when the
// first test needs it.
func Main(m interface{ Run() int }, opts Options) {
	Silence()
	shared.start = sync.OnceValues(func() (*Bed, error) {
		bed, err := Start(context.Background(), opts)
		shared.bed.Store(bed)
		return bed, err
	})
	code := m.Run()
	if bed := shared.bed.Load(); bed != nil {
		bed.Stop()
	}
	os.Exit(code)
}

// Shared returns the control plane of Main.
func Shared(t T) *Bed {
	t.Helper()
	if shared.start == nil {
		t.Fatalf("the package's TestMain must call testbed.Main")
	}
	bed, err := shared.start()
	if err != nil {
		t.Fatalf("start the control plane: %v", err)
	}
	return bed
}

// Long skips a test unless BELAY_LONG is set, as `make test-long` does.
func Long(t interface{ Skip(...any) }) {
	if os.Getenv("BELAY_LONG") == "" {
		t.Skip("a long test: set BELAY_LONG=1")
	}
}

// T is the part of testing.TB that a cell uses. The demo has its own.
type T interface {
	Helper()
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
	Cleanup(func())
}
