# With these, a dead node's VMs restart only once belay or medik8s has fenced it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - launcher-guard.yaml
  - taint-guard.yaml
