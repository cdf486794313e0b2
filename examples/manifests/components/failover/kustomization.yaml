# The namespace medik8s-leases must exist. Your overlay supplies the ConfigMap
# belay-fencing, as ../../example does.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - bindings.yaml
  - node-locks.yaml
patches:
  - target: {kind: Deployment, name: belay-controller}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --roles=failover}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --fencing-config=/etc/belay/fencing.yaml}
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: belay-controller, namespace: belay-system}
      spec:
        template:
          spec:
            containers:
              - name: controller
                volumeMounts: [{name: fencing, mountPath: /etc/belay, readOnly: true}]
            volumes: [{name: fencing, configMap: {name: belay-fencing}}]
