{{/* `moescope inject --release` builds the same prefix. */}}
{{- define "moescope.name" -}}
{{ contains "moescope" .Release.Name | ternary .Release.Name (print .Release.Name "-moescope") }}
{{- end }}

{{- define "moescope.selector" -}}
app.kubernetes.io/name: moescope
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "moescope.labels" -}}
{{ include "moescope.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{- define "moescope.image" -}}
{{ required "set image.repository: no image is published, and docs/kubernetes.md shows how to build one" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* Every namespace that gets the settings and the token, as a JSON array. */}}
{{- define "moescope.namespaces" -}}
{{ prepend .Values.namespaces .Release.Namespace | uniq | toJson }}
{{- end }}

{{- define "moescope.tokenSecret" -}}
{{ .Values.token.existingSecret | default (print (include "moescope.name" .) "-token") }}
{{- end }}

{{/* "true" if the Prometheus operator's resources are rendered, else empty. */}}
{{- define "moescope.operator" -}}
{{- $wanted := toString .Values.prometheus.operator }}
{{- if or (eq $wanted "true") (and (eq $wanted "auto") (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor")) }}true{{ end }}
{{- end }}

{{/* "true" on OpenShift, else empty. */}}
{{- define "moescope.openshift" -}}
{{- $wanted := toString .Values.openshift }}
{{- if or (eq $wanted "true") (and (ne $wanted "false") (.Capabilities.APIVersions.Has "security.openshift.io/v1")) }}true{{ end }}
{{- end }}

{{/* "true" if the agent's port is taken out of Istio's mesh, else empty. */}}
{{- define "moescope.istio" -}}
{{- $wanted := toString .Values.istio }}
{{- if or (eq $wanted "true") (and (ne $wanted "false") (.Capabilities.APIVersions.Has "security.istio.io/v1beta1")) }}true{{ end }}
{{- end }}

{{/* The user of moescope's containers. It is empty where the cluster chooses one. */}}
{{- define "moescope.user" -}}
{{- with .Values.sidecar.user }}
  {{- if not (and (include "moescope.openshift" $) (eq (int .) 65532)) }}{{ int . }}{{ end }}
{{- end }}
{{- end }}

{{/* Where the monitors and rules go, as a JSON array. On OpenShift each sees only its own namespace. */}}
{{- define "moescope.monitorNamespaces" -}}
{{ include "moescope.openshift" . | empty | ternary (list .Release.Namespace | toJson) (include "moescope.namespaces" .) }}
{{- end }}

{{/* Takes the root and a pattern. Without this, a checkout that lacks the links would install no alerts, and succeed. */}}
{{- define "moescope.needsFiles" -}}
{{- if not ((first .).Files.Glob (last .)) }}
  {{- fail (printf "the chart has no %s: its folder `%s` must be a symbolic link; clone with `git clone -c core.symlinks=true`" (last .) (dir (last .))) }}
{{- end }}
{{- end }}

{{/* As STOPPABLE in moescope.kube.sidecar: a shell takes SIGTERM while Python still starts. */}}
{{- define "moescope.stoppable" -}}
[sh, -c, "trap 'kill $! 2>/dev/null; wait; exit 0' TERM INT; \"$@\" & wait $!", sh]
{{- end }}

{{/* A Prometheus ignores monitors and rules that lack the labels it selects on. */}}
{{- define "moescope.prometheusLabels" -}}
{{- $labels := deepCopy .Values.prometheus.labels }}
{{- if and (not $labels) (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/Prometheus") }}
  {{- range (lookup "monitoring.coreos.com/v1" "Prometheus" "" "").items }}
    {{- $labels = merge $labels (dig "spec" "podMonitorSelector" "matchLabels" dict .) (dig "spec" "ruleSelector" "matchLabels" dict .) }}
  {{- end }}
{{- end }}
{{- $labels | default (dict "release" "kube-prometheus-stack") | toYaml }}
{{- end }}

{{- define "moescope.monitorLabels" -}}
{{ merge (include "moescope.prometheusLabels" . | fromYaml) (include "moescope.labels" . | fromYaml) | toYaml }}
{{- end }}

{{/* What the webhook's and the demo's containers share. */}}
{{- define "moescope.container" -}}
image: {{ include "moescope.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
  {{- with include "moescope.user" . }}
  runAsUser: {{ . }}
  {{- end }}
{{- end }}

{{/* The fields of moescope.kube.sidecar.Options. The fallback outlives an uninstall, so it only describes how to judge. */}}
{{- define "moescope.options" -}}
{{- $secrets := list }}
{{- range .Values.imagePullSecrets }}{{ $secrets = append $secrets .name }}{{ end }}
{{- dict
  "image" (include "moescope.image" .)
  "pull_policy" .Values.image.pullPolicy
  "pull_secrets" $secrets
  "config_map" (print (include "moescope.name" .) "-settings")
  "token_secret" (include "moescope.tokenSecret" .)
  "token_key" .Values.token.key
  "fallback" (omit .Values.settings "auto" "controller")
  "steering" .Values.steering
  "gpu" .Values.gpu.visibility
  "scrape_annotations" (not (include "moescope.operator" .))
  "host" .Values.sidecar.host
  "port" (int .Values.sidecar.port)
  "user" (include "moescope.user" . | empty | ternary nil (int .Values.sidecar.user))
  "peers_service" (include "moescope.peers" . | empty | ternary nil (print (include "moescope.name" .) "-peers"))
  "istio" (not (empty (include "moescope.istio" .)))
  "state_volume" .Values.sidecar.stateVolume
  "files_volume" .Values.sidecar.filesVolume
  "cpu" (toString .Values.sidecar.cpu)
  "memory" .Values.sidecar.memory
  "exchange_size" .Values.sidecar.exchangeSize
  | toJson }}
{{- end }}
