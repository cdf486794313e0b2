package policies_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/migration"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

const ports = `"targetDirectMigrationNodePorts":{"40001":0}`

func TestTheBarRefusesOnlyItsMigrationsPorts(t *testing.T) {
	cell := newCell(t, policy.Bar)
	barred := fmt.Sprintf(`"metadata":{"labels":{%q:"m"}}`, policy.LabelBarred)
	state := func(fields string) string { return `"status":{"migrationState":{` + fields + `}}` }
	handedOff := state(`"migrationUid":"m"`)
	for i, tc := range []struct {
		what, before, write string
		refused             bool
	}{
		{"the ports", barred + "," + handedOff, state(ports), true},
		{"the ports, with the bar dropped in the same write", barred + "," + handedOff, `"metadata":{"labels":null},` + state(ports), true},
		{"the ports with the handoff", barred, state(`"migrationUid":"m",` + ports), true},
		{"a failure", barred + "," + handedOff, state(`"failed":true`), false},
		{"a failure with ports", barred + "," + handedOff, state(`"failed":true,` + ports), false},
		{"any other news", barred + "," + handedOff, `"status":{"phase":"Failed"}`, false},
		{"a cleared state", barred + "," + handedOff, `"status":null`, false},
		{"lifting it", barred + "," + handedOff, `"metadata":{"labels":null}`, false},
		{"setting it", handedOff, barred, false},
		{"news after ports that came first", barred + "," + state(`"migrationUid":"m",`+ports), state(`"mode":"PreCopy"`), false},
		{"the next migration's ports", barred + "," + state(`"migrationUid":"next"`), state(ports), false},
		{"ports with no bar", handedOff, state(ports), false},
	} {
		name := createVMI(cell, fmt.Sprint("vm", i), "a").GetName()
		cell.Must(patch(cell, kubevirt.VMIs, name, "{"+tc.before+"}"))
		expect(t, tc.what, patch(cell, kubevirt.VMIs, name, "{"+tc.write+"}"), policy.Bar, tc.refused, "may not publish its ports")
		cell.Must(cell.Dynamic.Resource(kubevirt.VMIs).Namespace(cell.Namespace).Delete(t.Context(), name, metav1.DeleteOptions{}))
	}
}

// racer is a VM, and a controller that aborts its migrations.
type racer struct {
	*testbed.Cell
	controller     *migration.Controller
	vmi            *unstructured.Unstructured
	source, target string
	// onRequest is called before each of the controller's requests.
	onRequest atomic.Pointer[func(*http.Request)]
}

func newRacer(cell *testbed.Cell, name string) *racer {
	r := &racer{Cell: cell, source: cell.Unique(name + "-source"), target: cell.Unique(name + "-target")}
	for _, node := range []string{r.source, r.target} {
		ready := corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}}
		must(cell.Kube.CoreV1().Nodes().Create(cell.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node}, Status: ready}, metav1.CreateOptions{}))(cell)
	}
	r.vmi = createVMI(cell, name, r.source)
	must(r.launch(name, r.source, ""))(cell)

	client := cell.Client("tokens", "migration-owner", "migration-compute")
	client.Intercept(func(request *http.Request) error {
		if hook := r.onRequest.Load(); hook != nil {
			(*hook)(request)
		}
		return nil
	})
	host := client.Host()
	tokens := must(cancellation.NewManager(host, cancellation.Options{Namespace: cell.TokenNamespace}))(cell)
	ctx, stop := context.WithCancel(cell.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = tokens.Run(ctx) })
	cell.OnClose(func() { stop(); running.Wait() })
	cell.Must(tokens.WaitForSync(ctx))
	r.controller = must(migration.New(host, tokens, migration.Options{
		Roles: []migration.Role{migration.Compute}, Namespace: cell.Namespace, KubeVirtNamespace: cell.Namespace, MigrationTimeout: time.Hour, NodeDownTimeout: time.Hour,
	}))(cell)
	return r
}

func (r *racer) launch(name, node string, migration types.UID) (*corev1.Pod, error) {
	pod := newLauncher(name, node)
	pod.Labels[kubevirt.LabelCreatedBy], pod.Labels[kubevirt.LabelMigrationUID] = string(r.vmi.GetUID()), string(migration)
	pod.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(r.vmi, r.vmi.GroupVersionKind())}
	return r.Kube.CoreV1().Pods(r.Namespace).Create(r.Context(), pod, metav1.CreateOptions{})
}

