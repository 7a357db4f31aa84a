{{- with $pools := include "gpuslice.pools" . | fromJson }}
{{- if ne (toString $.Values.manageWholeGpuPods) "true" }}
{{- fail "autoscaling.pools needs manageWholeGpuPods: true, or a pod with only nvidia.com/gpu would get no GPU" }}
{{- end }}
{{- if not (include "gpuslice.hasPolicies" $) }}
{{- fail "autoscaling.pools needs Kubernetes 1.30 or later, where an admission policy keeps the extender from creating any pod but a placeholder" }}
{{- end }}
{{- range $pools }}{{ if .cpu }}{{ $_ := set . "cpu" (toString .cpu) }}{{ end }}{{ end }}
{{- $image := $.Values.autoscaling.image | default (printf "%s/pause:3.10" ($.Values.scheduler.image.registry | default "registry.k8s.io" | trim | trimSuffix "/")) }}
{{- range include "gpuslice.objects" (list $ "files/autoscaling.yaml") | fromJsonArray }}
{{- if eq .kind "ConfigMap" }}
{{- $_ := set . "data" (dict "pools.json" (dict "pools" $pools "image" $image | toPrettyJson)) }}
{{- end }}
---
{{ toYaml . }}
{{- end }}
{{- end }}
