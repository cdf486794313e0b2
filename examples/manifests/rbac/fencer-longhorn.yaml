# Beside belay-failover, for FenceLonghorn.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-fencer-longhorn
  namespace: longhorn-system
rules:
  - apiGroups: [longhorn.io]
    resources: [instancemanagers]
    verbs: [list]
  - apiGroups: [longhorn.io]
    resources: [engines, replicas]
    verbs: [patch]
