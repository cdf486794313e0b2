# medik8s' NodeMaintenance, which tests create to trigger a drain.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodemaintenances.nodemaintenance.medik8s.io
spec:
  group: nodemaintenance.medik8s.io
  scope: Cluster
  names: {kind: NodeMaintenance, plural: nodemaintenances}
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
