# Read-only: for package volume/explain, and for a volume.Inspector. Add
# evidence-reader.yaml to have fenced nodes shown as such.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-explain
rules:
  - apiGroups: [""]
    resources: [nodes, persistentvolumeclaims, persistentvolumes]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes, volumeattachments]
    verbs: [list]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines]
    verbs: [get]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances, virtualmachineinstancemigrations]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-explain
  namespace: longhorn-system
rules:
  - apiGroups: [longhorn.io]
    resources: [volumes, volumeattachments]
    verbs: [get, list]
  - apiGroups: [longhorn.io]
    resources: [engines, enginefrontends, nodes, replicas]
    verbs: [list]
