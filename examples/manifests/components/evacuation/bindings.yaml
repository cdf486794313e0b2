apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-evacuation}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-evacuation}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
