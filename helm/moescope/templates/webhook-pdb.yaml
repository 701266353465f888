{{- if and .Values.webhook.enabled .Values.webhook.disruptionBudget }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "moescope.name" . }}-webhook
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "moescope.labels" . | nindent 4 }}
spec:
  # Neither a single replica nor a broken one keeps a node from draining.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "moescope.selector" . | nindent 6 }}
      app.kubernetes.io/component: webhook
{{- end }}
