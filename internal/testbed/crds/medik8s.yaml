# The medik8s resources that belay and the stand-ins use. Only names, scopes and
# subresources are declared.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: fenceagentsremediations.fence-agents-remediation.medik8s.io
spec:
  group: fence-agents-remediation.medik8s.io
  scope: Namespaced
  names: {kind: FenceAgentsRemediation, plural: fenceagentsremediations}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: fenceagentsremediationtemplates.fence-agents-remediation.medik8s.io
spec:
  group: fence-agents-remediation.medik8s.io
  scope: Namespaced
  names: {kind: FenceAgentsRemediationTemplate, plural: fenceagentsremediationtemplates}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: selfnoderemediations.self-node-remediation.medik8s.io
spec:
  group: self-node-remediation.medik8s.io
  scope: Namespaced
  names: {kind: SelfNodeRemediation, plural: selfnoderemediations}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: selfnoderemediationtemplates.self-node-remediation.medik8s.io
spec:
  group: self-node-remediation.medik8s.io
  scope: Namespaced
  names: {kind: SelfNodeRemediationTemplate, plural: selfnoderemediationtemplates}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
