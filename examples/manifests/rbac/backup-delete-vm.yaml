# For backup.Options.DeleteRestoredVM, beside the role "backup".
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-backup-delete-vm
rules:
  - apiGroups: [kubevirt.io]
    resources: [virtualmachines]
    verbs: [delete]
  - apiGroups: [harvesterhci.io]
    resources: [virtualmachinerestores]
    verbs: [delete]
