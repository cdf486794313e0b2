# For migration.Storage, with belay-tokens. It removes orphaned tickets, and
# deletes the VolumeAttachments of a fenced node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-migration-storage
rules:
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstancemigrations]
    verbs: [get, list, watch]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes, persistentvolumeclaims, persistentvolumes]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list, watch, delete]
  # The lock under which an orphaned ticket is removed.
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-migration-storage
  namespace: longhorn-system
rules:
  - apiGroups: [longhorn.io]
    resources: [volumes, volumeattachments, engines, enginefrontends, replicas, nodes]
    verbs: [get, list, watch]
  - apiGroups: [longhorn.io]
    resources: [volumeattachments]
    verbs: [patch]
