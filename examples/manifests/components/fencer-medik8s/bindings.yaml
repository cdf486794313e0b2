apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-fencer-medik8s}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-fencer-medik8s}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-fencer-medik8s, namespace: kube-node-lease}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-fencer-medik8s}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
