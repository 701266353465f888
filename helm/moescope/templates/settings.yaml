{{- $_ := include "moescope.image" . }}
{{- $files := dict }}
{{- range $name, $variant := merge (dict "default" dict) .Values.variants }}
  {{- $settings := mergeOverwrite (deepCopy $.Values.settings) ($variant.settings | default dict | deepCopy) }}
  {{- with $variant.baseline | default $.Values.baseline }}
    {{- $file := printf "%s.baseline.json" ($variant.baseline | empty | ternary "default" $name) }}
    {{- if not (hasKey (fromJson .) "logical_count") }}
      {{- fail (printf "the %s baseline is not the text of a file from `moescope baseline export`; pass one with --set-file" $name) }}
    {{- end }}
    {{- $_ := set $files $file . }}
    {{- $_ := set $settings "baseline" (print "/etc/moescope/" $file) }}
  {{- end }}
  {{- with $variant.bias | default $.Values.bias }}
    {{- $file := printf "%s.bias.json" ($variant.bias | empty | ternary "default" $name) }}
    {{- if hasKey (fromJson .) "Error" }}
      {{- fail (printf "the %s bias is not the text of a file from `rebalance --save-bias`; pass one with --set-file" $name) }}
    {{- end }}
    {{- $_ := set $files $file . }}
    {{- $_ := mergeOverwrite $settings (dict "controller" (dict "bias_file" (print "/etc/moescope/" $file))) }}
  {{- end }}
  {{- $_ := set $files (print $name ".yaml") (toYaml $settings) }}
{{- end }}
{{- range include "moescope.namespaces" . | fromJsonArray }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "moescope.name" $ }}-settings
  namespace: {{ quote . }}
  labels: {{- include "moescope.labels" $ | nindent 4 }}
data: {{- toYaml $files | nindent 2 }}
{{- end }}
