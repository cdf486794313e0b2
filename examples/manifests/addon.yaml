# The chart as a Harvester add-on. No chart or image is published: serve the result of
# "helm package" and "helm repo index", and name it and your image here.
# Before you disable it, take the first two steps of "Uninstall it" in docs/cluster.md.
apiVersion: v1
kind: Namespace
metadata:
  name: belay-system
---
apiVersion: harvesterhci.io/v1beta1
kind: Addon
metadata:
  name: belay
  namespace: belay-system
  labels:
    addon.harvesterhci.io/experimental: "true"
spec:
  enabled: false
  repo: https://charts.example
  chart: belay
  version: 0.1.0
  valuesContent: |
    image:
      repository: registry.example/belay-controller
    # Turn these on once the add-on rancher-monitoring is enabled.
    monitoring:
      enabled: false
      # dashboardNamespace: cattle-dashboards
