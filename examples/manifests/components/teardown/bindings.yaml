apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-teardown}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-teardown}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-teardown, namespace: longhorn-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-teardown}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
