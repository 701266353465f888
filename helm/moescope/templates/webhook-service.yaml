{{- if .Values.webhook.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "moescope.name" . }}-webhook
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "moescope.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "moescope.selector" . | nindent 4 }}
    app.kubernetes.io/component: webhook
  ports:
    - {name: https, port: 443, targetPort: https}
{{- end }}
