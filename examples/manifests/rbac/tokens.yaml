# For any controller that has a cancellation.Manager. It needs "create" even if
# it opens no token: a dry-run create is how it reads the cluster's clock.
# The verb only-tokens has the policy belay-role-tokens keep it off others' Leases.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-tokens
  namespace: harvester-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete, only-tokens]
