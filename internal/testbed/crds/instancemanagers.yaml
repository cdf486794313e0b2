# Beside longhorn, for its stand-in's data plane.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: instancemanagers.longhorn.io
spec:
  group: longhorn.io
  scope: Namespaced
  names: {kind: InstanceManager, plural: instancemanagers}
  versions:
    - name: v1beta2
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
