# For "kubectl belay sweep" and "repair", a volume.Releaser and a longhorn.Repairer.
# Drop the writes that you do not
# turn on. Add evidence-reader.yaml to release the volumes of fenced nodes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-volume
rules:
  - apiGroups: [""]
    resources: [nodes, persistentvolumeclaims, persistentvolumes]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [list]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list]
  # Which disks are hotplugged into a running VM.
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances]
    verbs: [list]
  # DeleteAttachments.
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [delete]
  # RemoveOrphans and KeepOnly, for their lock. Keep all three verbs, or none.
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [create, patch, delete]
  # RemoveFinalizer.
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-volume
  namespace: longhorn-system
rules:
  - apiGroups: [longhorn.io]
    resources: [volumes, volumeattachments]
    verbs: [get, list]
  - apiGroups: [longhorn.io]
    resources: [engines, enginefrontends, nodes, replicas]
    verbs: [list]
  # RemoveOrphans and KeepOnly.
  - apiGroups: [longhorn.io]
    resources: [volumeattachments]
    verbs: [patch]
  # KeepOnly and ClearMigration.
  - apiGroups: [longhorn.io]
    resources: [volumes, volumes/status]
    verbs: [patch]
  # RemoveExtraEngine.
  - apiGroups: [longhorn.io]
    resources: [engines]
    verbs: [delete]
