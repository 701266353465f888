{{- if include "moescope.peers" . }}
{{- range include "moescope.namespaces" . | fromJsonArray }}
---
{{ merge (dict "metadata" (dict "namespace" .)) (include "moescope.peersService" $ | fromYaml) | toYaml }}
{{- end }}
{{- end }}
