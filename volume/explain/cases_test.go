package explain_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/belay-k8s/belay"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
)

// stuckCase is a state, and the findings that a status must give: these, and no other.
// Where a report is named, the state is modelled on its symptom.
type stuckCase struct {
	spoil func(*world)
	want  []string
	// explain must show the first finding for each of these too.
	explain string
}

func (c stuckCase) run(t *testing.T) {
	w := newWorld(2 * time.Hour)
	c.spoil(w)
	status := must(w.explainer().Status(ctx, ""))
	got := lines(status)
	if !slices.EqualFunc(c.want, got, matches) || len(status.Hidden) > 0 {
		t.Fatalf("got\n%s\nwith %v hidden, want\n%s", strings.Join(got, "\n"), status.Hidden, strings.Join(c.want, "\n"))
	}
	for _, f := range status.Findings {
		if strings.HasPrefix(f.Remedy, "Wait") || f.Remedy == "" {
			t.Errorf("the remedy of %s is %q", f.Reason, f.Remedy)
		}
	}
	for _, what := range strings.Fields(c.explain) {
		tree, cause := w.ask(what), status.Findings[0]
		if !slices.ContainsFunc(tree.AllBlockers(), func(b belay.Blocker) bool { return b.Reason == cause.Reason && b.Object == cause.Object }) || len(tree.Hidden) > 0 {
			t.Errorf("explain %s lacks %s, or hides %v:\n%s", what, cause.Reason, tree.Hidden, tree)
		}
		if strings.Contains(tree.String(), "Remedy: Wait") {
			t.Errorf("explain %s says to wait:\n%s", what, tree)
		}
	}
}

func runCases(t *testing.T, cases map[string]stuckCase) {
	for name, c := range cases {
		t.Run(name, c.run)
	}
}

func one(pattern string) []string { return []string{pattern} }

func lastReplica(w *world) {
	w.drained()
	for _, name := range []string{"lonely", "copied", "unused"} {
		w.disk(vt.Disk{Name: name})
		w.put("Replica "+name+"-c", `metadata: {labels: {longhornvolume: vol-`+name+`}}`, `spec: {nodeID: c, active: true, desireState: stopped}`, `status: {currentState: stopped}`)
	}
	w.put("Replica lonely-c", `spec: {healthyAt: LONG}`)
	w.put("Replica copied-c", `spec: {healthyAt: LONG}`)
	w.put("Replica copied-b", `metadata: {labels: {longhornvolume: vol-copied}}`, `spec: {nodeID: b, active: true, healthyAt: LONG}`)
}

func budgeted(w *world) {
	w.drained()
	w.put("pod web-1", `metadata: {labels: {app: web}}`, `spec: {nodeName: c}`, running)
	w.put("pdb web", `spec: {selector: {matchLabels: {app: web}}}`, `status: {currentHealthy: 1, desiredHealthy: 1}`)
}

func upgradeAt(w *world, state string) {
	w.put("upgrade up", `status: {conditions: [{type: Completed, status: Unknown, lastUpdateTime: LONG}], nodeStatuses: {c: {state: `+state+`}}}`)
}

const noRoom = `status: {conditions: [{type: Scheduled, status: "False", reason: ReplicaSchedulingFailure, message: insufficient storage, lastTransitionTime: LONG}]}`

