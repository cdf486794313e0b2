apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: belay
  namespace: belay-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: belay-controller}
  podMetricsEndpoints:
    - port: metrics
