{{- /* The CRD is a template, since Helm never upgrades what is in crds/. Agents rewrite its objects. */ -}}
{{- $files := list "crd" "access" "rbac" "moves" "spare" }}
{{- /* Without its policy, the right to create placeholders would be as good as the agent's privilege. */ -}}
{{- if include "gpuslice.hasPolicies" . }}{{ $files = concat $files (list "policy" "placeholders") }}{{ end }}
{{- if and (include "gpuslice.hasPolicies" .) (dig "warnings" true .Values.AsMap) }}{{ $files = append $files "warnings" }}{{ end }}
{{- $aliases := include "gpuslice.aliases" . | fromJson | keys | sortAlpha }}
{{- $neverDeletes := not (and (dig "preemption" true .Values.AsMap) (dig "reclaimPastBudgetsAfterSeconds" 1 .Values.AsMap)) }}
{{- range $files }}
{{- range include "gpuslice.base" (list $ .) | fromJsonArray }}
{{- range dig "spec" "variables" list . }}
{{- if and (eq .name "aliases") $aliases }}{{ $_ := set . "expression" (toJson $aliases) }}{{ end }}
{{- if eq .name "takenOver" }}{{ $_ := set . "expression" (include "gpuslice.takenOverPattern" $ | squote) }}{{ end }}
{{- end }}
{{- if and $neverDeletes (eq .kind "ClusterRole") (eq .metadata.name "gpuslice-extender") }}
{{- $rules := list }}
{{- range .rules }}{{ if not (has "delete" .verbs) }}{{ $rules = append $rules . }}{{ end }}{{ end }}
{{- $_ := set . "rules" $rules }}
{{- end }}
---
{{ toYaml . }}
{{- end }}
{{- end }}
{{- if semverCompare ">=1.34.0-0" .Capabilities.KubeVersion.Version }}
---
{{ .Files.Get "files/deviceclass.yaml" }}
{{- end }}
