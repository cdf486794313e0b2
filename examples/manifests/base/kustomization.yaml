# The three migration roles. harvester-system and longhorn-system must exist: they
# are left out so that "kubectl delete -k" cannot take them along.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespaces.yaml
  - ../rbac
  - bindings.yaml
  - deployment.yaml
patches:
  # Most clusters lack this namespace. The failover component puts the role back.
  - patch: |-
      $patch: delete
      apiVersion: rbac.authorization.k8s.io/v1
      kind: Role
      metadata: {name: belay-failover, namespace: medik8s-leases}
