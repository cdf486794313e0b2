apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: belay-heartbeat
  namespace: belay-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: belay-heartbeat}
  template:
    metadata:
      labels: {app.kubernetes.io/name: belay-heartbeat}
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      tolerations: [{operator: Exists}]
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: writer
          image: belay-controller:dev
          args: [heartbeat, --directory=/heartbeat, --node-name=$(NODE_NAME)]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          volumeMounts: [{name: heartbeat, mountPath: /heartbeat}]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes: [{name: heartbeat, persistentVolumeClaim: {claimName: belay-heartbeat}}]
