# Seeder's Inventory. Only its names, scope and subresource are declared.
#
# The file is not named after its project, so that BELAY_UPSTREAM's crds/seeder does
# not replace it: seeder's config/crd/bases predates power actions and prunes them.
# To test against the CRD that ships, put chart/seeder-crd's in crds/inventory.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inventories.metal.harvesterhci.io
spec:
  group: metal.harvesterhci.io
  scope: Namespaced
  names: {kind: Inventory, plural: inventories}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
