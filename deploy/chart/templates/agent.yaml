{{- $settings := .Values.agent.settings | default dict | deepCopy }}
{{- range $name, $pool := include "gpuslice.pools" . | fromJson }}
{{- $override := dict (printf "autoscaling-%s" $name) (dict "labels" $pool.nodeSelector "advertiseGpuCount" true) }}
{{- $_ := merge $settings (dict "overrides" $override) }}
{{- end }}
# The agent follows this file, so a change restarts nothing.
apiVersion: v1
kind: ConfigMap
{{ include "gpuslice.metadata" (list . "gpuslice-agent") }}
data:
  settings.json: |
    {{- $settings | toPrettyJson | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "gpuslice.metadata" (list . "gpuslice-agent") }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  selector:
    matchLabels: {app.kubernetes.io/name: gpuslice-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpuslice-agent, app.kubernetes.io/part-of: gpuslice}
      {{- if .Values.openshift }}
      annotations: {openshift.io/required-scc: privileged}
      {{- end }}
    spec:
      serviceAccountName: gpuslice-agent
      {{- include "gpuslice.placement" (list . .Values.agent) | nindent 6 }}
      # The driver names processes by the host's PIDs.
      hostPID: true
      containers:
        - name: agent
          command: [gpuslice-agent]
          args:
            - --host-root=/host
            - --pod={{ .Release.Namespace }}/$(POD_NAME)
            - --config=/etc/gpuslice/agent/settings.json
            {{- /* Without its policy, an agent cannot end a spare pod that has a disruption budget. */}}
            - --spare-window-seconds={{ if include "gpuslice.hasPolicies" . }}{{ dig "spareWindowSeconds" 600 .Values.AsMap | toJson }}{{ else }}0{{ end }}
            {{- include "gpuslice.commonArguments" . | nindent 12 }}
          {{- include "gpuslice.container" . | nindent 10 }}
          ports:
            - {name: metrics, containerPort: 9401, protocol: TCP}
          resources: {{ toJson .Values.agent.resources }}
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
          # The default would leave a file in the host's /dev.
          terminationMessagePath: /tmp/termination-log
          volumeMounts:
            # A driver container mounts its root, and makes its device files, after we have started.
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
            - {name: dev, mountPath: /dev}
            - {name: settings, mountPath: /etc/gpuslice/agent, readOnly: true}
            - {name: metrics, mountPath: /etc/gpuslice/metrics, readOnly: true}
      volumes:
        - {name: host, hostPath: {path: /, type: Directory}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: settings, configMap: {name: gpuslice-agent}}
        - {name: metrics, configMap: {name: gpuslice-metrics}}
