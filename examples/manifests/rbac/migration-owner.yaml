# For migration.Owner, with belay-tokens. It writes nothing but tokens.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-migration-owner
rules:
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstancemigrations, virtualmachineinstances]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes, persistentvolumeclaims, persistentvolumes]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list, watch]
  # The window and the hard deadline.
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines]
    verbs: [get, list, watch]
  - apiGroups: [kubevirt.io]
    resources: [kubevirts]
    verbs: [list, watch]
  - apiGroups: [migrations.kubevirt.io]
    resources: [migrationpolicies]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [harvesterhci.io]
    resources: [settings]
    resourceNames: [vm-force-reset-policy]
    verbs: [get]
  # Cluster-wide, so that without Longhorn's namespace it reads as absent, not forbidden.
  - apiGroups: [longhorn.io]
    resources: [settings]
    resourceNames: [node-down-pod-deletion-timeout]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-migration-owner
  namespace: longhorn-system
rules:
  - apiGroups: [longhorn.io]
    resources: [volumes, volumeattachments, engines, enginefrontends, replicas, nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
