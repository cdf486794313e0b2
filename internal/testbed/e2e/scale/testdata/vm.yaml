# One running VM with a Longhorn disk of three replicas, which was migrated long ago. The
# objects have the fields that their controllers write, and the API server adds its own.
{{define "spec"}}
  architecture: amd64
  hostname: {{.Name}}
  evictionStrategy: LiveMigrateIfPossible
  terminationGracePeriodSeconds: 120
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: network.harvesterhci.io/mgmt, operator: In, values: ["true"]}]}]
  domain:
    cpu: {cores: 2, sockets: 1, threads: 1, maxSockets: 4, model: host-model}
    memory: {guest: 4Gi, maxGuest: 16Gi}
    machine: {type: q35}
    firmware: {uuid: 6a1a24a1-4061-4607-8bf4-a3963d0c5895, serial: 0b7cf1c4-5c5e-4c53-9b0e-3a7e1c1f7a11}
    features: {acpi: {enabled: true}}
    resources: {limits: {cpu: "2", memory: 4Gi}, requests: {cpu: 125m, memory: 2730Mi}}
    devices:
      disks: [{name: root, bootOrder: 1, disk: {bus: virtio}}, {name: cloudinit, disk: {bus: virtio}}]
      inputs: [{name: tablet, type: tablet, bus: usb}]
      interfaces: [{name: default, model: virtio, bridge: {}, macAddress: "a2:5b:7c:01:02:03"}]
  networks: [{name: default, multus: {networkName: default/vlan-100}}]
  volumes:
    - {name: root, persistentVolumeClaim: {claimName: {{.Name}}}}
    - {name: cloudinit, cloudInitNoCloud: {secretRef: {name: {{.Name}}-init}, networkDataSecretRef: {name: {{.Name}}-init}}}
{{end}}
{{define "state"}}
    migrationUid: {{uid "VirtualMachineInstanceMigration"}}
    completed: true
    mode: PreCopy
    sourceNode: {{.Source}}
    sourcePod: virt-launcher-{{.Name}}-old
    targetNode: {{.Node}}
    targetPod: virt-launcher-{{.Name}}
    targetNodeAddress: 10.52.1.17
    targetNodeDomainDetected: true
    targetDirectMigrationNodePorts: {"34117": 0, "41263": 49152}
    startTimestamp: "2020-01-01T00:00:00Z"
    targetNodeDomainReadyTimestamp: "2020-01-01T00:00:09Z"
    endTimestamp: "2020-01-01T00:00:10Z"
    migrationConfiguration:
      {allowAutoConverge: false, allowPostCopy: false, bandwidthPerMigration: "0", completionTimeoutPerGiB: 150, nodeDrainTaintKey: kubevirt.io/drain,
       parallelMigrationsPerCluster: 5, parallelOutboundMigrationsPerNode: 2, progressTimeout: 150, unsafeMigrationOverride: false}
{{end}}
{{define "owner"}}{apiVersion: kubevirt.io/v1, controller: true, blockOwnerDeletion: true, name: {{.Name}}{{end}}
{{define "instance"}}
  volumeName: pv-{{.Name}}
  volumeSize: "42949672960"
  dataEngine: v1
  desireState: running
  active: true
  image: longhornio/longhorn-engine:v1.9.2
  logRequested: false
  salvageRequested: false
  snapshotMaxCount: 250
  snapshotMaxSize: "0"
  revisionCounterDisabled: true
{{end}}
{{define "running"}}
  currentState: running
  currentImage: longhornio/longhorn-engine:v1.9.2
  instanceManagerName: instance-manager-0f1d4c7b2a9e8d63f5c1b7a4e2d90c38
  ip: 10.52.1.9
  storageIP: 10.52.1.9
  port: 10010
  started: true
  ownerID: {{.Node}}
  uuid: 3d5f8a1e-7b2c-4e9d-a6f0-1c8b5e2d7a94
  conditions:
    - {type: InstanceCreation, status: "True", lastProbeTime: "", lastTransitionTime: "2020-01-01T00:00:00Z", message: "", reason: ""}
    - {type: FilesystemReadOnly, status: "False", lastProbeTime: "", lastTransitionTime: "2020-01-01T00:00:00Z", message: "", reason: ""}
{{end}}
{{define "VirtualMachine"}}
apiVersion: kubevirt.io/v1
kind: VirtualMachine
metadata:
  name: {{.Name}}
  namespace: default
  finalizers: [kubevirt.io/virtualMachineControllerFinalize, wrangler.cattle.io/VMController.CleanupPVCAndSnapshot]
  labels: {harvesterhci.io/creator: harvester, harvesterhci.io/os: ubuntu}
  annotations:
    harvesterhci.io/vmRunStrategy: RerunOnFailure
    harvesterhci.io/volumeClaimTemplates: '[{"metadata":{"name":"{{.Name}}","annotations":{"harvesterhci.io/imageId":"default/image-ubuntu"}},"spec":{"accessModes":["ReadWriteMany"],"resources":{"requests":{"storage":"40Gi"}},"volumeMode":"Block","storageClassName":"longhorn-image-ubuntu"}}]'
    kubevirt.io/latest-observed-api-version: v1
    kubevirt.io/storage-observed-api-version: v1
    network.harvesterhci.io/ips: "[]"
spec:
  runStrategy: RerunOnFailure
  template:
    metadata: {labels: {harvesterhci.io/vmName: {{.Name}}}}
    spec: {{indent 4 "spec" .}}
status:
  created: true
  ready: true
  printableStatus: Running
  conditions: [{type: Ready, status: "True"}, {type: LiveMigratable, status: "True"}, {type: AgentConnected, status: "True"}]
  volumeSnapshotStatuses: [{name: root, enabled: true}, {name: cloudinit, enabled: false, reason: "Snapshot is not supported for this volumeSource type [cloudinit]"}]
{{end}}
{{define "VirtualMachineInstanceMigration"}}
apiVersion: kubevirt.io/v1
kind: VirtualMachineInstanceMigration
metadata:
  name: {{.Name}}
  namespace: default
  labels: {kubevirt.io/vmi-name: {{.Name}}}
  annotations: {kubevirt.io/latest-observed-api-version: v1, kubevirt.io/storage-observed-api-version: v1}
spec: {vmiName: {{.Name}}}
status:
  phase: Succeeded
  phaseTransitionTimestamps:
    {{- range list "Pending" "Scheduling" "Scheduled" "PreparingTarget" "TargetReady" "Running" "Succeeded"}}
    - {phase: {{.}}, phaseTransitionTimestamp: "2020-01-01T00:00:00Z"}
    {{- end}}
  migrationState: {{template "state" .}}
{{end}}
{{define "VirtualMachineInstance"}}
apiVersion: kubevirt.io/v1
kind: VirtualMachineInstance
metadata:
  name: {{.Name}}
  namespace: default
  finalizers: [kubevirt.io/virtualMachineControllerFinalize, kubevirt.io/foregroundDeleteVirtualMachine]
  ownerReferences: [{{template "owner" .}}, kind: VirtualMachine, uid: {{uid "VirtualMachine"}}}]
  labels: {harvesterhci.io/vmName: {{.Name}}, kubevirt.io/nodeName: {{.Node}}, kubevirt.io/migrationTargetNodeName: {{.Node}}}
  annotations: {harvesterhci.io/sshNames: "[]", kubevirt.io/latest-observed-api-version: v1, kubevirt.io/storage-observed-api-version: v1, kubevirt.io/vm-generation: "2"}
