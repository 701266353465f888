{{- if and (include "moescope.operator" .) .Values.prometheus.rules.enabled }}
{{- $values := .Values.prometheus.rules }}
{{- $groups := list }}
{{- $unknown := $values.disabled }}
{{- $disabled := eq .Values.gpu.visibility "none" | ternary (append $values.disabled "MoeGpuMetricsMissing") $values.disabled }}
{{- include "moescope.needsFiles" (list . "rules/*.yaml") }}
{{- include "moescope.needsFiles" (list . "runbooks/*.md") }}
{{- range $path, $_ := .Files.Glob "rules/*.yaml" }}
  {{- range $group := ($.Files.Get $path | fromYaml).groups }}
    {{- $rules := list }}
    {{- range $group.rules }}
      {{- if .alert }}
        {{- $unknown = without $unknown .alert }}
        {{- $_ := set . "labels" (merge .labels ($values.labels | default dict)) }}
        {{- if not (has $values.runbookBase (list "" "alerts/runbooks")) }}
          {{- $_ := set .annotations "runbook_url" (printf "%s/%s.md" (trimSuffix "/" $values.runbookBase) .alert) }}
        {{- else }}
          {{- /* Prometheus reads annotations as templates, and shows them on its page of alerts. */}}
          {{- $_ := set .annotations "runbook" ($.Files.Get (printf "runbooks/%s.md" .alert) | replace "{{" `{{ "{{" }}`) }}
          {{- $_ := set .annotations "runbook_url" (print "{{ $externalURL }}/alerts?search=" .alert) }}
        {{- end }}
      {{- end }}
      {{- if not (has .alert $disabled) }}{{ $rules = append $rules . }}{{ end }}
    {{- end }}
    {{- if $rules }}{{ $groups = append $groups (set $group "rules" $rules) }}{{ end }}
  {{- end }}
{{- end }}
{{- with $unknown }}{{ fail (printf "prometheus.rules.disabled names no such alert: %s" (join ", " .)) }}{{ end }}
{{- range include "moescope.monitorNamespaces" . | fromJsonArray }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "moescope.name" $ }}
  namespace: {{ quote . }}
  labels: {{- include "moescope.monitorLabels" $ | nindent 4 }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- end }}
