{{- range $object := include "gpuslice.base" (list . "webhook") | fromJsonArray }}

{{- if eq .kind "Service" }}
{{- $_ := set (first .spec.ports) "targetPort" "webhook" }}
{{- end }}

{{- if .webhooks }}
{{- $resources := list "gpuslice.io/share" }}
{{- $forCommands := dict }}
{{- with include "gpuslice.aliases" $ | fromJson }}
{{- $resources = concat $resources (keys . | sortAlpha) }}
{{- $_ := set $forCommands "gpuslice.io/resource-aliases" (toJson .) }}
{{- end }}
{{- with include "gpuslice.takenOver" $ }}{{ $_ := set $forCommands "gpuslice.io/take-over-schedulers" . }}{{ end }}
{{- with $forCommands }}{{ $_ := set $object.metadata "annotations" . }}{{ end }}
{{- /* The first is for new pods, and the last two warn of gangs and of Jobs. */}}
{{- range $webhook := list (first .webhooks) (initial .webhooks | last) (last .webhooks) }}
{{- $asks := first .matchConditions }}
{{- $_ := replace "gpuslice.io/share" (join "', '" $resources) $asks.expression | set $asks "expression" }}
{{- if eq (toString $.Values.manageWholeGpuPods) "false" }}
{{- $_ := replace "'nvidia.com/gpu', 'amd.com/gpu', " "" $asks.expression | set $asks "expression" }}
{{- end }}
{{- $_ := replace "volcano|kai-scheduler" (include "gpuslice.takenOverPattern" $) $asks.expression | set $asks "expression" }}
{{- with include "gpuslice.keys" $.Values.ignoredNamespaces | fromJsonArray }}
{{- $ignoring := dict "name" "is-not-ignored" "expression" (printf "!(request.namespace in %s)" (toJson .)) }}
{{- $_ := append $webhook.matchConditions $ignoring | set $webhook "matchConditions" }}
{{- end }}
{{- end }}
{{- if not (and (dig "preemption" true $.Values.AsMap) (dig "warnings" true $.Values.AsMap)) }}
{{- $_ := initial .webhooks | set . "webhooks" }}
{{- end }}
{{- if not (dig "warnings" true $.Values.AsMap) }}
{{- $_ := initial .webhooks | set . "webhooks" }}
{{- end }}
{{- if not (include "gpuslice.hasPolicies" $) }}
{{- $_ := concat .webhooks (include "gpuslice.guards" $ | fromYamlArray) | set . "webhooks" }}
{{- end }}
{{- end }}
---
{{ toYaml . }}
{{- end }}