func TestWhatHoldsADrainOrAnUpgrade(t *testing.T) {
	runCases(t, map[string]stuckCase{
		"F22 a stray engine keeps the budget": {func(w *world) {
			w.drained()
			w.disk(vt.Disk{Name: "old", Engines: []vt.Engine{{Active: true}}})
			w.put("InstanceManager im-c", `status: {instanceEngines: {vol-old-e-0: {}}}`)
		}, one(`^LonghornStrayEngine vol-old-e-0: Pod im-c .* is stopped.*orphans.* once every volume is healthy.*delete pdb im-c.*\[Drain c\]`), "node/c drain/c"},
		"a stray engine's budget also keeps a last replica": {func(w *world) {
			lastReplica(w)
			w.put("InstanceManager im-c", `status: {instanceEngines: {vol-old-e-0: {}}}`)
		}, []string{`^LonghornLastReplica vol-lonely`, `^LonghornStrayEngine vol-old-e-0: .*orphans[^ ]* *\[`}, "drain/c"},
		"F23 the last replica is on the node": {lastReplica,
			one(`^LonghornLastReplica vol-lonely: .*default/lonely.*numberOfReplicas.*eviction.*node-drain-policy`), "node/c drain/c"},
		"a pod that tolerates the cordon has come back": {func(w *world) {
			lastReplica(w)
			w.put("pod agent", `spec: {nodeName: c, tolerations: [{operator: Exists}]}`, running)
		}, one(`^LonghornLastReplica vol-lonely`), ""},
		"the only other replica has failed": {func(w *world) {
			lastReplica(w)
			w.put("Replica copied-b", `spec: {failedAt: LONG}`)
		}, []string{"^LonghornLastReplica vol-copied", "^LonghornLastReplica vol-lonely"}, "drain/c"},
		"an evicted replica has nowhere to go": {func(w *world) {
			lastReplica(w)
			w.put("Setting node-drain-policy", `value: block-for-eviction-if-contains-last-replica`)
			w.put("Volume vol-lonely", noRoom)
		}, one(`^LonghornReplicaUnschedulable vol-lonely: .*insufficient storage.*Drain c`), "drain/c"},
		"harvester#3730 another instance manager's budget selects this one": {func(w *world) {
			w.drained()
			w.remove("lhpdb im-c")
			w.put("lhpdb im-gone", `spec: {selector: {matchLabels: {longhorn.io/node: c}}}`, `status: {currentHealthy: 1, desiredHealthy: 1}`)
		}, one(`^DisruptionBudget im-gone: .*im-c.*delete pdb im-gone`), "drain/c"},
		"harvester#2053 an idle instance manager keeps its budget": {(*world).drained, one(`^NoProgress im-c: .*not lifted its budget`), "drain/c"},
		"system-upgrade-controller#78 a workload's budget allows no eviction": {budgeted,
			one(`^DisruptionBudget web: It keeps pod web-1 on node c`), "drain/c node/c"},
		"harvester#7647 the budget waits for a replica that fits no node": {func(w *world) {
			budgeted(w)
			w.put("pod web-2", `metadata: {labels: {app: web}}`, unschedulable)
		}, []string{"^DisruptionBudget web", "^PodUnschedulable web-2: .*0/3 nodes.*Drain c"}, "drain/c"},
		"a volume was attached by hand": {func(w *world) { w.drained(); w.parked("longhorn-api", "ui") },
			one(`^LonghornForeignTicket vol-data: .*detach the volume`), "drain/c node/c"},
		"a backup's ticket has outlived it": {func(w *world) { w.drained(); w.parked("backup-controller", "gone") },
			one(`^LonghornForeignTicket vol-data: .*no longer exists.*edit volumeattachments`), "drain/c"},
		"a backup's ticket waits for a dead target": {func(w *world) {
			w.drained()
			w.parked("backup-controller", "up")
			w.put("Backup up", `status: {state: Pending}`)
			w.put("BackupTarget default", `status: {conditions: [{type: Unavailable, status: "True", message: no route to host}]}`)
		}, one(`^BackupTargetUnavailable default: .*no route.*Drain c`), "drain/c"},
		"a snapshot that fails keeps its ticket": {func(w *world) {
			w.drained()
			w.parked("snapshot-controller", "s1")
			w.put("Snapshot s1", `status: {error: lost track of the snapshot}`)
		}, one(`^ReportsError s1: .*lost track`), "drain/c"},
		"a VM cannot migrate": {func(w *world) {
			w.maintain()
			w.put("vmi vm1", `status: {evacuationNodeName: null, conditions: [{type: LiveMigratable, status: "False", reason: HostDeviceNotLiveMigratable}]}`)
		}, one(`^NotMigratable vm1: .*HostDevice.*Drain a`), "drain/a node/a"},
		"an upgrade waits for a volume that cannot become healthy": {func(w *world) {
			upgradeAt(w, "Pre-draining")
			w.put("Volume vol-root", noRoom, `status: {robustness: degraded}`)
		}, one(`^LonghornReplicaUnschedulable vol-root: .*\[Drain c Upgrade.harvesterhci.io harvester-system/up\]`), "drain/c"},
		"an upgrade waits for a rebuild that fails": {func(w *world) {
			upgradeAt(w, "Pre-draining")
			w.put("Volume vol-root", `status: {robustness: degraded}`)
			w.put("Replica vol-root-r-0", `status: {conditions: [{type: RebuildFailed, status: "True", reason: Disconnection}]}`)
		}, one(`^ReportsError vol-root-r-0: .*Disconnection.*Upgrade`), "drain/c"},
		"an upgrade waits for a last replica": {func(w *world) { lastReplica(w); upgradeAt(w, "Pre-drained") },
			one(`^LonghornLastReplica vol-lonely: .*Upgrade`), "drain/c"},
	})
}

