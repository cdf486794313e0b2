{{- $namespaces := values .Values.namespaces }}
{{- if .Values.components.failover }}{{ $namespaces = append $namespaces "medik8s-leases" }}{{ end }}
{{- if index .Values.components "fencer-seeder" }}{{ $namespaces = append $namespaces "harvester-system" }}{{ end }}
{{- range without $namespaces .Release.Namespace | uniq | sortAlpha }}
{{- if not (lookup "v1" "Namespace" "" .) }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote . }}
  annotations: {helm.sh/resource-policy: keep}
{{- end }}
{{- end }}

{{- /* Most clusters lack these two namespaces, so their roles come only with a component. */}}
{{- range include "belay.resources" (list . "rbac") | splitList "\n---\n" }}
{{- $meta := default dict (fromYaml .).metadata }}
{{- if and $meta (ne (default "" $meta.namespace) "medik8s-leases") (or (ne $meta.name "belay-fencer-seeder") (index $.Values.components "fencer-seeder")) }}
---
{{ . }}
{{- end }}
{{- end }}
---
{{ include "belay.file" (list . "base/bindings.yaml") }}
{{- range include "belay.components" . | fromJsonArray }}
{{ include "belay.resources" (list $ .) }}
{{- end }}

{{- if .Values.viewers }}
{{- range list "explain" "evidence-reader" "token-reader" }}
{{- range include "belay.file" (list $ (print "rbac/" . ".yaml")) | splitList "\n---\n" }}
{{- $role := fromYaml . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role.kind }}Binding
metadata: {{ merge (dict "name" (print $role.metadata.name "-viewers")) $role.metadata | toJson }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role.kind }}, name: {{ $role.metadata.name }}}
subjects: {{ toJson $.Values.viewers }}
{{- end }}
{{- end }}
{{- end }}
