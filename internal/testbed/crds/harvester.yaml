# The Harvester resources that belay and the stand-ins use. Only names and scopes
# are declared: backups and restores have no status subresource.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: settings.harvesterhci.io
spec:
  group: harvesterhci.io
  scope: Cluster
  names: {kind: Setting, plural: settings}
  versions:
    - name: v1beta1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: virtualmachinebackups.harvesterhci.io
spec:
  group: harvesterhci.io
  scope: Namespaced
  names: {kind: VirtualMachineBackup, plural: virtualmachinebackups}
  versions:
    - name: v1beta1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: virtualmachinerestores.harvesterhci.io
spec:
  group: harvesterhci.io
  scope: Namespaced
  names: {kind: VirtualMachineRestore, plural: virtualmachinerestores}
  versions:
    - name: v1beta1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
