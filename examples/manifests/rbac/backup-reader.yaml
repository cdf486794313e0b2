# Beside explain.yaml, for Harvester's backups. It stands apart because a backup's
# status holds its VM's Secrets.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-backup-reader
rules:
  - apiGroups: [harvesterhci.io]
    resources: [virtualmachinebackups]
    verbs: [get, list]
