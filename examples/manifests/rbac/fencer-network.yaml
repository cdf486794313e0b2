# Beside belay-failover, for NetworkFenceClasses. It needs no access to the classes' Secrets.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-fencer-network
rules:
  - apiGroups: [csiaddons.openshift.io]
    resources: [networkfences]
    verbs: [list, create, patch, delete]
  - apiGroups: [csiaddons.openshift.io]
    resources: [networkfenceclasses]
    verbs: [get]
  - apiGroups: [csiaddons.openshift.io]
    resources: [csiaddonsnodes]
    verbs: [list]
