# For cancellation/evacuation, beside the roles tokens and migration-owner.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-evacuation
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [kubevirt.io]
    resources: [kubevirts]
    verbs: [list, watch]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances]
    verbs: [get, list, watch]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstancemigrations]
    verbs: [list, watch, create]
  - apiGroups: [nodemaintenance.medik8s.io]
    resources: [nodemaintenances]
    verbs: [list, watch]
  # Only for an abort that holds. The API server checks the first name, and
  # virt-api the second.
  - apiGroups: [subresources.kubevirt.io]
    resources: [virtualmachineinstances/evacuate, virtualmachineinstances/evacuate/cancel]
    verbs: [update]
