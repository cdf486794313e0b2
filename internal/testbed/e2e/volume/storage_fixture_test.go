package volume_test

import (
	"path"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/finalizer"
	belaylonghorn "github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/longhorn"
	"github.com/belay-k8s/belay/internal/volume"
)

// storage is two nodes and one claim, "data", with the role "volume".
type storage struct {
	*fixture
	source, target string
	key            types.NamespacedName
	driver, handle string
	// lh is nil with the plain driver.
	lh *longhorn.Longhorn
	// host is what belay's parts are built from.
	host belay.Host
}

func newStorage(t *testing.T) *storage {
	t.Parallel()
	f := &storage{fixture: fixtureFor(t, twoNodes, "volume", "evidence-reader")}
	f.source, f.target, f.host = f.Nodes[0], f.Nodes[1], f.client.Host()
	f.key = types.NamespacedName{Namespace: f.Namespace, Name: "data"}
	return f
}

func onPlainDriver(t *testing.T) *storage {
	f := newStorage(t)
	claim := f.CreateClaim(testbed.Claim{Name: f.key.Name})
	f.driver, f.handle = claim.Driver, claim.Handle
	return f
}

// onLonghorn keeps the data on the target, so that the source can die.
func onLonghorn(t *testing.T) *storage {
	f := newStorage(t)
	var err error
	f.lh, err = longhorn.Start(f.World, longhorn.Options{})
	f.Must(err)
	f.driver, f.handle = longhorn.Driver, f.Unique("vol")
	_, err = f.lh.CreateVolume(f.ctx, f.key.Name, longhorn.VolumeOptions{Handle: f.handle, ReplicaNodes: []string{f.target}, Retain: true})
	f.Must(err)
	return f
}

func (f *storage) backend() *belaylonghorn.Backend {
	backend, err := belaylonghorn.New(f.host, belaylonghorn.Options{})
	f.Must(err)
	return backend
}

func (f *storage) backends() []volume.Backend {
	if f.lh == nil {
		return nil
	}
	return []volume.Backend{f.backend()}
}

// eager allows every write.
func (f *storage) eager() volume.ReleaseOptions {
	return volume.ReleaseOptions{DeleteAttachments: true, RemoveOrphans: f.lh != nil}
}

func (f *storage) releaser(opts volume.ReleaseOptions) *volume.Releaser {
	opts.Backends, opts.Evidence, opts.FinalizerGrace = f.backends(), f.evidence(f.host), brief
	releaser, err := volume.NewReleaser(f.host, opts)
	f.Must(err)
	return releaser
}

func (f *storage) release(node string, opts volume.ReleaseOptions) step {
	releaser := f.releaser(opts)
	return func() (belay.Progress, error) { return releaser.Step(f.ctx, node) }
}

func (f *storage) sweep(opts volume.ReleaseOptions) step {
	releaser := f.releaser(opts)
	return func() (belay.Progress, error) { return releaser.Sweep(f.ctx, f.Nodes...) }
}

// inspect is a step that is done when nothing is wrong with the claim.
func (f *storage) inspect() (belay.Progress, error) {
	inspector, err := volume.NewInspector(f.host, volume.InspectOptions{Backends: f.backends(), Evidence: f.evidence(f.host)})
	f.Must(err)
	reports, err := inspector.Claims(f.ctx, f.key.Namespace, f.key.Name)
	if err != nil {
		return belay.Progress{}, err
	}
	blockers := reports[0].Blockers()
	return belay.Progress{Done: len(blockers) == 0, Blockers: blockers}, nil
}

// untilSeen returns the blocker with that reason, once an inspection gives it.
func (f *storage) untilSeen(reason belay.Reason) belay.Blocker {
	f.t.Helper()
	return f.untilBlocked(reason, func() (belay.Progress, error) {
		progress, err := f.inspect()
		progress.Done = false
		return progress, err
	})
}

// pod returns one that uses the claim, and is named after its node.
func (f *storage) pod(node string) *corev1.Pod { return f.NewPod(node, node, f.key.Name) }

func (f *storage) runGuest(node string) { f.RunPod(testbed.AsGuest(f.pod(node))) }

func (f *storage) createPod(pod *corev1.Pod) {
	_, err := f.Kube.CoreV1().Pods(f.Namespace).Create(f.ctx, pod, metav1.CreateOptions{})
	f.Must(err)
}

func (f *storage) deletePod(node string) { f.remove(f.find(standin.Pods, f.Namespace, node)) }

func (f *storage) forcePod(node string) {
	f.Must(f.Kube.CoreV1().Pods(f.Namespace).Delete(f.ctx, node, *metav1.NewDeleteOptions(0)))
}

func (f *storage) attachmentName(node string) string {
	return standin.AttachmentName(f.handle, f.driver, node)
}

func (f *storage) attachment(node string) finalizer.Object {
	return f.find(standin.VolumeAttachments, "", f.attachmentName(node))
}

// orphan stops the node's pod as people do who are tired of waiting: they strip
// the attacher's finalizer, so the driver never hears of the detach.
func (f *storage) orphan(node string) {
	f.patch(f.attachment(node), `{"metadata":{"finalizers":null}}`)
	f.deletePod(node)
	f.gone(standin.VolumeAttachments, f.attachmentName(node))
}

func (f *storage) attest(node string, deleted bool) {
	_, err := f.evidence(f.Host(testbed.Admin)).Attest(f.ctx, node, fencing.Attestation{Reason: "it is unplugged", NodeDeleted: deleted})
	f.Must(err)
}

// assertWrites checks all that belay has had accepted so far, as "verb resource".
// A ticket's removal stands for its lock's writes too.
func (f *storage) assertWrites(want ...string) {
	f.t.Helper()
	var got []string
	for _, w := range f.client.Writes() {
		if w.OK() {
			got = append(got, w.Verb+" "+path.Join(w.Resource.GroupResource().String(), w.Subresource))
		}
	}
	want = slices.Clone(want)
	for i := range want {
		if want[i] == removeTicket {
			want[i] = strings.Join([]string{takeLock, removeTicket, releaseLock}, ", ")
		}
	}
	// A lock under which nothing was removed has changed nothing.
	all := strings.ReplaceAll(strings.Join(append(got, ""), ", "), takeLock+", "+releaseLock+", ", "")
	if all != strings.Join(append(want, ""), ", ") {
		f.t.Fatalf("belay's writes: got %q, want %q", got, want)
	}
}

const (
	deleteAttachment = "delete volumeattachments.storage.k8s.io"
	removeTicket     = "patch volumeattachments.longhorn.io"
	takeLock         = "create volumeattachments.storage.k8s.io"
	releaseLock      = "patch volumeattachments.storage.k8s.io, " + deleteAttachment
)
