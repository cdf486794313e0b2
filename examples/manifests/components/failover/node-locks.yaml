# The part of rbac/failover.yaml that the base leaves out.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-failover
  namespace: medik8s-leases
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update, delete]
