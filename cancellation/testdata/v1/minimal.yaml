# The least that a token needs, and a key from a later release.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: harvester-cancellation-nightly
  namespace: harvester-system
  labels:
    cancellation.harvesterhci.io/token: "true"
  annotations:
    cancellation.harvesterhci.io/version: "1"
    cancellation.harvesterhci.io/subject: '{"kind":"Job","name":"nightly","uid":"nightly","later":1}'
    cancellation.harvesterhci.io/opened: "2030-01-01T01:00:00+01:00"
    cancellation.harvesterhci.io/state: Active
    cancellation.harvesterhci.io/later: anything
spec:
  leaseDurationSeconds: 300
  acquireTime: "2030-01-01T00:00:00.000000Z"
