apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-storage-import}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-storage-import}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-storage-import, namespace: longhorn-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-storage-import}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
