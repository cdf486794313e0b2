apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: belay-failover}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: belay-failover}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-failover, namespace: belay-fencing}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-failover}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-failover, namespace: kube-node-lease}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-failover}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-failover, namespace: medik8s-leases}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-failover}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-failover, namespace: harvester-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-failover}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-failover, namespace: longhorn-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-failover}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
