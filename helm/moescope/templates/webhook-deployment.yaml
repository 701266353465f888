{{- if .Values.webhook.enabled }}
{{- $name := print (include "moescope.name" .) "-webhook" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "moescope.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  selector:
    matchLabels:
      {{- include "moescope.selector" . | nindent 6 }}
      app.kubernetes.io/component: webhook
  template:
    metadata:
      labels:
        {{- include "moescope.labels" . | nindent 8 }}
        app.kubernetes.io/component: webhook
    spec:
      {{- if include "moescope.provisions" . }}
      serviceAccountName: {{ $name }}
      {{- else }}
      automountServiceAccountToken: false
      {{- end }}
      {{- with .Values.webhook.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.webhook.nodeSelector }}
      tolerations: {{ toJson .Values.webhook.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "moescope.selector" . | nindent 14 }}
      containers:
        - name: webhook
          {{- include "moescope.container" . | nindent 10 }}
          command: {{ include "moescope.stoppable" . }}
          args:
            - python
            - -m
            - moescope.kube.webhook
            - {{ print "--host=" .Values.sidecar.host | quote }}
            - --port={{ .Values.webhook.port }}
            - --certificates=/etc/moescope-tls
            - {{ print "--options=" (include "moescope.options" .) | quote }}
            {{- if include "moescope.provisions" . }}
            - {{ print "--provision=" (include "moescope.provision" .) | quote }}
            - --account=/var/run/secrets/kubernetes.io/serviceaccount
            {{- end }}
          ports:
            - {name: https, containerPort: {{ .Values.webhook.port }}}
          readinessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 5
            # On a busy node, a slow webhook still injects, and an unready one does not.
            timeoutSeconds: 10
          lifecycle:
            # The API server keeps calling for a moment after the pod has been told to stop.
            preStop: {exec: {command: [sleep, "5"]}}
          resources: {{ toJson .Values.webhook.resources }}
          volumeMounts:
            - {name: tls, mountPath: /etc/moescope-tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ .Values.webhook.existingSecret | default $name | quote }}}
{{- end }}
