# The csi-addons resources that a NetworkFence needs, with the fields that belay uses.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: networkfences.csiaddons.openshift.io
spec:
  group: csiaddons.openshift.io
  scope: Cluster
  names: {kind: NetworkFence, plural: networkfences}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [cidrs, fenceState, networkFenceClassName]
              properties:
                cidrs: {type: array, items: {type: string}}
                fenceState: {type: string, enum: [Fenced, Unfenced], default: Fenced}
                networkFenceClassName: {type: string, x-kubernetes-validations: [{rule: self == oldSelf}]}
            status:
              type: object
              properties:
                result: {type: string}
                message: {type: string}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: networkfenceclasses.csiaddons.openshift.io
spec:
  group: csiaddons.openshift.io
  scope: Cluster
  names: {kind: NetworkFenceClass, plural: networkfenceclasses}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: csiaddonsnodes.csiaddons.openshift.io
spec:
  group: csiaddons.openshift.io
  scope: Namespaced
  names: {kind: CSIAddonsNode, plural: csiaddonsnodes}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
