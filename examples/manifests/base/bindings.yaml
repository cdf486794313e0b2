apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-controller}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-controller}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-tokens, namespace: harvester-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-tokens}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-evidence-reader}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-evidence-reader}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-evidence-reader, namespace: belay-fencing}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-evidence-reader}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-evidence-reader, namespace: kube-node-lease}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-evidence-reader}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-migration-owner}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-migration-owner}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-migration-owner, namespace: longhorn-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-migration-owner}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-migration-compute}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-migration-compute}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-migration-compute, namespace: longhorn-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-migration-compute}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-migration-storage}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-migration-storage}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-migration-storage, namespace: longhorn-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-migration-storage}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-explain}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-explain}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-explain, namespace: longhorn-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-explain}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
