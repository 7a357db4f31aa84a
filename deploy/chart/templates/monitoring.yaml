{{- $monitoring := .Values.monitoring -}}
{{- $hasMonitors := include "gpuslice.wanted" (list . $monitoring.serviceMonitors "monitoring.coreos.com/v1") -}}
# Both services follow this file, so a change restarts nothing.
apiVersion: v1
kind: ConfigMap
{{ include "gpuslice.metadata" (list . "gpuslice-metrics") }}
data:
  metrics.json: |
    {{- pick $monitoring "metrics" "podLabels" | toPrettyJson | nindent 4 }}
{{- range $name, $port := dict "gpuslice-agent" 9401 "gpuslice-extender" 9400 }}
---
apiVersion: v1
kind: Service
{{ include "gpuslice.metadata" (list $ $name (dict "app.kubernetes.io/name" $name)) }}
  {{- /* The job that follows these annotations has no token, and must be given none. */}}
  {{- if and $.Values.openMetrics (not $hasMonitors) }}
  annotations: {prometheus.io/scrape: "true", prometheus.io/port: "{{ $port }}"}
  {{- end }}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports:
    - {name: metrics, port: {{ $port }}, targetPort: metrics, protocol: TCP}
{{- if $hasMonitors }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "gpuslice.metadata" (list $ $name $monitoring.labels) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  endpoints:
    - port: metrics
      interval: {{ $monitoring.interval }}
      # A large fleet takes seconds to print.
      scrapeTimeout: {{ $monitoring.interval }}
      # namespace, pod and container are the workload's, not the exporter's.
      honorLabels: true
      authorization:
        credentials: {name: gpuslice-metrics, key: token}
{{- end }}
{{- end }}
{{- if include "gpuslice.wanted" (list . $monitoring.alerts "monitoring.coreos.com/v1") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "gpuslice.metadata" (list . "gpuslice" $monitoring.labels) }}
spec:
  groups:
    {{- range list "files/alerts.yaml" "files/report-rules.yaml" }}
    {{- ($.Files.Get . | fromYaml).groups | toYaml | nindent 4 }}
    {{- end }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
{{ include "gpuslice.metadata" (list . "gpuslice-dashboard" (dict "grafana_dashboard" "1")) }}
data:
  gpuslice.json: {{ .Files.Get "files/dashboard.json" | fromJson | toJson | quote }}
{{- end }}