spec: {{template "spec" .}}
status:
  phase: Running
  nodeName: {{.Node}}
  migrationMethod: BlockMigration
  migrationTransport: Unix
  launcherContainerImageVersion: registry.example/virt-launcher:1.7.4
  qosClass: Burstable
  runtimeUser: 107
  guestOSInfo: {id: ubuntu, kernelRelease: 6.8.0-45-generic, kernelVersion: "#45-Ubuntu SMP PREEMPT_DYNAMIC", machine: x86_64, name: Ubuntu, prettyName: Ubuntu 24.04.1 LTS, version: 24.04.1 LTS}
  interfaces: [{name: default, interfaceName: enp1s0, infoSource: "domain, guest-agent, multus-status", ipAddress: 192.0.2.10, ipAddresses: [192.0.2.10], mac: "a2:5b:7c:01:02:03", queueCount: 1}]
  memory: {guestAtBoot: 4Gi, guestCurrent: 4Gi, guestRequested: 4Gi}
  conditions: [{type: Ready, status: "True"}, {type: LiveMigratable, status: "True"}, {type: StorageLiveMigratable, status: "True"}, {type: AgentConnected, status: "True"}]
  volumeStatus:
    - {name: cloudinit, size: 1048576, target: vdb}
    - name: root
      target: vda
      persistentVolumeClaimInfo: {claimName: {{.Name}}, accessModes: [ReadWriteMany], capacity: {storage: 40Gi}, requests: {storage: 40Gi}, volumeMode: Block}
  migrationState: {{template "state" .}}
{{end}}
{{define "Pod"}}
apiVersion: v1
kind: Pod
metadata:
  name: virt-launcher-{{.Name}}
  namespace: default
  ownerReferences: [{{template "owner" .}}, kind: VirtualMachineInstance, uid: {{uid "VirtualMachineInstance"}}}]
  labels:
    {kubevirt.io: virt-launcher, kubevirt.io/created-by: {{uid "VirtualMachineInstance"}}, kubevirt.io/migrationJobUID: {{uid "VirtualMachineInstanceMigration"}},
     kubevirt.io/nodeName: {{.Node}}, harvesterhci.io/vmName: {{.Name}}, vm.kubevirt.io/name: {{.Name}}}
  annotations:
    kubevirt.io/domain: {{.Name}}
    kubevirt.io/migrationJobName: {{.Name}}
    kubevirt.io/migrationTransportUnix: "true"
    kubectl.kubernetes.io/default-container: compute
    descheduler.alpha.kubernetes.io/request-evict-only: ""
    cni.projectcalico.org/containerID: 5f0c9d1b7a3e48c2b6d4f8a0e1c3579bd2f4a6c8e0b1d3f5a7c9e2b4d6f8a0c1
    cni.projectcalico.org/podIP: 10.52.1.33/32
    k8s.v1.cni.cncf.io/networks: '[{"name":"vlan-100","namespace":"default","mac":"a2:5b:7c:01:02:03","interface":"pod37a8eec1ce1"}]'
    k8s.v1.cni.cncf.io/network-status: '[{"name":"k8s-pod-network","ips":["10.52.1.33"],"default":true,"dns":{}},{"name":"default/vlan-100","interface":"pod37a8eec1ce1","mac":"a2:5b:7c:01:02:03","dns":{}}]'
    pre.hook.backup.velero.io/container: compute
    pre.hook.backup.velero.io/command: '["/usr/bin/virt-freezer", "--freeze", "--name", "{{.Name}}", "--namespace", "default"]'
    post.hook.backup.velero.io/container: compute
    post.hook.backup.velero.io/command: '["/usr/bin/virt-freezer", "--unfreeze", "--name", "{{.Name}}", "--namespace", "default"]'
