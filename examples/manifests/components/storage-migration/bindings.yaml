apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-storage-migration}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-storage-migration}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
