{{/* The chart has no objects of its own to keep in step: it reads those of the kustomize folders. */}}

{{/* belay.file takes the root and a path, and gives the file with this release's namespaces and image. */}}
{{- define "belay.file" -}}
{{- $root := index . 0 -}}
{{- $path := index . 1 -}}
{{- $text := required (print $path " is not in the chart") ($root.Files.Get $path) -}}
{{- $ns := $root.Values.namespaces -}}
{{- /* Seeder's Inventories stay where they are, wherever the tokens go. */ -}}
{{- $tokens := ternary "harvester-system" $ns.tokens (contains "fencer-seeder" $path) -}}
{{- $to := dict "belay-system" $root.Release.Namespace "harvester-system" $tokens "belay-fencing" $ns.evidence "longhorn-system" $ns.longhorn -}}
{{- /* In two passes, so that one namespace may take another's default name. */ -}}
{{- range $from, $_ := $to }}{{ $text = replace (print "namespace: " $from) (print "namespace: <" $from ">") $text }}{{ end -}}
{{- range $from, $name := $to }}{{ $text = replace (print "<" $from ">") (quote $name) $text }}{{ end -}}
{{- $image := print (required "Set image.repository: no image is published, so build one and push it" $root.Values.image.repository) ":" (default $root.Chart.AppVersion $root.Values.image.tag) -}}
{{- replace "image: belay-controller:dev" (print "image: " (quote $image)) $text -}}
{{- end -}}

{{/* belay.resources takes the root and a folder, and gives what its kustomization lists. */}}
{{- define "belay.resources" -}}
{{- $root := index . 0 -}}
{{- $folder := index . 1 -}}
{{- range (include "belay.file" (list $root (print $folder "/kustomization.yaml")) | fromYaml).resources }}
{{- $path := clean (print $folder "/" .) }}
{{- if hasSuffix ".yaml" $path }}
---
{{ include "belay.file" (list $root $path) }}
{{- else }}
{{ include "belay.resources" (list $root $path) }}
{{- end }}
{{- end }}
{{- end -}}

{{/* belay.components gives the folders that are turned on, as a JSON list. */}}
{{- define "belay.components" -}}
{{- $on := .Values.components -}}
{{- $policies := .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy" -}}
{{- $needs := dict "delete-restored-vm" "backup" "failover-delete" "failover" "fencer-longhorn" "failover" "fencer-medik8s" "failover" "fencer-network" "failover" "fencer-power" "failover" "fencer-seeder" "failover" "heartbeat" "failover" -}}
{{- $folders := list -}}
{{- range $name, $enabled := $on -}}
{{- if not ($.Files.Get (print "components/" $name "/kustomization.yaml")) }}{{ fail (print "components." $name " is no component: see values.yaml") }}{{ end -}}
{{- if and $enabled (hasKey $needs $name) (not (get $on (get $needs $name))) }}{{ fail (print "components." $name " needs components." (get $needs $name)) }}{{ end -}}
{{- if and $enabled (or $policies (ne $name "policies")) }}{{ $folders = append $folders (print "components/" $name) }}{{ end -}}
{{- end -}}
{{- toJson $folders -}}
{{- end -}}
