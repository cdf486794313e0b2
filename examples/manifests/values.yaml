# No image is published: build one, and name it here.
image:
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullSecrets: []

replicas: 2
# Replaces the container's resources.
resources: {}
nodeSelector: {}
tolerations: []
# More flags for belay-controller, such as --abort-repeats.
extraArgs: []

# The chart creates those that are missing, and never deletes one.
namespaces:
  tokens: harvester-system
  evidence: belay-fencing
  longhorn: longhorn-system

# The folders in components/. The migration roles and the gauges always run.
components:
  backup: true
  clone: false
  delete-restored-vm: false
  evacuation: true
  expansion: false
  failover: false
  failover-delete: false
  fencer-longhorn: false
  fencer-medik8s: false
  fencer-network: false
  fencer-power: false
  fencer-seeder: false
  flow-schema: false
  heartbeat: false
  import: false
  maintenance: false
  # Left out where the cluster has no admission policies.
  policies: true
  storage-migration: false
  taint-guard: false
  teardown: false

# The text of the fencing file, for failover: --set-file fencing=fencing.yaml
fencing: ""

# RBAC subjects that may run "kubectl belay status" and "explain", and change nothing.
viewers: []

monitoring:
  # The PodMonitor and the alerts. They need the Prometheus operator.
  enabled: false
  # For the objects, if your Prometheus selects them by label.
  labels: {}
  # Where Grafana looks for dashboards: cattle-dashboards on Harvester. Empty leaves it out.
  dashboardNamespace: ""
