# An overlay to copy: every role, with failover that reads Redfish BMCs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
components:
  - ../components/teardown
  - ../components/evacuation
  - ../components/backup
  - ../components/failover
  - ../components/fencer-power
  - ../components/flow-schema
  - ../components/policies # Take it out on Kubernetes 1.29.
configMapGenerator:
  - name: belay-fencing
    namespace: belay-system
    files: [fencing.yaml]
images:
  - name: belay-controller
    newName: registry.example/belay-controller
    newTag: dev
