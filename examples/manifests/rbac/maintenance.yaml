# For cancellation/maintenance, beside the roles tokens, migration-owner and evacuation.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-maintenance
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines]
    verbs: [list, watch, patch]
  # To start no VM in the middle of a restore.
  - apiGroups: [harvesterhci.io]
    resources: [virtualmachinerestores]
    verbs: [list]
  # To start a VM whose run strategy is Manual.
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines/status]
    verbs: [patch]
