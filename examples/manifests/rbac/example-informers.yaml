# What the informers of examples/reconcilers need, beside belay's own roles. A real
# host has these rights already.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-example-informers
rules:
  - apiGroups: [kubevirt.io]
    resources: [virtualmachineinstancemigrations, virtualmachineinstances]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
