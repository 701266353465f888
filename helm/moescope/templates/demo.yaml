{{- if .Values.demo.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "moescope.name" . }}-demo
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "moescope.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "moescope.selector" . | nindent 6 }}
      app.kubernetes.io/component: demo
  template:
    metadata:
      labels:
        {{- include "moescope.labels" . | nindent 8 }}
        app.kubernetes.io/component: demo
        moescope.io/inject: "true"
        moescope.io/experts: "true"
      annotations:
        # It has its own agent, so the webhook and MoePodNotInjected must pass it by.
        moescope.io/injected: demo
        {{- if not (include "moescope.operator" .) }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ quote .Values.sidecar.port }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: moescope
          {{- include "moescope.container" . | nindent 10 }}
          command: {{ include "moescope.stoppable" . }}
          args: [moescope, demo, --dir, /dev/shm/moescope, --listen, "{{ .Values.sidecar.host }}:{{ .Values.sidecar.port }}"]
          ports:
            - {name: moescope, containerPort: {{ .Values.sidecar.port }}}
          readinessProbe:
            httpGet: {path: /healthz, port: moescope}
          resources:
            requests: &resources {cpu: {{ quote .Values.sidecar.cpu }}, memory: {{ .Values.sidecar.memory }}}
            limits: *resources
{{- end }}
