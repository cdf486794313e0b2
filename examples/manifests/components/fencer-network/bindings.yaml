apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-fencer-network}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-fencer-network}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
