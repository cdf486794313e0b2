apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-failover-delete}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-failover-delete}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
