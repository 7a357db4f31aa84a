{{- if semverCompare ">=1.34.0-0" .Capabilities.KubeVersion.Version }}
# The webhook refuses this while pods hold tickets, since they could not end without the agent.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuslice-uninstall
  namespace: {{ quote .Release.Namespace }}
  labels: {app.kubernetes.io/name: gpuslice-uninstall}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
