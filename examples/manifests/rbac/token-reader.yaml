# Read-only: the tokens, for "kubectl belay status" and "explain".
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-token-reader
  namespace: harvester-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list]
