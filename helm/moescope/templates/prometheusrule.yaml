{{- if and (include "moescope.operator" .) .Values.prometheus.rules.enabled }}
{{- $groups := list }}
{{- $unknown := .Values.prometheus.rules.disabled }}
{{- $runbooks := trimSuffix "/" .Values.prometheus.rules.runbookBase }}
{{- range $path, $_ := .Files.Glob "rules/*.yaml" }}
  {{- range $group := ($.Files.Get $path | replace "runbook_url: alerts/runbooks" (print "runbook_url: " $runbooks) | fromYaml).groups }}
    {{- $rules := list }}
    {{- range $group.rules }}
      {{- $unknown = without $unknown .alert }}
      {{- if not (has .alert $.Values.prometheus.rules.disabled) }}{{ $rules = append $rules . }}{{ end }}
    {{- end }}
    {{- if $rules }}{{ $groups = append $groups (set $group "rules" $rules) }}{{ end }}
  {{- end }}
{{- end }}
{{- with $unknown }}{{ fail (printf "prometheus.rules.disabled names no such alert: %s" (join ", " .)) }}{{ end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "moescope.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "moescope.monitorLabels" . | nindent 4 }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
