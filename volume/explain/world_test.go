package explain_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/yaml"
	clienttesting "k8s.io/client-go/testing"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/volume/explain"
)

var now = time.Date(2030, 1, 1, 12, 0, 0, 0, time.UTC)

// world is a healthy cluster that a test spoils: nodes a, b and c, and VM vm1 on node a,
// whose launcher root-on-a has the claim root, which is Longhorn's volume vol-root.
type world struct {
	objects []*unstructured.Unstructured
	// age is how long ago LONG is.
	age   time.Duration
	roles []string
	opts  explain.Options
}

func newWorld(age time.Duration) *world {
	w := &world{age: age, roles: []string{"explain", "evidence-reader", "token-reader", "backup-reader"}}
	w.objects = vt.Cluster{Nodes: vt.Nodes("a", "b", "c")}.Objects()
	w.vm("vm1", "root", "a")
	return w
}

func (w *world) disk(d vt.Disk) {
	w.objects = slices.DeleteFunc(w.objects, func(obj *unstructured.Unstructured) bool {
		return obj.GetLabels()["longhornvolume"] == d.Handle() || strings.HasPrefix(obj.GetName(), "csi-") && strings.Contains(fmt.Sprint(obj.Object), "pv-"+d.Name)
	})
	for _, obj := range (vt.Cluster{Disks: []vt.Disk{d}}).Objects() {
		if w.find(obj.GetAPIVersion(), obj.GetKind(), obj.GetName()) == nil {
			w.objects = append(w.objects, obj)
		}
	}
}

func (w *world) vm(name, claim, node string) {
	w.disk(vt.Attached(claim, vt.Using(node)))
	spec := `{evictionStrategy: LiveMigrate, volumes: [{name: root, persistentVolumeClaim: {claimName: ` + claim + `}}]}`
	w.put("vm "+name, `spec: {runStrategy: Always, template: {spec: `+spec+`}}`)
	w.put("vmi "+name, `spec: `+spec, `status: {phase: Running, nodeName: `+node+`}`)
	w.put("pod "+claim+"-on-"+node, launcherOf(name))
}

func launcherOf(vm string) string {
	return `metadata: {labels: {kubevirt.io: virt-launcher}, ownerReferences: [{kind: VirtualMachineInstance, name: ` + vm + `, uid: uid-` + vm + `, controller: true}]}`
}

// The kinds, by the word that put takes, with their usual namespace.
var shortNames = map[string][3]string{
	"node": {"v1", "Node"}, "pod": {"v1", "Pod", vt.Namespace}, "pvc": {"v1", "PersistentVolumeClaim", vt.Namespace}, "pv": {"v1", "PersistentVolume"},
	"event": {"v1", "Event", vt.Namespace}, "quota": {"v1", "ResourceQuota", vt.Namespace}, "cm": {"v1", "ConfigMap", "belay-fencing"},
	"lease": {"coordination.k8s.io/v1", "Lease", "harvester-system"},
	"pdb":   {"policy/v1", "PodDisruptionBudget", vt.Namespace}, "va": {"storage.k8s.io/v1", "VolumeAttachment"},
	"vm": {"kubevirt.io/v1", "VirtualMachine", vt.Namespace}, "vmi": {"kubevirt.io/v1", "VirtualMachineInstance", vt.Namespace},
	"vmim": {"kubevirt.io/v1", "VirtualMachineInstanceMigration", vt.Namespace},
	"vs":   {"snapshot.storage.k8s.io/v1", "VolumeSnapshot", vt.Namespace}, "vsc": {"snapshot.storage.k8s.io/v1", "VolumeSnapshotContent"},
	"vmbackup": {"harvesterhci.io/v1beta1", "VirtualMachineBackup", vt.Namespace}, "vmrestore": {"harvesterhci.io/v1beta1", "VirtualMachineRestore", vt.Namespace},
	"upgrade": {"harvesterhci.io/v1beta1", "Upgrade", "harvester-system"},
	"lhpod":   {"v1", "Pod", vt.Longhorn}, "lhpdb": {"policy/v1", "PodDisruptionBudget", vt.Longhorn},
}

func (w *world) find(apiVersion, kind, name string) *unstructured.Unstructured {
	for _, obj := range w.objects {
		if obj.GetAPIVersion() == apiVersion && obj.GetKind() == kind && obj.GetName() == name {
			return obj
		}
	}
	return nil
}

func (w *world) object(what string) *unstructured.Unstructured {
	word, name, _ := strings.Cut(what, " ")
	kind, short := shortNames[word]
	if !short {
		kind = [3]string{"longhorn.io/v1beta2", word, vt.Longhorn}
	}
	obj := w.find(kind[0], kind[1], name)
	if obj == nil {
		obj = vt.Object(kind[0], kind[1], kind[2], name, vt.Fields{})
		w.objects = append(w.objects, obj)
	}
	return obj
}