spec:
  nodeName: {{.Node}}
  restartPolicy: Never
  automountServiceAccountToken: false
  readinessGates: [{conditionType: kubevirt.io/virtual-machine-unpaused}]
  nodeSelector:
    {{- range list "3dnowprefetch" "abm" "adx" "arat" "avx512bw" "avx512cd" "avx512dq" "avx512f" "clflushopt" "clwb" "f16c" "hypervisor" "ibpb" "ibrs" "md-clear" "pku" "rdrand" "rdseed" "ss" "ssbd" "stibp" "umip" "vmx" "xsaves"}}
    cpu-feature.node.kubevirt.io/{{.}}: "true"
    {{- end}}
  containers:
    {{- range list "compute" "guest-console-log"}}
    - name: {{.}}
      image: registry.example/virt-launcher:1.7.4
      command: [/usr/bin/virt-launcher-monitor, --qemu-timeout, 281s, --name, {{$.Name}}, --namespace, default, --kubevirt-share-dir, /var/run/kubevirt,
        --ephemeral-disk-dir, /var/run/kubevirt-ephemeral-disks, --container-disk-dir, /var/run/kubevirt/container-disks, --grace-period-seconds, "135",
        --hook-sidecars, "0", --ovmf-path, /usr/share/OVMF, --run-as-nonroot]
      env: [{name: XDG_CACHE_HOME, value: /var/run/kubevirt-private}, {name: XDG_RUNTIME_DIR, value: /var/run}, {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
      resources: {limits: {cpu: "2", memory: 4400Mi, devices.kubevirt.io/kvm: "1", devices.kubevirt.io/tun: "1"}, requests: {cpu: 125m, memory: 3000Mi, ephemeral-storage: 50M}}
      securityContext: {allowPrivilegeEscalation: false, runAsNonRoot: true, runAsUser: 107, capabilities: {add: [NET_BIND_SERVICE], drop: [ALL]}}
      volumeDevices: [{name: root, devicePath: /dev/root}]
      volumeMounts:
        {{- range list "private" "public" "sockets" "virt-bin-share-dir" "libvirt-runtime" "ephemeral-disks" "container-disks" "hotplug-disks"}}
        - {name: {{.}}, mountPath: /var/run/kubevirt/{{.}}}
        {{- end}}
    {{- end}}
  volumes:
    - {name: root, persistentVolumeClaim: {claimName: {{.Name}}}}
    {{- range list "private" "public" "sockets" "virt-bin-share-dir" "libvirt-runtime" "ephemeral-disks" "container-disks" "hotplug-disks"}}
    - {name: {{.}}, emptyDir: {}}
    {{- end}}
status:
  phase: Running
  podIP: 10.52.1.33
  hostIP: 192.0.2.1
  conditions:
    {{- range list "kubevirt.io/virtual-machine-unpaused" "PodReadyToStartContainers" "Initialized" "Ready" "ContainersReady" "PodScheduled"}}
    - {type: {{.}}, status: "True", lastTransitionTime: "2020-01-01T00:00:00Z"}
    {{- end}}
  containerStatuses:
    {{- range list "compute" "guest-console-log"}}
    - {name: {{.}}, ready: true, started: true, restartCount: 0, state: {running: {startedAt: "2020-01-01T00:00:00Z"}}, image: "registry.example/virt-launcher:1.7.4",
       imageID: "sha256:9b0e3a7e1c1f7a110b7cf1c45c5e4c536a1a24a1406146078bf4a3963d0c5895", containerID: "containerd://5f0c9d1b7a3e48c2b6d4f8a0e1c3579bd2f4a6c8e0b1d3f5a7c9e2b4d6f8a0c1"}
    {{- end}}
{{end}}
{{define "PersistentVolumeClaim"}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{.Name}}
  namespace: default
  annotations:
    {harvesterhci.io/imageId: default/image-ubuntu, pv.kubernetes.io/bind-completed: "yes", pv.kubernetes.io/bound-by-controller: "yes",
     volume.beta.kubernetes.io/storage-provisioner: driver.longhorn.io, volume.kubernetes.io/storage-provisioner: driver.longhorn.io}
spec: {accessModes: [ReadWriteMany], volumeMode: Block, storageClassName: longhorn-image-ubuntu, volumeName: pv-{{.Name}}, resources: {requests: {storage: 40Gi}}}
status: {phase: Bound, accessModes: [ReadWriteMany], capacity: {storage: 40Gi}}
{{end}}
{{define "PersistentVolume"}}
apiVersion: v1
kind: PersistentVolume
metadata:
  name: pv-{{.Name}}
  finalizers: [external-provisioner.volume.kubernetes.io/finalizer, external-attacher/driver-longhorn-io]
  annotations: {pv.kubernetes.io/provisioned-by: driver.longhorn.io, longhorn.io/volume-scheduling-error: ""}
spec:
  accessModes: [ReadWriteMany]
  volumeMode: Block
  storageClassName: longhorn-image-ubuntu
  capacity: {storage: 40Gi}
  claimRef: {apiVersion: v1, kind: PersistentVolumeClaim, namespace: default, name: {{.Name}}, uid: {{uid "PersistentVolumeClaim"}}}
  csi:
    driver: driver.longhorn.io
    volumeHandle: pv-{{.Name}}
    volumeAttributes: {backingImage: vmi-ubuntu, migratable: "true", numberOfReplicas: "3", share: "true", staleReplicaTimeout: "30"}
{{end}}
{{define "VolumeAttachment"}}
apiVersion: storage.k8s.io/v1
kind: VolumeAttachment
metadata:
  name: {{.Attachment}}
  finalizers: [external-attacher/driver-longhorn-io]
  annotations: {csi.alpha.kubernetes.io/node-id: {{.Node}}}
spec: {attacher: driver.longhorn.io, nodeName: {{.Node}}, source: {persistentVolumeName: pv-{{.Name}}}}
status: {attached: true}
{{end}}
{{define "longhorn"}}
apiVersion: longhorn.io/v1beta2
metadata:
  namespace: longhorn-system
  finalizers: [longhorn.io]
  labels: {longhornvolume: pv-{{.Name}}, longhornnode: {{.Node}}, longhorn.io/backing-image: vmi-ubuntu}
{{- end}}
{{define "Volume"}}
{{template "longhorn" .}}
  name: pv-{{.Name}}
kind: Volume
spec:
  {accessMode: rwx, migratable: true, nodeID: {{.Node}}, migrationNodeID: "", numberOfReplicas: 3, size: "42949672960", dataEngine: v1, dataLocality: disabled,
   frontend: blockdev, backingImage: vmi-ubuntu, backupCompressionMethod: lz4, backupTargetName: default, image: "longhornio/longhorn-engine:v1.9.2",
   replicaAutoBalance: ignored, replicaDiskSoftAntiAffinity: ignored, replicaSoftAntiAffinity: ignored, replicaZoneSoftAntiAffinity: ignored,
   restoreVolumeRecurringJob: ignored, snapshotDataIntegrity: ignored, snapshotMaxCount: 250, staleReplicaTimeout: 30, unmapMarkSnapChainRemoved: ignored}
status:
  state: attached
  robustness: healthy
  currentNodeID: {{.Node}}
  ownerID: {{.Node}}
  actualSize: 3221225472
  currentImage: longhornio/longhorn-engine:v1.9.2
  conditions:
    {{- range list "WaitForBackingImage" "TooManySnapshots" "Restore"}}
    - {type: {{.}}, status: "False", lastProbeTime: "", lastTransitionTime: "2020-01-01T00:00:00Z", message: "", reason: ""}
    {{- end}}
    - {type: Scheduled, status: "True", lastProbeTime: "", lastTransitionTime: "2020-01-01T00:00:00Z", message: "", reason: ""}
  kubernetesStatus:
    {namespace: default, pvName: pv-{{.Name}}, pvStatus: Bound, pvcName: {{.Name}},
     workloadsStatus: [{podName: virt-launcher-{{.Name}}, podStatus: Running, workloadName: {{.Name}}, workloadType: VirtualMachineInstance}]}
{{end}}
{{define "Tickets"}}
{{template "longhorn" .}}
  name: pv-{{.Name}}
kind: VolumeAttachment
spec:
  volume: pv-{{.Name}}
  attachmentTickets:
    {{.Attachment}}: {id: {{.Attachment}}, type: csi-attacher, nodeID: {{.Node}}, generation: 0, parameters: {disableFrontend: "false", lastAttachedBy: ""}}
status:
  attachmentTicketStatuses:
    {{.Attachment}}:
      {id: {{.Attachment}}, satisfied: true, generation: 0, conditions: [{type: Satisfied, status: "True", lastTransitionTime: "2020-01-01T00:00:00Z", message: "", reason: ""}]}
{{end}}
{{define "Engine"}}
{{template "longhorn" .}}
  name: pv-{{.Name}}-e-0
kind: Engine
spec: {{template "instance" .}}
  nodeID: {{.Node}}
  frontend: blockdev
  replicaAddressMap: {pv-{{.Name}}-r-0: "10.52.0.9:10010", pv-{{.Name}}-r-1: "10.52.1.9:10010", pv-{{.Name}}-r-2: "10.52.2.9:10010"}
status: {{template "running" .}}
  endpoint: /dev/longhorn/pv-{{.Name}}
  replicaModeMap: {pv-{{.Name}}-r-0: RW, pv-{{.Name}}-r-1: RW, pv-{{.Name}}-r-2: RW}
  snapshots:
    volume-head: {name: volume-head, created: "2020-01-01T00:00:00Z", children: {}, labels: {}, parent: "", removed: false, size: "3221225472", usercreated: false}
{{end}}
{{define "Replica"}}
{{template "longhorn" .}}
  generateName: pv-{{.Name}}-r-
kind: Replica
spec: {{template "instance" .}}
  nodeID: {{.Node}}
  engineName: pv-{{.Name}}-e-0
  backingImage: vmi-ubuntu
  dataDirectoryName: pv-{{.Name}}-4f2a9c1e
  diskID: 8c1e5a7b-2d4f-4b6a-9e3c-7f0a1d5b8e26
  diskPath: /var/lib/harvester/defaultdisk
  healthyAt: "2020-01-01T00:00:00Z"
  lastHealthyAt: "2020-01-01T00:00:00Z"
status: {{template "running" .}}
{{end}}
