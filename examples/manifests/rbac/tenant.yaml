# For someone who aborts and explains the operations of one namespace. Bind it there,
# with a RoleBinding. A belay controller must run: it does the work, and reports in Events.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-tenant
rules:
  - apiGroups: [""]
    resources: [events, persistentvolumeclaims, pods, resourcequotas]
    verbs: [get, list]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines, virtualmachineinstances]
    verbs: [get, list]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get, list]
  # The patch is the abort annotation.
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstancemigrations]
    verbs: [get, list, patch]
  - apiGroups: [harvesterhci.io]
    resources: [virtualmachinebackups, virtualmachinerestores]
    verbs: [get, list, patch]