// put merges YAML into an object, which it makes if need be. Any other word than those of
// shortNames is one of Longhorn's kinds. LONG stands for the time at which the trouble began.
func (w *world) put(what string, patches ...string) {
	obj := w.object(what)
	for _, patch := range patches {
		var fields vt.Fields
		must(0, json.Unmarshal(must(yaml.ToJSON([]byte(strings.ReplaceAll(patch, "LONG", w.ago(w.age))))), &fields))
		merge(obj.Object, fields)
	}
}

func (w *world) ago(d time.Duration) string { return `"` + now.Add(-d).Format(time.RFC3339) + `"` }

func merge(into, from vt.Fields) {
	for key, value := range from {
		old, isMap := into[key].(vt.Fields)
		if patch, ok := value.(vt.Fields); ok && isMap {
			merge(old, patch)
		} else if into[key] = value; value == nil {
			delete(into, key)
		}
	}
}

func (w *world) remove(what ...string) {
	for _, each := range what {
		gone := w.object(each)
		w.objects = slices.DeleteFunc(w.objects, func(obj *unstructured.Unstructured) bool { return obj == gone })
	}
}

// host has just the rights of the world's roles, as they are shipped. The role tenant is
// bound in one namespace.
func (w *world) host() belay.Host {
	var roles []rbacv1.Role
	for _, name := range w.roles {
		for decoder := yaml.NewYAMLToJSONDecoder(strings.NewReader(string(must(os.ReadFile("../../examples/manifests/rbac/" + name + ".yaml"))))); ; {
			var role rbacv1.Role
			if err := decoder.Decode(&role); errors.Is(err, io.EOF) {
				break
			}
			if name == "tenant" {
				role.Namespace = vt.Namespace
			}
			roles = append(roles, role)
		}
	}
	client := vt.Cluster{}.Client(w.objects...)
	client.PrependReactor("*", "*", func(a clienttesting.Action) (bool, runtime.Object, error) {
		for _, role := range roles {
			for _, rule := range role.Rules {
				if (role.Namespace == "" || role.Namespace == a.GetNamespace()) && slices.Contains(rule.Verbs, a.GetVerb()) &&
					slices.Contains(rule.APIGroups, a.GetResource().Group) && slices.Contains(rule.Resources, a.GetResource().Resource) {
					return false, nil, nil
				}
			}
		}
		return true, nil, apierrors.NewForbidden(a.GetResource().GroupResource(), "", errors.New("no role allows it"))
	})
	return client.Host()
}

func (w *world) explainer() *explain.Explainer { return w.explainerFor(w.host()) }

func (w *world) explainerFor(host belay.Host) *explain.Explainer {
	opts := w.opts
	opts.Now, opts.Tokens = func() time.Time { return now }, must(cancellation.NewManager(host, cancellation.Options{}))
	return must(explain.New(host, opts))
}

// ask takes what the plugin's explain does.
func (w *world) ask(what string) *explain.Tree {
	e := w.explainer()
	kind, name, _ := strings.Cut(what, "/")
	switch kind {
	case "node":
		return must(e.Node(ctx, name))
	case "drain":
		return must(e.Explain(ctx, belay.Ref{Kind: "Drain", Name: name}))
	case "vmim":
		return must(e.Migration(ctx, key(name)))
	case "pvc":
		return must(e.Claim(ctx, key(name)))
	case "vmbackup":
		return must(e.Explain(ctx, belay.Ref{Kind: "VirtualMachineBackup", Namespace: vt.Namespace, Name: name}))
	case "vmrestore":
		return must(e.Explain(ctx, belay.Ref{Kind: "VirtualMachineRestore", Namespace: vt.Namespace, Name: name}))
	}
	return must(e.VM(ctx, key(name)))
}

// lines gives each finding as "Reason name: message remedy [holds up]".
func lines(status *explain.Status) (all []string) {
	for _, f := range status.Findings {
		all = append(all, fmt.Sprintf("%s %s: %s %s %v", f.Reason, f.Object.Name, f.Message, f.Remedy, f.HoldsUp))
	}
	return all
}

func matches(pattern, text string) bool { return regexp.MustCompile(pattern).MatchString(text) }

// What several cases begin with.

func (w *world) cordon(node string) {
	w.put("node "+node, `spec: {unschedulable: true, taints: [{key: node.kubernetes.io/unschedulable, effect: NoSchedule, timeAdded: LONG}]}`)
}