func paused(reason string) func(*world) {
	return func(w *world) {
		w.put("vmi vm1", `status: {conditions: [{type: Paused, status: "True", reason: `+reason+`, lastTransitionTime: LONG}]}`)
	}
}

func overQuota(w *world) {
	w.migration("mig", "vm1", "Pending")
	w.put("vmim mig", `status: {conditions: [{type: migrationRejectedByResourceQuota, status: "True"}]}`)
	w.put("quota roomy", `status: {hard: {limits.cpu: "100", services: "1"}, used: {limits.cpu: "2", services: "1"}}`)
	w.put("quota tight", `status: {hard: {limits.memory: 10Gi}, used: {limits.memory: 8Gi}}`)
}

func TestAnObjectsOwnComplaintIsRead(t *testing.T) {
	runCases(t, map[string]stuckCase{
		"F25 over quota":      {overQuota, one(`^OverQuota tight: .*8Gi of 10Gi limits.memory.*Raise the quota.*default/mig`), "vm/vm1 vmim/mig"},
		"F26 paused for good": {paused("PausedIOError"), one(`^PausedOnIOError vm1: .*Stop the VM, and start it`), "vm/vm1"},
		"a target's image cannot be pulled": {func(w *world) {
			w.target(pending)
			w.put("pod root-on-b", `status: {initContainerStatuses: [{name: setup, state: {waiting: {reason: ImagePullBackOff, message: no such image}}}]}`)
		}, one(`^ContainerFailing root-on-b: Container setup .*no such image`), "vm/vm1 vmim/mig"},
		"a launcher's sidecar crashes": {func(w *world) { w.put("pod root-on-a", crashing) }, one(`^ContainerFailing root-on-a: .*logs root-on-a -c main --previous`), "vm/vm1"},
		"kubevirt/monitoring#100 the launcher is refused": {func(w *world) {
			w.remove("pod root-on-a")
			w.disk(vt.Disk{Name: "root"})
			w.put("vmi vm1", `status: {phase: Pending, nodeName: null, conditions: [{type: Synchronized, status: "False", reason: FailedCreate, message: no such PriorityClass}]}`)
		}, one(`^ReportsError vm1: .*PriorityClass`), "vm/vm1"},
		"the guest crashes at each start": {func(w *world) {
			w.remove("pod root-on-a", "vmi vm1")
			w.disk(vt.Disk{Name: "root"})
			w.put("vm vm1", `status: {printableStatus: CrashLoopBackOff, startFailure: {consecutiveFailCount: 4}}`)
		}, one(`^ReportsError vm1: .*4 times`), "vm/vm1"},
		"harvester#666 the kubelet cannot mount": {func(w *world) {
			w.put("pod root-on-a", pending)
			w.put("event e", `{"type": "Warning", "reason": "FailedMount", "message": "secret not found", "involvedObject": {"uid": "uid-root-on-a"}, "lastTimestamp": `+w.ago(time.Minute)+`}`)
		}, one(`^ReportsError root-on-a: .*FailedMount: secret not found`), "vm/vm1"},
		"harvester#6279 every replica has failed": {func(w *world) { w.starting(); w.put("Volume vol-root", `status: {robustness: faulted}`) },
			one(`^LonghornNotServing vol-root: .*salvage.*VirtualMachine default/vm1`), "vm/vm1 pvc/root"},
		"an expansion fails": {func(w *world) {
			w.put("pvc root", `status: {conditions: [{type: Resizing, status: "True", lastTransitionTime: LONG}]}`)
			w.put("Engine vol-root-e-0", `status: {lastExpansionError: no space left}`)
		}, one(`^ReportsError vol-root-e-0: .*no space left`), "pvc/root vm/vm1"},
		"a migration has left its guest paused": {paused("PausedByMigrationMonitor"), one(`^ReportsError vm1: .*unpause`), "vm/vm1"},
		"a volume cannot be reclaimed": {func(w *world) {
			w.disk(vt.Disk{Name: "old"})
			w.remove("pvc old")
			w.put("pv pv-old", `status: {phase: Failed, message: the backend refuses}`)
		}, one(`^ReportsError pv-old: .*the backend refuses`), ""},
		"an upgrade has failed": {func(w *world) {
			w.put("upgrade up", `metadata: {labels: {harvesterhci.io/latestUpgrade: "true"}}`, `status: {conditions: [{type: Completed, status: "False", message: Job has failed}]}`)
		}, one(`^ReportsError up: .*Job has failed`), ""},
		"an object is malformed": {func(w *world) { w.put("vm other", `spec: {running: maybe}`) }, one(`^InvalidInput other`), ""},
	})
}

