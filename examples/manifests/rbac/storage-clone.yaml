# For storage.New with "clone", beside the role "tokens".
#
# Whoever may patch PersistentVolumes and create claims can take any volume.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-storage-clone
rules:
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [list]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines]
    verbs: [list, watch]
  # For Host.Events.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-storage-clone
  namespace: longhorn-system
rules:
  - apiGroups: [longhorn.io]
    resources: [volumes]
    verbs: [get, list, watch]
  - apiGroups: [longhorn.io]
    resources: [nodes, volumeattachments]
    verbs: [list, watch]
