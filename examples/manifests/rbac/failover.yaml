# For failover.Controller. Each fencer has a role of its own.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-failover
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [nodes/status, pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  # The taint guard and the launcher guard ask for this verb.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [fence]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [get, list]
  # The lock under which an orphaned ticket is removed.
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [create, patch, delete]
  - apiGroups: [apps]
    resources: [statefulsets, replicasets]
    verbs: [get]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines, virtualmachineinstances, virtualmachineinstancemigrations]
    verbs: [list, watch]
  - apiGroups: [harvesterhci.io]
    resources: [settings]
    resourceNames: [vm-force-reset-policy]
    verbs: [get]
---
# The evidence, each failover's notes, and the control plane's lock.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-failover
  namespace: belay-fencing
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-failover
  namespace: kube-node-lease
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch]
---
# The node locks, which medik8s takes too. Only for PowerOff.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-failover
  namespace: medik8s-leases
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update, delete]
---
# The tokens, as in tokens.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-failover
  namespace: harvester-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete, only-tokens]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-failover
  namespace: longhorn-system
rules:
  - apiGroups: [longhorn.io]
    resources: [volumes, volumeattachments, engines, enginefrontends, replicas, nodes]
    verbs: [get, list, watch]
  # To remove a fenced node's orphaned CSI ticket.
  - apiGroups: [longhorn.io]
    resources: [volumeattachments]
    verbs: [patch]
