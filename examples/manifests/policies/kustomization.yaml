# The policies that suit every cluster. They need Kubernetes 1.30.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - migration-bar.yaml
  - migration-gate.yaml
  - role-attest.yaml
  - role-tokens.yaml
  - stamped-objects.yaml
