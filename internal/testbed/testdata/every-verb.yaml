# An operator that has nothing to do with belay.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: every-verb
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: ["*"]
