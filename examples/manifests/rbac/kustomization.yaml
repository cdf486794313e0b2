# Every role. None grants anything until it is bound.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - attest.yaml
  - backup-delete-vm.yaml
  - backup.yaml
  - controller.yaml
  - evacuation.yaml
  - evidence-reader.yaml
  - example-export.yaml
  - example-informers.yaml
  - explain.yaml
  - failover-delete.yaml
  - failover.yaml
  - fencer-kubevirt.yaml
  - fencer-medik8s.yaml
  - fencer-power.yaml
  - fencer-seeder.yaml
  - migration-compute.yaml
  - migration-owner.yaml
  - migration-storage.yaml
  - teardown.yaml
  - tokens.yaml
  - volume.yaml
