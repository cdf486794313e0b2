apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-maintenance}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-maintenance}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-maintenance-evacuation}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-evacuation}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
