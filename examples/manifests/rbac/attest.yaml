# For a person who runs "kubectl belay fence --attest" or "--revoke", beside the
# role evidence-reader. Whoever has it can have the disks of any node
# whose Lease is late released. The verb only-attestations has the policy
# belay-role-attest keep them from writing anything else.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-attest
  namespace: belay-fencing
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, delete, only-attestations]
---
# For --node-deleted: a Lease that a later machine of that name takes over, which
# voids the attestation.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-attest
  namespace: kube-node-lease
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, only-attestations]
