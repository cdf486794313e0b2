# Beside belay-failover, for its two options that delete more than pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-failover-delete
rules:
  # DeleteGoneNodes
  - apiGroups: [""]
    resources: [nodes]
    verbs: [delete]
  # DeleteAttachments
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [delete]
