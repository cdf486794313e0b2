apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: belay-fencer-seeder, namespace: harvester-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: belay-fencer-seeder}
subjects: [{kind: ServiceAccount, name: belay-controller, namespace: belay-system}]
