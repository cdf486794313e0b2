# Read-only: for "kubectl belay status" and "explain", package volume/explain and a
# volume.Inspector. Add evidence-reader.yaml for fenced nodes and fencers,
# token-reader.yaml for tokens, and backup-reader.yaml for Harvester's backups.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-explain
rules:
  - apiGroups: [""]
    resources: [nodes, persistentvolumeclaims, persistentvolumes]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [events, pods, resourcequotas]
    verbs: [list]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes, volumeattachments]
    verbs: [list]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots, volumesnapshotcontents]
    verbs: [get, list]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines, virtualmachineinstances, virtualmachineinstancemigrations]
    verbs: [get, list]
  - apiGroups: [kubevirt.io]
    resources: [kubevirts]
    verbs: [list]
  - apiGroups: [harvesterhci.io]
    resources: [upgrades, virtualmachinerestores]
    verbs: [get, list]
  - apiGroups: [nodemaintenance.medik8s.io]
    resources: [nodemaintenances]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-explain
  namespace: longhorn-system
rules:
  - apiGroups: [longhorn.io]
    resources: [volumes, volumeattachments, backups, backuptargets]
    verbs: [get, list]
  - apiGroups: [longhorn.io]
    resources: [engines, enginefrontends, instancemanagers, nodes, replicas]
    verbs: [list]
  - apiGroups: [longhorn.io]
    resources: [backingimages, sharemanagers, snapshots]
    verbs: [get]
  - apiGroups: [longhorn.io]
    resources: [settings]
    resourceNames: [node-drain-policy]
    verbs: [get]
