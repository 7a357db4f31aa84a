{{/* What base/policy.yaml does, for a cluster that has no admission policies. */}}
{{- define "gpuslice.guards" -}}
- name: allocations.gpuslice.io
  rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [CREATE, UPDATE], scope: "*"}
  matchConditions:
    - name: changes-the-allocation
      expression: >-
        object.metadata.?annotations[?'gpuslice.io/allocation'] !=
        (oldObject == null ? optional.none() : oldObject.metadata.?annotations[?'gpuslice.io/allocation'])
    - name: is-not-a-resize
      expression: >-
        request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice-extender' || oldObject == null ||
        ![object, oldObject].all(pod, pod.metadata.?annotations[?'gpuslice.io/allocation'].hasValue())
  {{- include "gpuslice.guard" . | nindent 2 }}
- name: hami-records.gpuslice.io
  rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [CREATE, UPDATE], scope: "*"}
  matchConditions:
    - name: changes-the-record-without-the-right-to-bind
      expression: >-
        has(object.spec.nodeName) &&
        ['hami.io/vgpu-devices-allocated', 'hami.io/amd-devices-allocated'].exists(key,
        object.metadata.?annotations[?key] !=
        (oldObject == null ? optional.none() : oldObject.metadata.?annotations[?key])) &&
        !authorizer.group('').resource('pods').subresource('binding').namespace(request.namespace).check('create').allowed()
  {{- include "gpuslice.guard" . | nindent 2 }}
{{- $ofKueue := list }}
{{- range (include "gpuslice.base" (list . "policy") | fromJsonArray | first).spec.validations }}
{{- if hasPrefix "Kueue" .message }}{{ $ofKueue = append $ofKueue (printf "!(%s)" .expression) }}{{ end }}
{{- end }}
- name: queued-pods.gpuslice.io
  rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [CREATE, UPDATE], scope: "*"}
  matchConditions:
    - name: escapes-its-charge
      expression: {{ join " || " $ofKueue | toJson }}
  {{- include "gpuslice.guard" . | replace "/guard" "/guard-queued" | nindent 2 }}
- name: gpunodes.gpuslice.io
  rules:
    - {apiGroups: [gpuslice.io], apiVersions: ["*"], resources: [gpunodes], operations: [CREATE, UPDATE], scope: "*"}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:gpuslice-agent'
  {{- include "gpuslice.guard" . | nindent 2 }}
{{- end -}}

{{- define "gpuslice.guard" -}}
admissionReviewVersions: [v1]
sideEffects: None
failurePolicy: Fail
# A later webhook could add the annotation.
reinvocationPolicy: IfNeeded
timeoutSeconds: 5
clientConfig:
  service: {name: gpuslice-webhook, namespace: {{ quote .Release.Namespace }}, path: /guard}
{{- end -}}
