# Beside failover. Create the ReadWriteMany claim belay-heartbeat in belay-system, on
# storage that does not depend on this cluster's nodes and that user 65532 can write.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - writers.yaml
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: belay-controller, namespace: belay-system}
      spec:
        template:
          spec:
            containers:
              - name: controller
                volumeMounts: [{name: heartbeat, mountPath: /heartbeat, readOnly: true}]
            volumes: [{name: heartbeat, persistentVolumeClaim: {claimName: belay-heartbeat}}]
