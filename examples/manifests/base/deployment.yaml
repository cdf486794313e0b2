apiVersion: v1
kind: ServiceAccount
metadata:
  name: belay-controller
  namespace: belay-system
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: belay-controller
  namespace: belay-system
spec:
  # Two, on different nodes, so that one outlives any node.
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: belay-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: belay-controller}
    spec:
      serviceAccountName: belay-controller
      priorityClassName: system-cluster-critical
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {app.kubernetes.io/name: belay-controller}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: belay-controller:dev
          args:
            - --roles=migration
            - --roles=status
            - --leader-elect
            - --node-name=$(NODE_NAME)
            - --health-address=:8081
            - --metrics-address=:8080
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: health, containerPort: 8081}
          livenessProbe:
            httpGet: {path: /healthz, port: health}
          readinessProbe:
            httpGet: {path: /readyz, port: health}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
