{{- /* v1.34.1-gke.100, v1.34.1+k3s1 and the like have no image of their own. */ -}}
{{- $clusterVersion := regexFind "^v[0-9]+[.][0-9]+[.][0-9]+" .Capabilities.KubeVersion.Version | default (printf "v%s.%s.0" .Capabilities.KubeVersion.Major .Capabilities.KubeVersion.Minor) -}}
{{- $config := include "gpuslice.schedulerConfig" . -}}
{{- $hasPools := include "gpuslice.pools" . | fromJson -}}
{{- $locked := dict "readOnlyRootFilesystem" true "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) -}}
apiVersion: v1
kind: ConfigMap
{{ include "gpuslice.metadata" (list . "gpuslice-scheduler") }}
data:
  config.yaml: |
    {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "gpuslice.metadata" (list . "gpuslice-scheduler") }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: gpuslice-extender}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpuslice-extender, app.kubernetes.io/part-of: gpuslice}
      annotations:
        # Under gpuslice.io/ it would pass for a request.
        checksum/config: {{ sha256sum $config | quote }}
        kubectl.kubernetes.io/default-container: extender
        {{- if .Values.openshift }}
        # It assigns a user id. An SCC such as anyuid would not, and kube-scheduler's image has root.
        openshift.io/required-scc: restricted-v2
        {{- end }}
    spec:
      serviceAccountName: gpuslice-extender
      {{- include "gpuslice.placement" (list . .Values.scheduler) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: gpuslice-extender}
          matchLabelKeys: [pod-template-hash]
      securityContext:
        runAsNonRoot: true
        {{- if not .Values.openshift }}
        runAsUser: 65532
        runAsGroup: 65532
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: extender
          command: [gpuslice-extender]
          args:
            - --namespace={{ .Release.Namespace }}
            - --scheduler-lease={{ .Release.Namespace }}/gpuslice-scheduler
            - --webhook-listen=:{{ .Values.scheduler.webhookPort }}
            {{- /* helm upgrade --reuse-values lacks the values that are newer than the release. */}}
            {{- with dig "lingerSeconds" 5 .Values.AsMap }}
            - --linger-seconds={{ toJson . }}
            {{- end }}
            {{- range $value := list "order" "usageHalfLife" }}
            {{- if hasKey $.Values $value }}
            - {{ printf "--%s=%v" (kebabcase $value) (get $.Values $value) | quote }}
            {{- end }}
            {{- end }}
            {{- range $value := list "reserveAfterSeconds" "holdSeconds" "certificateSeconds" "movesPerMinute" "nominateFromNodes" "minRunSeconds" "reclaimPastBudgetsAfterSeconds" }}
            {{- if hasKey $.Values $value }}
            {{- /* Without toJson, a million is written as 1e+06. */}}
            - --{{ kebabcase $value }}={{ get $.Values $value | toJson }}
            {{- end }}
            {{- end }}
            {{- if hasKey .Values "topology" }}
            - {{ printf "--topology=%s" (join "," .Values.topology) | quote }}
            {{- end }}
            - --policy={{ .Values.policy }}
            {{- if kindIs "bool" .Values.manageWholeGpuPods }}
            - --{{ ternary "" "no-" .Values.manageWholeGpuPods }}manage-whole-gpu-pods
            {{- end }}
            {{- if dig "tickets" true .Values.AsMap }}
            - --tickets
            {{- end }}
            {{- if $hasPools }}
            - --autoscaling-config=/etc/gpuslice/autoscaling/pools.json
            {{- end }}
            {{- if not .Values.preemption }}
            - --no-preemption
            {{- end }}
            {{- if not (dig "directBind" true .Values.AsMap) }}
            - --no-direct-bind
            {{- end }}
            {{- if not .Values.page }}
            - --no-page
            {{- end }}
            {{- with .Values.gpuPods.runtimeClassName }}
            - {{ printf "--runtime-class=%s" . | quote }}
            {{- end }}
            {{- range include "gpuslice.keys" .Values.gpuPods.tolerations | fromJsonArray }}
            - {{ printf "--tolerate=%s" . | quote }}
            {{- end }}
            {{- range $value := list "sidecarContainers" "takeOverSchedulers" }}
            {{- range include "gpuslice.items" (get $.Values $value) | fromJsonArray }}
            - {{ printf "--%s=%s" (kebabcase $value) . | quote }}
            {{- end }}
            {{- end }}
            {{- range $alias, $resource := include "gpuslice.present" .Values.resourceAliases | fromJson }}
            - {{ printf "--resource-aliases=%s=%s" $alias $resource | quote }}
            {{- end }}
            {{- range $resource, $slice := include "gpuslice.present" .Values.timeSlicing | fromJson }}
            - {{ printf "--time-slicing=%s=%v" $resource $slice | quote }}
            {{- end }}
            {{- include "gpuslice.commonArguments" . | nindent 12 }}
          {{- include "gpuslice.container" . | nindent 10 }}
          ports:
            - {name: webhook, containerPort: {{ .Values.scheduler.webhookPort }}, protocol: TCP}
            - {name: metrics, containerPort: 9400, protocol: TCP}
          resources: {{ toJson .Values.scheduler.extenderResources }}
          securityContext: {{ toJson $locked }}
          volumeMounts:
            - {name: metrics, mountPath: /etc/gpuslice/metrics, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $hasPools }}
            - {name: autoscaling, mountPath: /etc/gpuslice/autoscaling, readOnly: true}
            {{- end }}
        - name: kube-scheduler
          image: {{ include "gpuslice.image" (list .Values.scheduler.image $clusterVersion) }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [kube-scheduler, --config=/etc/gpuslice/scheduler/config.yaml, --secure-port=0]
          # It follows the extender: without one it must give up the Lease to the other replica.
          # A first restart can be quick enough to win it back, so no startup probe delays the next.
          livenessProbe:
            httpGet: {path: /healthz, port: 9400}
            initialDelaySeconds: 10
            periodSeconds: 3
            timeoutSeconds: 5
          resources: {{ toJson .Values.scheduler.resources }}
          securityContext: {{ toJson $locked }}
          volumeMounts:
            - {name: scheduler, mountPath: /etc/gpuslice/scheduler, readOnly: true}
      volumes:
        - {name: scheduler, configMap: {name: gpuslice-scheduler}}
        - {name: metrics, configMap: {name: gpuslice-metrics}}
        - {name: tmp, emptyDir: {medium: Memory}}
        {{- if $hasPools }}
        - {name: autoscaling, configMap: {name: gpuslice-autoscaling}}
        {{- end }}
{{- if gt (int .Values.scheduler.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "gpuslice.metadata" (list . "gpuslice-scheduler") }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: gpuslice-extender}
{{- end }}