// drained leaves node c cordoned, with only its instance manager, which has its budget.
func (w *world) drained() {
	w.cordon("c")
	w.put("lhpod longhorn-manager-c", `metadata: {ownerReferences: [{kind: DaemonSet, name: longhorn-manager, controller: true}]}`)
	w.put("InstanceManager im-c", `spec: {nodeID: c}`, `status: {currentState: running}`)
	w.put("lhpod im-c", `metadata: {labels: {longhorn.io/node: c}}`, `spec: {nodeName: c}`, running)
	w.put("lhpdb im-c", `spec: {selector: {matchLabels: {longhorn.io/node: c}}}`, `status: {currentHealthy: 1, desiredHealthy: 1}`)
}

// maintain asks for maintenance mode on node a, whose VM has been evicted.
func (w *world) maintain() {
	w.cordon("a")
	w.put("node a", `metadata: {annotations: {harvesterhci.io/drain-requested: "true"}}`)
	w.put("lhpod longhorn-manager-a", `metadata: {ownerReferences: [{kind: DaemonSet, name: longhorn-manager, controller: true}]}`)
	w.put("vmi vm1", `status: {evacuationNodeName: a}`)
}

func (w *world) migration(name, vm, phase string) {
	w.put("vmim "+name, `spec: {vmiName: `+vm+`}`, `status: {phase: `+phase+`, phaseTransitionTimestamps: [{phase: `+phase+`, phaseTransitionTimestamp: LONG}]}`)
}

// target gives vm1 the migration mig in Scheduling, whose target pod is root-on-b.
func (w *world) target(status string) {
	w.migration("mig", "vm1", "Scheduling")
	w.put("pod root-on-b", launcherOf("vm1"), `metadata: {labels: {kubevirt.io/migrationJobUID: uid-mig}}`, status)
	if !strings.Contains(status, "Unschedulable") {
		w.disk(vt.Attached("root", vt.Using("a"), vt.Using("b")))
		w.put("pod root-on-b", `spec: {nodeName: b, volumes: [{name: root, persistentVolumeClaim: {claimName: root}}]}`)
	}
}

// starting has vm1 wait on node a for its detached volume.
func (w *world) starting() {
	side := vt.Side{Node: "a", Pod: vt.Alive, Attachment: vt.Alive, Ticket: vt.Alive}
	disk := vt.Disk{Name: "root", Sides: []vt.Side{side}, Engines: []vt.Engine{{Active: true}}}
	w.disk(disk)
	w.put("va "+disk.AttachmentName("a"), `status: {attached: false, attachError: {message: "volume is not ready for workloads"}}`)
	w.put("pod root-on-a", pending)
	w.put("vmi vm1", `status: {phase: Scheduling, nodeName: null, phaseTransitionTimestamps: [{phaseTransitionTimestamp: LONG}]}`)
}

// parked adds the claim data, whose volume is attached to node c for a ticket of that type.
func (w *world) parked(ticket, work string) {
	w.disk(vt.Attached("data", vt.Side{Node: "c"}))
	w.put("VolumeAttachment vol-data", `spec: {attachmentTickets: {`+ticket+`-`+work+`: {type: `+ticket+`, nodeID: c}}}`)
}

// backup gives vm1 the backup nightly, whose upload is in that state.
func (w *world) backup(state string) {
	w.put("vmbackup nightly", `metadata: {creationTimestamp: LONG}`, `spec: {type: backup, source: {name: vm1}}`,
		`status: {sourceUID: uid-vm1, volumeBackups: [{name: snap, persistentVolumeClaim: {metadata: {name: root}}}]}`)
	w.put("vs snap", `metadata: {creationTimestamp: LONG}`, `spec: {source: {persistentVolumeClaimName: root}}`)
	w.put("vsc snapcontent-uid-snap", `spec: {driver: driver.longhorn.io}`)
	w.put("Backup up", `metadata: {labels: {backup-volume: vol-root}}`, `spec: {snapshotName: snapshot-uid-snap}`, `status: {state: `+state+`}`)
}

const (
	running       = `status: {phase: Running, conditions: [{type: Ready, status: "True"}]}`
	pending       = `status: {phase: Pending, conditions: [{type: PodScheduled, status: "True", lastTransitionTime: LONG}]}`
	unschedulable = `status: {phase: Pending, conditions: [{type: PodScheduled, status: "False", reason: Unschedulable, message: "0/3 nodes match the affinity", lastTransitionTime: LONG}]}`
	crashing      = `status: {phase: Running, conditions: [{type: Ready, status: "False", lastTransitionTime: LONG}], containerStatuses: [{name: main, state: {waiting: {reason: CrashLoopBackOff}}}]}`
	dead          = `status: {conditions: [{type: Ready, status: Unknown, lastTransitionTime: LONG}]}`
)