// race has the ports set off with one of the abort's requests: the nth or, for 0, the one
// that sets the bar. If they are refused, they try again once the target has been deleted.
func (r *racer) race(name string, nth int) (published, stopped bool, err error) {
	ctx, pods := r.Context(), r.Kube.CoreV1().Pods(r.Namespace)
	m, err := r.Dynamic.Resource(kubevirt.VMIMs).Namespace(r.Namespace).Create(ctx, newMigration(name, r.vmi.GetName()), metav1.CreateOptions{})
	if err != nil {
		return false, false, err
	}
	_, err = r.launch(name, r.target, m.GetUID())
	if err = errors.Join(err, patch(r.Cell, kubevirt.VMIs, r.vmi.GetName(), fmt.Sprintf(
		`{"metadata":{"labels":null},"status":{"migrationState":{"migrationUid":%q,"sourceNode":%q,"targetNode":%q,"targetDirectMigrationNodePorts":null}}}`,
		m.GetUID(), r.source, r.target))); err != nil {
		return false, false, err
	}

	publish := func() error {
		return patch(r.Cell, kubevirt.VMIs, r.vmi.GetName(), `{"status":{"migrationState":{`+ports+`}}}`)
	}
	answer := make(chan error, 1)
	start := sync.OnceFunc(func() { go func() { answer <- publish() }() })
	var requests atomic.Int64
	hook := func(request *http.Request) {
		if requests.Add(1) == int64(nth) || nth == 0 && request.Method == http.MethodPatch && !request.URL.Query().Has("dryRun") {
			start()
		}
	}
	r.onRequest.Store(&hook)
	key := types.NamespacedName{Namespace: r.Namespace, Name: name}
	for err = kube.ErrChanged; kube.IsStale(err); {
		_, err = r.controller.Abort(ctx, key, "a race")
	}
	_, stepErr := r.controller.Step(ctx, key)
	r.onRequest.Store(nil)
	start()
	refusal := <-answer
	if kube.IsDenied(refusal) {
		refusal = publish()
	}
	target, readErr := pods.Get(ctx, name, metav1.GetOptions{})
	if err = errors.Join(err, stepErr, readErr); err != nil || refusal != nil && !apierrors.IsInvalid(refusal) {
		return false, false, errors.Join(err, refusal)
	}
	if target.DeletionTimestamp != nil && !r.holds(m.GetUID()) {
		return false, false, errors.New("the target was deleted with no hold on the policy")
	}
	return refusal == nil, target.DeletionTimestamp != nil, errors.Join(
		pods.Delete(ctx, name, *metav1.NewDeleteOptions(0)), policy.Hold{Namespace: r.Namespace, Migration: m.GetUID()}.Release(ctx, r.Admin()))
}

func (r *racer) holds(migration types.UID) bool {
	return slices.Contains(must(policy.Holds(r.Context(), r.Admin()))(r.Cell), policy.Hold{Namespace: r.Namespace, Migration: migration})
}

func TestAHoldWithNoBarIsSweptUp(t *testing.T) {
	cell := newCell(t, policy.Bar)
	r := newRacer(cell, "vm")
	cell.Must(patch(cell, kubevirt.VMIs, "vm", fmt.Sprintf(`{"metadata":{"labels":{%q:"barred"}}}`, policy.LabelBarred)))
	foreign := policy.Hold{Namespace: cell.TokenNamespace, Migration: "another-controllers"}
	for _, hold := range []policy.Hold{foreign, {Namespace: cell.Namespace, Migration: "barred"}, {Namespace: cell.Namespace, Migration: "stray"}} {
		cell.Must(hold.Take(t.Context(), cell.Admin(), false))
	}
	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { _ = r.controller.Run(ctx) })
	cell.Until("a controller that starts to sweep", func() bool { return !r.holds("stray") })
	stop()
	running.Wait()
	if !r.holds("barred") {
		t.Error("a bar has lost its hold")
	}

	uninstaller := must(migration.New(cell.Host("migration-compute", "teardown"), newManager(cell), migration.Options{Namespace: cell.Namespace}))(cell)
	must(r.launch("target", r.target, "barred"))(cell)
	cell.Must(patch(cell, kubevirt.VMIs, "vm", fmt.Sprintf(`{"status":{"migrationState":{"migrationUid":"barred","sourceNode":%q}}}`, r.source)))
	if err := uninstaller.RemoveMarks(t.Context()); err == nil || !r.holds("barred") {
		t.Errorf("an uninstall went ahead of a deletion that may be on its way: %v", err)
	}
	cell.Must(cell.Kube.CoreV1().Pods(cell.Namespace).Delete(t.Context(), "target", *metav1.NewDeleteOptions(0)))
	cell.Must(uninstaller.RemoveMarks(t.Context()))
	if left := must(policy.Holds(t.Context(), cell.Admin()))(cell); cell.HoldsBar() || !slices.Contains(left, foreign) {
		t.Errorf("an uninstall from one namespace leaves %v", left)
	}
	cell.Must(foreign.Release(t.Context(), cell.Admin()))
}

func TestAnAbortAndThePortsNeverBothWin(t *testing.T) {
	cell := newCell(t, policy.Bar)
	const racers = 2
	races := 24
	if os.Getenv("BELAY_LONG") != "" {
		races = 1000
	}
	var portsWon, abortsWon atomic.Int64
	var running sync.WaitGroup
	for i := range racers {
		r, draw := newRacer(cell, fmt.Sprint("vm", i)), rand.New(rand.NewPCG(1, uint64(i)))
		running.Go(func() {
			for n := range races / racers {
				// Half are as close as can be. The first two have a certain winner each.
				nth := []int{1, 1000, 0, 1 + draw.IntN(40)}[min(n, 2+n%2)]
				switch published, stopped, err := r.race(fmt.Sprintf("m%d-%d", i, n), nth); {
				case err != nil || published == stopped:
					t.Errorf("race %d of %s, at request %d: published %t, stopped %t: %v", n, r.vmi.GetName(), nth, published, stopped, err)
					return
				case published:
					portsWon.Add(1)
				default:
					abortsWon.Add(1)
				}
			}
		})
	}
	running.Wait()
	if t.Logf("the ports won %d races, and the abort %d", portsWon.Load(), abortsWon.Load()); portsWon.Load() == 0 || abortsWon.Load() == 0 {
		t.Error("that was no race")
	}
}
