# Harvester's images, which have no status subresource, and Longhorn's behind them.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: virtualmachineimages.harvesterhci.io
spec:
  group: harvesterhci.io
  scope: Namespaced
  names: {kind: VirtualMachineImage, plural: virtualmachineimages}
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
  name: backingimages.longhorn.io
spec:
  group: longhorn.io
  scope: Namespaced
  names: {kind: BackingImage, plural: backingimages}
  versions:
    - name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
