{{- if .Values.dashboards.enabled }}
{{- include "moescope.needsFiles" (list . "dashboards/*.json") }}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "moescope.name" $ }}-dashboard-{{ base $path | trimSuffix ".json" | replace "_" "-" }}
  namespace: {{ $.Values.dashboards.namespace | default $.Release.Namespace | quote }}
  labels:
    {{- include "moescope.labels" $ | nindent 4 }}
    {{- range $key, $value := $.Values.dashboards.labels }}
    {{ $key }}: {{ quote $value }}
    {{- end }}
  {{- with $.Values.dashboards.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{- /* Grafana's sidecar writes every chart's files into one folder. */}}
  moescope-{{ base $path | trimPrefix "moescope-" }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
