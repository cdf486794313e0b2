apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-storage-clone}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-storage-clone}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-storage-clone, namespace: longhorn-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-storage-clone}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
