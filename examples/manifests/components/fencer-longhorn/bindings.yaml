apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-fencer-longhorn, namespace: longhorn-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-fencer-longhorn}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
