{{- if .Values.webhook.enabled }}
{{- $name := print (include "moescope.name" .) "-webhook" }}
{{- $authority := b64enc .Values.webhook.caBundle }}
{{- if not .Values.webhook.existingSecret }}
{{- /* The Secret is here because a certificate made in one template cannot be read in another. */}}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $data }}
  {{- $hosts := list (printf "%s.%s.svc" $name .Release.Namespace) }}
  {{- $addresses := list }}
  {{- with (urlParse .Values.webhook.url).hostname }}
    {{- if regexMatch "^[0-9.]+$|:" . }}{{ $addresses = list . }}{{ else }}{{ $hosts = append $hosts . }}{{ end }}
  {{- end }}
  {{- $ca := genCA "moescope-ca" 3650 }}
  {{- $certificate := genSignedCert "moescope-webhook" $addresses $hosts 3650 $ca }}
  {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $certificate.Cert) "tls.key" (b64enc $certificate.Key) }}
{{- end }}
{{- $authority = get $data "ca.crt" }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "moescope.labels" . | nindent 4 }}
data: {{- toYaml $data | nindent 2 }}
{{- else if not (or $authority .Values.webhook.annotations) }}
{{- fail "webhook.existingSecret needs webhook.caBundle, or webhook.annotations that have cert-manager fill it in" }}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- /* Webhooks run in the order of these names, and Istio's must see the ports that ours excludes. */}}
  name: {{ if include "moescope.istio" . }}0-{{ end }}{{ $name }}-{{ .Release.Namespace }}
  labels: {{- include "moescope.labels" . | nindent 4 }}
  {{- with .Values.webhook.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
webhooks:
  - name: inject.moescope.io
    admissionReviewVersions: [v1]
    sideEffects: {{ include "moescope.provisions" . | empty | ternary "None" "NoneOnDryRun" }}
    # A model without its monitor is better than no model.
    failurePolicy: Ignore
    timeoutSeconds: {{ .Values.webhook.timeoutSeconds }}
    objectSelector:
      matchLabels: {moescope.io/inject: "true"}
    {{- with .Values.webhook.namespaceSelector }}
    namespaceSelector: {{- toYaml . | nindent 6 }}
    {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
    clientConfig:
      {{- with $authority }}
      caBundle: {{ . }}
      {{- end }}
      {{- if .Values.webhook.url }}
      url: {{ quote .Values.webhook.url }}
      {{- else }}
      service: {name: {{ $name }}, namespace: {{ quote .Release.Namespace }}, path: /inject}
      {{- end }}
{{- end }}
