apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-fencer-power, namespace: belay-fencing}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-fencer-power}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
