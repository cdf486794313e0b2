apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: harvester-cancellation-6f1c2a9e-5b7d-4c3a-9e8f-0a1b2c3d4e5f
  namespace: harvester-system
  labels:
    cancellation.harvesterhci.io/token: "true"
    harvesterhci.io/migration-uid: 6f1c2a9e-5b7d-4c3a-9e8f-0a1b2c3d4e5f
  finalizers:
    - cancellation.harvesterhci.io/unsettled
  annotations:
    cancellation.harvesterhci.io/version: "1"
    cancellation.harvesterhci.io/subject: '{"apiVersion":"kubevirt.io/v1","kind":"VirtualMachineInstanceMigration","namespace":"default","name":"web-migration","uid":"6f1c2a9e-5b7d-4c3a-9e8f-0a1b2c3d4e5f"}'
    cancellation.harvesterhci.io/opened: "2030-01-01T00:00:00.000000Z"
    cancellation.harvesterhci.io/deadline: "2030-01-01T03:00:00.000000Z"
    cancellation.harvesterhci.io/health-tested: "true"
    cancellation.harvesterhci.io/parent: 0d9e8f7a-1b2c-4d3e-8f4a-5b6c7d8e9f00
    fact.cancellation.harvesterhci.io/source: node-1
    participant.cancellation.harvesterhci.io/compute: '{"stage":1,"stopped":true}'
    participant.cancellation.harvesterhci.io/storage: '{"stage":2}'
    cancellation.harvesterhci.io/state: Cancelled
    cancellation.harvesterhci.io/cause: Requested
    cancellation.harvesterhci.io/reason: maintenance
    cancellation.harvesterhci.io/cancelled-by: harvester
    cancellation.harvesterhci.io/cancelled-at: "2030-01-01T00:02:00.000000Z"
    cancellation.harvesterhci.io/traceparent: 00-01000000000000000000000000000000-0200000000000000-01
    cancellation.harvesterhci.io/attended-at: "2030-01-01T02:02:00.000000Z"
    cancellation.harvesterhci.io/blockers: '[{"reason":"FencingRequired","object":"Node node-2","message":"It does not answer.","remedy":"Fence it.","participant":"storage"}]'
spec:
  holderIdentity: web-migration
  leaseDurationSeconds: 300
  acquireTime: "2029-12-31T23:56:59.000000Z"
  renewTime: "2029-12-31T23:56:59.000000Z"
