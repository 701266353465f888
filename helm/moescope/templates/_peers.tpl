{{/* "true" if pods find their peers through the chart's Service, else empty. */}}
{{- define "moescope.peers" -}}
{{ if and (ne (toString .Values.peers) "false") (not .Values.settings.peers) }}true{{ end }}
{{- end }}

{{- define "moescope.peersService" -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "moescope.name" . }}-peers
  labels: {{- include "moescope.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A pod that is loading or draining is a peer too.
  publishNotReadyAddresses: true
  selector: {moescope.io/peer: "true"}
  ports:
    - {name: http-moescope, port: {{ int .Values.sidecar.port }}}
{{- end }}

{{/* "true" if the webhook creates the Service and a token in namespaces that lack them, else empty. */}}
{{- define "moescope.provisions" -}}
{{ if and .Values.webhook.enabled .Values.webhook.provision (include "moescope.peers" .) }}true{{ end }}
{{- end }}

{{- define "moescope.role" -}}
{{ include "moescope.name" . }}-webhook-{{ .Release.Namespace }}
{{- end }}

{{/* The arguments of moescope.kube.provision.Provisioner. */}}
{{- define "moescope.provision" -}}
{{- $objects := list (include "moescope.peersService" . | fromYaml) }}
{{- if and .Values.token.generate (not .Values.token.existingSecret) }}
  {{- $metadata := dict "name" (include "moescope.tokenSecret" .) "labels" (include "moescope.labels" . | fromYaml) }}
  {{- $objects = append $objects (dict "apiVersion" "v1" "kind" "Secret" "metadata" $metadata "data" (dict .Values.token.key "")) }}
{{- end }}
{{- range $objects }}
  {{- /* With these, Helm takes the object over when its namespace is added to `namespaces`. */}}
  {{- $_ := set .metadata "annotations" (dict "meta.helm.sh/release-name" $.Release.Name "meta.helm.sh/release-namespace" $.Release.Namespace) }}
{{- end }}
{{- dict "objects" $objects "owner" (include "moescope.role" .) | toJson }}
{{- end }}
