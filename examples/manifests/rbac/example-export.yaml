# What examples/export needs beside the role tokens: an owner follows its subject.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-example-export
  namespace: harvester-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, watch]
