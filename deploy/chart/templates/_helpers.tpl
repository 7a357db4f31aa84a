{{/* base/ holds plain manifests, which the local cluster and kubectl take as they are.
     This gives one file's objects, moved to the release's namespace, as a JSON list. */}}
{{- define "gpuslice.base" -}}
{{- include "gpuslice.objects" (list (index . 0) (printf "base/%s.yaml" (index . 1))) -}}
{{- end -}}

{{- define "gpuslice.objects" -}}
{{- $root := index . 0 -}}
{{- $objects := list -}}
{{- range $root.Files.Get (index . 1) | replace "\r" "" | splitList "\n---\n" -}}
{{- $object := fromYaml . | toJson | replace "gpuslice-system" $root.Release.Namespace | fromJson -}}
{{- $_ := set $object.metadata "labels" (include "gpuslice.labels" $root | fromYaml) -}}
{{- $objects = append $objects $object -}}
{{- end -}}
{{- toJson $objects -}}
{{- end -}}

{{- define "gpuslice.labels" -}}
app.kubernetes.io/part-of: gpuslice
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes the root, a name, and optionally more labels. */}}
{{- define "gpuslice.metadata" -}}
{{- $root := index . 0 -}}
{{- $labels := include "gpuslice.labels" $root | fromYaml -}}
{{- range slice . 2 }}{{ $labels = merge $labels (include "gpuslice.present" . | fromJson) }}{{ end -}}
metadata:
  name: {{ index . 1 }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{ toJson $labels }}
{{- end -}}

{{/* A map less the entries that a later layer of values has taken out. */}}
{{- define "gpuslice.present" -}}
{{- $kept := dict -}}
{{- range $key, $value := . }}
{{- if or $value (kindIs "string" $value) }}{{ $_ := set $kept $key $value }}{{ end }}
{{- end -}}
{{- toJson $kept -}}
{{- end -}}

{{- define "gpuslice.keys" -}}
{{- include "gpuslice.present" . | fromJson | keys | sortAlpha | toJson -}}
{{- end -}}

{{/* Of a list, or of a map whose keys are the items. */}}
{{- define "gpuslice.items" -}}
{{- if kindIs "map" . }}{{ include "gpuslice.keys" . }}{{ else }}{{ toJson (default list .) }}{{ end -}}
{{- end -}}

{{/* resourceAliases, and the one that timeSlicing implies. */}}
{{- define "gpuslice.aliases" -}}
{{- $aliases := include "gpuslice.present" .Values.resourceAliases | fromJson -}}
{{- if get (.Values.timeSlicing | default dict) "nvidia.com/gpu.shared" }}
{{- $_ := set $aliases "nvidia.com/gpu.shared" "nvidia.com/gpu" }}
{{- end -}}
{{- toJson $aliases -}}
{{- end -}}

{{/* takeOverSchedulers, with commas between them, and as a regular expression. */}}
{{- define "gpuslice.takenOver" -}}
{{- include "gpuslice.items" .Values.takeOverSchedulers | fromJsonArray | join "," | lower | nospace -}}
{{- end -}}

{{- define "gpuslice.takenOverPattern" -}}
{{- include "gpuslice.takenOver" . | replace "," "|" | replace "." "[.]" | replace "*" ".*" -}}
{{- end -}}

{{/* Takes the root, a setting that is true, false or auto, and the type that auto looks for. */}}
{{- define "gpuslice.wanted" -}}
{{- $setting := index . 1 | toString -}}
{{- if or (eq $setting "true") (and (eq $setting "auto") ((index . 0).Capabilities.APIVersions.Has (index . 2))) }}yes{{ end -}}
{{- end -}}

{{/* By name, as JSON. helm upgrade --reuse-values may lack the value altogether. */}}
{{- define "gpuslice.pools" -}}
{{- include "gpuslice.present" (get (.Values.autoscaling | default dict) "pools" | default dict) -}}
{{- end -}}

{{- define "gpuslice.hasPolicies" -}}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}yes{{ end -}}
{{- end -}}

{{/* Takes an image's values, and its default tag. */}}
{{- define "gpuslice.image" -}}
{{- $image := index . 0 -}}
{{- $name := list ($image.registry | default "" | trim | trimSuffix "/") (trim $image.repository) | compact | join "/" -}}
{{- printf "%s:%s" $name ($image.tag | default (index . 1) | trim) | quote -}}
{{- end -}}

{{/* What both of our containers have. */}}
{{- define "gpuslice.container" -}}
image: {{ include "gpuslice.image" (list .Values.image .Chart.AppVersion) }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  timeoutSeconds: 5
  failureThreshold: 6
env:
  - name: NODE_NAME
    valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}
  - name: POD_NAME
    valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}
  {{- with .Values.proxy }}
  {{- if or .http .https }}
  {{- range $name, $url := dict "HTTP_PROXY" .http "HTTPS_PROXY" .https }}
  {{- if $url }}
  - {name: {{ $name }}, value: {{ trim $url | replace "$" "$$" | quote }}}
  {{- end }}
  {{- end }}
  - name: NO_PROXY
    value: {{ list "$(KUBERNETES_SERVICE_HOST),127.0.0.1,localhost" .noProxy | compact | join "," | quote }}
  {{- end }}
  {{- end }}
{{- end -}}

{{- define "gpuslice.commonArguments" -}}
- --log-level={{ .Values.logLevel }}
- --metrics-config=/etc/gpuslice/metrics/metrics.json
{{- if .Values.openMetrics }}
- --open-metrics
{{- end }}
{{- if .Values.monitoring.hamiMetrics }}
- --hami-metrics
{{- end }}
{{- end -}}

{{/* Takes the root, and the values of the scheduler or the agent. */}}
{{- define "gpuslice.placement" -}}
{{- $part := index . 1 -}}
nodeSelector: {{ merge (include "gpuslice.present" $part.nodeSelector | fromJson) (dict "kubernetes.io/os" "linux") | toJson }}
{{- with $part.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with include "gpuslice.present" $part.tolerations | fromJson }}
tolerations:
  {{- range . }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
{{- with include "gpuslice.keys" (index . 0).Values.imagePullSecrets | fromJsonArray }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* The cluster's own scheduler keeps all other pods, so this one has only our profiles. */}}
{{- define "gpuslice.schedulerConfig" -}}
{{- $config := .Files.Get "files/scheduler-config.yaml" | fromYaml -}}
{{- $_ := set $config "profiles" (rest $config.profiles) -}}
{{- $_ := merge $config.leaderElection (dict "resourceName" "gpuslice-scheduler" "resourceNamespace" .Release.Namespace) -}}
{{- $_ := set $config "clientConnection" (dict "qps" 200 "burst" 400) -}}
{{- toYaml $config -}}
{{- end -}}
