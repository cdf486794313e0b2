# For a person who runs "kubectl belay fence --attest" or "--revoke", beside the
# role evidence-reader. Whoever has it can have any unready node's disks released.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-attest
  namespace: belay-fencing
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, delete]
