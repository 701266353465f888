{{- if and .Values.token.generate (not .Values.token.existingSecret) }}
{{- $name := include "moescope.tokenSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $token := get $kept .Values.token.key | default (randAlphaNum 43 | b64enc) }}
{{- range include "moescope.namespaces" . | fromJsonArray }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ quote . }}
  labels: {{- include "moescope.labels" $ | nindent 4 }}
data:
  {{ quote $.Values.token.key }}: {{ quote $token }}
{{- end }}
{{- end }}
