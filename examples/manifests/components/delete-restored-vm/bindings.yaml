apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-backup-delete-vm}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-backup-delete-vm}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