func TestNoProgressIsAFinding(t *testing.T) {
	runCases(t, map[string]stuckCase{
		"F27 the target never gets its hotplug pod": {func(w *world) {
			w.target(running)
			w.disk(vt.Attached("hot", vt.Using("a")))
			w.put("pod hot-on-a", `metadata: {labels: {kubevirt.io: hotplug-disk}, ownerReferences: [{kind: Pod, name: root-on-a, uid: uid-root-on-a, controller: true}]}`)
			w.put("vmi vm1", `spec: {volumes: [{name: hot, persistentVolumeClaim: {claimName: hot, hotpluggable: true}}]}`)
		}, one(`^TargetLacksDisk mig: .*node b.*claim hot.*abort vmim/mig.*migrate again`), "vmim/mig"},
		"kubevirt#2933 a VMI stays Pending, and says nothing": {func(w *world) {
			w.remove("pod root-on-a")
			w.disk(vt.Disk{Name: "root"})
			w.put("vmi vm1", `status: {phase: Pending, nodeName: null, phaseTransitionTimestamps: [{phaseTransitionTimestamp: LONG}]}`)
		}, one(`^NoProgress vm1: .*no launcher pod`), "vm/vm1"},
		"kubevirt#3042 a launcher never starts":     {func(w *world) { w.put("pod root-on-a", pending) }, one(`^NoProgress root-on-a: The kubelet of node a`), "vm/vm1"},
		"harvester#4287 a node stays Post-draining": {func(w *world) { upgradeAt(w, "Post-draining") }, one(`^NoProgress up: .*node c \(Post-draining\)`), ""},
		"a running VMI has lost its launcher": {func(w *world) {
			w.remove("pod root-on-a")
			w.disk(vt.Disk{Name: "root"})
			w.put("vmi vm1", `status: {conditions: [{type: Ready, status: "False", lastTransitionTime: LONG}]}`)
		}, one(`^NoProgress vm1: It is Running, and has no launcher`), "vm/vm1"},
		"a migration's other half never comes": {func(w *world) { w.migration("mig", "vm1", "Synchronizing") }, one(`^NoProgress mig: Its other half`), "vm/vm1"},
		"a migration stays Pending":            {func(w *world) { w.migration("mig", "vm1", "Pending") }, one(`^NoProgress mig: .*no target pod`), "vm/vm1"},
		"the target's ports never open": {func(w *world) {
			w.target(running)
			w.migration("mig", "vm1", "PreparingTarget")
			w.put("vmi vm1", `status: {migrationState: {migrationUid: uid-mig, sourceNode: a, targetNode: b}}`)
		}, one(`^NoProgress mig: .*node b has not opened`), "vmim/mig"},
		"a transfer outlasts KubeVirt's timeout": {func(w *world) { transferring(w, "150") }, one(`^NoProgress mig: .*outlasted`), "vmim/mig"},
		"an evicted VM gets no migration":        {(*world).maintain, one(`^NoProgress vm1: It must leave node a, and has no migration.*Drain a`), "drain/a"},
		"a backup gets no snapshot": {func(w *world) { w.backup("InProgress"); w.remove("vs snap") },
			one(`^NoProgress nightly: .*no VolumeSnapshot of claim root`), "vmbackup/nightly"},
		"an upload stands still": {func(w *world) {
			w.backup("InProgress")
			w.put("Backup up", `metadata: {managedFields: [{time: LONG}]}`, `status: {progress: 40}`)
		}, one(`^NoProgress up: .*40%.*nightly`), "vmbackup/nightly"},
		"a deleted VM is held": {func(w *world) {
			w.remove("pod root-on-a", "vmi vm1")
			w.disk(vt.Disk{Name: "root"})
			w.put("vm vm1", `metadata: {deletionTimestamp: LONG, finalizers: [example.com/hold]}`)
		}, one(`^FinalizerPending vm1: .*example.com/hold`), "vm/vm1"},
		"a detach is never made": {func(w *world) {
			w.disk(vt.Attached("data", vt.Side{Node: "b", Attachment: vt.Alive, Ticket: vt.Alive}))
			w.put("Volume vol-data", `status: {kubernetesStatus: {lastPodRefAt: LONG}}`)
		}, one(`^DetachPending .*Restart kube-controller-manager`), ""},
	})
}

