# For migration.Storage, with belay-tokens. It removes orphaned tickets, and
# deletes the VolumeAttachments of a fenced node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-migration-storage
rules:
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstancemigrations]
    verbs: [get, list]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [nodes, persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-migration-storage
  namespace: longhorn-system
rules:
  - apiGroups: [longhorn.io]
    resources: [volumes, volumeattachments, engines, replicas, nodes]
    verbs: [get, list]
  - apiGroups: [longhorn.io]
    resources: [volumeattachments]
    verbs: [patch]
