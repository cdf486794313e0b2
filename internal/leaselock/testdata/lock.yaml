# A held lock. Other releases, and medik8s, read such Leases: change nothing here.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: node-one
  namespace: default
  annotations:
    cancellation.harvesterhci.io/epoch: "1"
spec:
  holderIdentity: harvester
  leaseDurationSeconds: 15
  acquireTime: "2029-12-31T23:59:59.000000Z"
  renewTime: "2029-12-31T23:59:59.000000Z"
  leaseTransitions: 0