func transferring(w *world, timeoutPerGiB string) {
	w.target(running)
	w.migration("mig", "vm1", "Running")
	w.put("vmi vm1", `spec: {domain: {memory: {guest: 8Gi}}}`, `status: {migrationState: {migrationUid: uid-mig, sourceNode: a, targetNode: b, startTimestamp: LONG,
		targetDirectMigrationNodePorts: {"1": 1}, migrationConfiguration: {completionTimeoutPerGiB: `+timeoutPerGiB+`}}}`)
}

func TestASymptomIsFollowedToItsCause(t *testing.T) {
	runCases(t, map[string]stuckCase{
		"F24 a VM is tied to its host": {func(w *world) { w.maintain(); w.target(unschedulable) },
			one(`^PodUnschedulable root-on-b: VM vm1 has nowhere to go.*0/3 nodes match.*\[Drain a VirtualMachineInstanceMigration default/mig\]`), "drain/a vm/vm1"},
		"F28 uploaded, but never ready": {func(w *world) {
			w.backup("Completed")
			w.put("vmbackup nightly", `status: {error: {message: "userdata: hunter2"}}`)
			for _, what := range []string{"vs snap", "vsc snapcontent-uid-snap"} {
				w.put(what, `status: {error: {message: deadline exceeded, time: LONG}}`)
			}
		}, one(`^SnapshotStale snap: The data is saved.*csi-snapshotter.*nightly`), "vmbackup/nightly"},
		"harvester#9538 a clone has failed": {func(w *world) {
			w.starting()
			w.put("Volume vol-root", `status: {cloneStatus: {state: failed, sourceVolume: vol-x}}`)
		}, one(`^ReportsError vol-root: Cloning it from volume vol-x.*VirtualMachine default/vm1`), "vm/vm1 pvc/root"},
		"harvester#5513 no replica can be placed": {func(w *world) { w.starting(); w.put("Volume vol-root", noRoom) },
			one(`^LonghornReplicaUnschedulable vol-root: .*insufficient storage.*vm1`), "vm/vm1"},
		"harvester#2363 the image is lost": {func(w *world) {
			w.starting()
			w.put("Volume vol-root", `spec: {backingImage: leap}`)
			w.put("BackingImage leap", `status: {diskFileStatusMap: {d1: {state: failed, message: checksum mismatch}}}`)
		}, one(`^ReportsError leap: .*checksum mismatch.*vm1`), "vm/vm1"},
		"longhorn#2992 a replica's instance manager does not run": {func(w *world) {
			w.starting()
			w.put("Volume vol-root", `status: {state: attaching}`)
			w.put("Replica vol-root-r-0", `spec: {nodeID: b, desireState: running}`)
			w.put("InstanceManager im-b", `spec: {nodeID: b}`, `status: {currentState: error}`)
		}, one(`^ComponentDown im-b: .*node b.*vm1`), "vm/vm1"},
		"a shared volume's NFS server crashes": {func(w *world) {
			w.starting()
			w.put("Volume vol-root", `spec: {migratable: false}`)
			w.put("ShareManager vol-root", `status: {state: starting}`)
			w.put("lhpod share-manager-vol-root", `spec: {nodeName: b}`, crashing)
		}, one(`^ComponentDown share-manager-vol-root: .*NFS server.*keeps crashing`), "vm/vm1"},
		"F10 a maintenance ticket keeps the workload out": {func(w *world) {
			w.starting()
			w.put("VolumeAttachment vol-root", `spec: {attachmentTickets: {ui: {type: longhorn-api, nodeID: a, parameters: {disableFrontend: "true"}}}}`)
		}, one(`^LonghornForeignTicket vol-root: .*maintenance mode`), "vm/vm1"},
		"a restore cannot reach its target": {func(w *world) {
			w.disk(vt.Disk{Name: "copy"})
			w.put("Volume vol-copy", `status: {restoreRequired: true}`)
			w.put("vmrestore r", `metadata: {creationTimestamp: LONG}`, `status: {restores: [{persistentVolumeClaimSpec: {metadata: {name: copy}}}]}`)
			w.put("BackupTarget default", `status: {conditions: [{type: Unavailable, status: "True", message: access denied}]}`)
		}, one(`^BackupTargetUnavailable default: .*access denied.*VirtualMachineRestore default/r`), "vmrestore/r"},
		"a VM is given a disaster recovery volume": {func(w *world) {
			w.starting()
			w.put("Volume vol-root", `status: {isStandby: true, restoreRequired: true}`)
		},
			one(`^ReportsError vol-root: .*Activate`), "vm/vm1"},
		"an upload has failed": {func(w *world) { w.backup("Error"); w.put("Backup up", `status: {error: bucket is full}`) },
			one(`^ReportsError up: .*bucket is full.*nightly`), "vmbackup/nightly"},
		"virt-handler is down on the target": {func(w *world) {
			transferring(w, "1500")
			w.put("pod handler", `metadata: {labels: {kubevirt.io: virt-handler}}`, `spec: {nodeName: b}`, crashing)
		}, one(`^ComponentDown handler: .*mig`), "vmim/mig"},
		"a stuck migration has the only slots": {func(w *world) {
			w.target(unschedulable)
			w.migration("second", "vm1", "Pending")
		}, one(`^PodUnschedulable root-on-b: .*default/mig .*default/second`), "vm/vm1"},
		"each evacuation fails, and the next is young": {func(w *world) {
			w.maintain()
			for _, name := range []string{"first", "second"} {
				w.migration(name, "vm1", "Failed")
				w.put("vmim "+name, `metadata: {annotations: {kubevirt.io/evacuationMigration: a}}`, `status: {migrationState: {migrationUid: uid-`+name+`, failureReason: CPU lacks a feature}}`)
			}
			w.age = time.Second
			w.migration("third", "vm1", "Pending")
		}, one(`^MigrationsFailing vm1: .*CPU lacks a feature.*Drain a`), "drain/a vm/vm1"},
		"a dead node holds up two VMs and a migration": {func(w *world) {
			w.vm("vm2", "other", "a")
			transferring(w, "1500")
			w.put("node a", dead)
		}, one(`^FencingRequired a: .*fence a --attest.*\[VirtualMachine default/vm1 VirtualMachine default/vm2 VirtualMachineInstanceMigration default/mig\]`), "vm/vm2"},
		"F18 a VM uses a deleted claim": {func(w *world) {
			w.put("pvc root", `metadata: {deletionTimestamp: LONG, finalizers: [kubernetes.io/pvc-protection]}`)
		},
			one(`^ClaimInUse root-on-a`), "pvc/root"},
		"a rebuild, a degraded disk and a backup are bystanders": {func(w *world) {
			overQuota(w)
			w.backup("InProgress")
			w.put("Volume vol-root", noRoom, `status: {robustness: degraded}`)
			w.put("Engine vol-root-e-0", `status: {replicaModeMap: {vol-root-r-0: WO}}`)
		}, one(`^OverQuota tight`), ""},
	})
}

