# For migration.Compute, with belay-tokens. It deletes migrations and pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-migration-compute
rules:
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstancemigrations]
    verbs: [get, list, watch, delete]
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  # For the bar: a label, and the finalizers on its policy. Whoever may write a policy can
  # have it refuse any write in the cluster. docs/enforcement.md says how to do without.
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstances]
    verbs: [patch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [belay-migration-bar]
    verbs: [get, patch, update]
  # The launcher guard asks for this verb.
  - apiGroups: [""]
    resources: [pods]
    verbs: [fence]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  # With the Role below, only to see a lost VM's target released before the pods
  # on its fenced source go.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-migration-compute
  namespace: longhorn-system
rules:
  - apiGroups: [longhorn.io]
    resources: [volumes, volumeattachments, engines, enginefrontends, replicas, nodes]
    verbs: [get, list, watch]
