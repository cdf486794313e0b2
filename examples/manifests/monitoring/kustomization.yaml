# For the Prometheus operator, and a Grafana that loads dashboards from ConfigMaps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - alerts.yaml
  - pod-monitor.yaml
configMapGenerator:
  - name: belay-dashboard
    namespace: cattle-dashboards
    files: [belay.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