func TestWhatIsAskedForOrUnderWayIsNoFinding(t *testing.T) {
	cases := map[string]stuckCase{}
	for name, spoil := range map[string]func(*world){
		"nothing":            func(*world) {},
		"F26 a user's pause": paused("PausedByUser"),
		"a long transfer":    func(w *world) { w.maintain(); transferring(w, "1500") },
		"a long upload":      func(w *world) { w.backup("InProgress") },
		"a long clone":       func(w *world) { w.starting(); w.put("Volume vol-root", `status: {cloneStatus: {state: initiated}}`) },
		"a drain waits for an upload": func(w *world) {
			w.drained()
			w.parked("backup-controller", "up")
			w.put("Backup up", `status: {state: InProgress}`)
		},
		"a node that is only cordoned": func(w *world) { lastReplica(w); w.put("pod web", `spec: {nodeName: c}`, running) },
		"a drain that has finished":    func(w *world) { lastReplica(w); w.remove("lhpdb im-c", "lhpod im-c") },
		"a policy that lets the replica stop": func(w *world) {
			lastReplica(w)
			w.put("Setting node-drain-policy", `value: allow-if-replica-is-stopped`)
			w.age = 0
			w.cordon("c")
		},
		"a node that is off for maintenance": func(w *world) { w.cordon("c"); w.put("node c", dead) },
		"a paused upgrade":                   func(w *world) { upgradeAt(w, "Node-upgrade paused") },
		"harvester#4716 too few nodes":       func(w *world) { w.put("Volume vol-root", noRoom, `status: {robustness: degraded}`) },
		"a volume attached by hand":          func(w *world) { w.parked("longhorn-api", "ui") },
		"a claim waits for its first pod":    func(w *world) { w.put("pvc later", `metadata: {creationTimestamp: LONG}`) },
		"a pod has just gone": func(w *world) {
			w.disk(vt.Attached("data", vt.Side{Node: "b", Attachment: vt.Alive, Ticket: vt.Alive}))
		},
		"a migration waits its turn": func(w *world) { transferring(w, "1500"); w.migration("second", "vm1", "Pending") },
		"a young error":              func(w *world) { w.age = 50 * time.Second; w.target(unschedulable) },
		"a young wait":               func(w *world) { w.age = 4 * time.Minute; w.target(pending) },
	} {
		cases[name] = stuckCase{spoil: spoil}
	}
	runCases(t, cases)
}
