{{- if eq .Values.namespaces.tokens .Values.namespaces.evidence }}{{ fail "namespaces.evidence must differ from namespaces.tokens: whoever can write there can have disks released" }}{{ end }}
{{- if eq .Release.Namespace .Values.namespaces.evidence }}{{ fail "namespaces.evidence must differ from the release's namespace: it must hold nothing else" }}{{ end }}
{{- if and .Values.fencing (not .Values.components.failover) }}{{ fail "fencing needs components.failover" }}{{ end }}
{{- $objects := include "belay.file" (list . "base/deployment.yaml") | splitList "\n---\n" }}
{{- $deployment := last $objects | fromYaml }}
{{- $template := $deployment.spec.template }}
{{- $pod := $template.spec }}
{{- $container := first $pod.containers }}
{{- $ns := .Values.namespaces }}
{{- $args := concat $container.args (list (print "--token-namespace=" $ns.tokens) (print "--evidence-namespace=" $ns.evidence) (print "--longhorn-namespace=" $ns.longhorn)) }}

{{- /* A component patches the Deployment in two ways: it adds flags, or a volume with its mount. */}}
{{- range include "belay.components" . | fromJsonArray }}
{{- range (include "belay.file" (list $ (print . "/kustomization.yaml")) | fromYaml).patches }}
{{- if .target }}
{{- range fromYamlArray .patch }}{{ $args = append $args .value }}{{ end }}
{{- else }}
{{- $more := (fromYaml .patch).spec.template.spec }}
{{- $_ := set $pod "volumes" (concat (default list $pod.volumes) $more.volumes) }}
{{- $_ := set $container "volumeMounts" (concat (default list $container.volumeMounts) (first $more.containers).volumeMounts) }}
{{- end }}
{{- end }}
{{- end }}

{{- $_ := set $container "args" (concat $args .Values.extraArgs) }}
{{- $_ := set $deployment.spec "replicas" (int .Values.replicas) }}
{{- with .Values.resources }}{{ $_ := set $container "resources" . }}{{ end }}
{{- with .Values.nodeSelector }}{{ $_ := set $pod "nodeSelector" . }}{{ end }}
{{- with .Values.tolerations }}{{ $_ := set $pod "tolerations" . }}{{ end }}
{{- with .Values.image.pullSecrets }}{{ $_ := set $pod "imagePullSecrets" . }}{{ end }}

{{- if .Values.components.failover }}
{{- /* The controller reads the file once, so a change must restart it. */}}
{{- $_ := set $template.metadata "annotations" (dict "checksum/fencing" (sha256sum .Values.fencing)) }}
apiVersion: v1
kind: ConfigMap
metadata: {name: belay-fencing, namespace: {{ quote .Release.Namespace }}}
data:
  fencing.yaml: {{ default "powerOff: false" .Values.fencing | toJson }}
{{- end }}
---
{{ first $objects }}
---
{{ toYaml $deployment }}
