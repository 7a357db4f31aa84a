{{- /* Without the policy, the right to create pods here would be as good as the agent's privilege. */ -}}
{{- if include "gpuslice.hasPolicies" . }}
{{- range include "gpuslice.base" (list $ "placeholders") | fromJsonArray }}
---
{{ toYaml . }}
{{- end }}
{{- end }}
