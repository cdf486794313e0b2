# For fencing/seeder. It needs no access to the BMCs' Secrets.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: belay-fencer-seeder
  namespace: harvester-system
rules:
  - apiGroups: [metal.harvesterhci.io]
    resources: [inventories]
    verbs: [get, patch]
  - apiGroups: [metal.harvesterhci.io]
    resources: [inventories/status]
    verbs: [patch]
  # Only as a dry run, to read the API server's clock.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
