# For backup.Controller, beside the role "tokens" and, with
# Options.DeleteRestoredVM, "backup-delete-vm".
#
# A VirtualMachineBackup's status holds its VM's Secrets, so whoever has this role
# can read them. belay does not decode them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-backup
rules:
  - apiGroups: [harvesterhci.io]
    resources: [virtualmachinebackups]
    verbs: [get, list, watch, delete]
  - apiGroups: [harvesterhci.io]
    resources: [virtualmachinerestores]
    verbs: [get, list, watch]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines]
    verbs: [get, list, watch]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances]
    verbs: [get, list, watch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [list, watch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch]
  # For Host.Events.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-backup
  namespace: longhorn-system
rules:
  - apiGroups: [longhorn.io]
    resources: [backups, nodes]
    verbs: [list, watch]
  - apiGroups: [longhorn.io]
    resources: [volumeattachments]
    verbs: [get, list, watch]
