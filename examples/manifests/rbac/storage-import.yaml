# For storage.New with "import", beside the role "tokens".
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-storage-import
rules:
  - apiGroups: [harvesterhci.io]
    resources: [virtualmachineimages]
    verbs: [get, list, watch, delete]
  - apiGroups: [cdi.kubevirt.io]
    resources: [datavolumes]
    verbs: [get]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  # For Host.Events.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-storage-import
  namespace: longhorn-system
rules:
  - apiGroups: [longhorn.io]
    resources: [backingimages]
    verbs: [get, list, watch]
  - apiGroups: [longhorn.io]
    resources: [nodes, volumeattachments]
    verbs: [list, watch]
