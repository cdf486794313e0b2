# For teardown.Controller and teardown.ReleaseHolds, beside the role "tokens"
# and, with Options.Evidence, "evidence-reader". It can delete nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-teardown
rules:
  # A VMI is patched only if Options.Allow names one of its finalizers.
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines, virtualmachineinstances, virtualmachineinstancemigrations]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes, persistentvolumes]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list, watch]
  # So that an uninstall under this role sees what it has no right to release.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [belay-migration-bar]
    verbs: [get]
  # An override needs create; a recorder also patches.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-teardown
  namespace: longhorn-system
rules:
  - apiGroups: [longhorn.io]
    resources: [volumes, volumeattachments, engines, enginefrontends, replicas, nodes]
    verbs: [get, list, watch]
