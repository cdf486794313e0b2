# For fencing/medik8s. Whoever can create a remediation can reboot any node: a
# fencer that only adopts needs just "list" on remediations, and no template.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: belay-fencer-medik8s
rules:
  - apiGroups: [fence-agents-remediation.medik8s.io]
    resources: [fenceagentsremediations]
    verbs: [list, create, patch, delete]
  - apiGroups: [fence-agents-remediation.medik8s.io]
    resources: [fenceagentsremediationtemplates]
    verbs: [get]
  - apiGroups: [self-node-remediation.medik8s.io]
    resources: [selfnoderemediations]
    verbs: [list, create, patch, delete]
  - apiGroups: [self-node-remediation.medik8s.io]
    resources: [selfnoderemediationtemplates]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-fencer-medik8s
  namespace: kube-node-lease
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
