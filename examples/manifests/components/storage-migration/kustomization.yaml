apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - bindings.yaml
patches:
  - target: {kind: Deployment, name: belay-controller}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --roles=storage-migration}
