{{- if .Values.monitoring.enabled }}
{{- range list "pod-monitor" "alerts" }}
{{- $object := include "belay.file" (list $ (print "monitoring/" . ".yaml")) | fromYaml }}
{{- $_ := set $object.metadata "labels" $.Values.monitoring.labels }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboardNamespace }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: belay-dashboard
  namespace: {{ quote . }}
  labels: {grafana_dashboard: "1"}
data:
  belay.json: {{ $.Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
