{{- define "moescope.podMonitor" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "moescope.name" .root }}{{ .suffix }}
  namespace: {{ quote .namespace }}
  labels: {{- include "moescope.monitorLabels" .root | nindent 4 }}
spec:
  {{- if not (include "moescope.openshift" .root) }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchLabels:
      moescope.io/inject: "true"
      {{- if .labelled }}
      moescope.io/experts: "true"
      {{- end }}
{{- end }}

{{- define "moescope.relabelings" }}
        {{- /* The operator also scrapes Pending pods, such as one whose init container downloads the model. */}}
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_phase], regex: Running}
        - {action: replace, targetLabel: job, replacement: {{ .job }}}
        {{- /* A later rule replaces an earlier one's value, so the first label that a pod has wins. */}}
        {{- range $target, $sources := .podLabels }}
        {{- range reverse $sources }}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_{{ regexReplaceAll "\\W" . "_" }}], regex: "(.+)", targetLabel: {{ $target }}}
        {{- end }}
        {{- end }}
{{- end }}

{{- if include "moescope.operator" . }}
{{- $prometheus := .Values.prometheus }}
{{- range include "moescope.monitorNamespaces" . | fromJsonArray }}
{{- include "moescope.podMonitor" (dict "root" $ "namespace" . "suffix" "") }}
  sampleLimit: {{ int $prometheus.sampleLimit }}
  podMetricsEndpoints:
    - port: moescope
      path: /metrics
      interval: {{ $prometheus.interval }}
      relabelings:
        {{- include "moescope.relabelings" (dict "job" "moescope" "podLabels" $prometheus.podLabels) }}
    # A labelled pod without a sidecar becomes one target that is down, which is what MoePodNotInjected looks for.
    # This needs neither the webhook, whose absence is the usual cause, nor kube-state-metrics.
    - interval: 60s
      relabelings:
        - {action: drop, sourceLabels: [__meta_kubernetes_pod_annotationpresent_moescope_io_injected], regex: "true"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", targetLabel: __address__, replacement: "$1:{{ $.Values.sidecar.port }}"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[$1]:{{ $.Values.sidecar.port }}"}
        {{- include "moescope.relabelings" (dict "job" "moescope-uninjected" "podLabels" $prometheus.podLabels) }}
        - {action: labeldrop, regex: container}

{{- if ne $prometheus.experts.pods "none" }}
{{- include "moescope.podMonitor" (dict "root" $ "namespace" . "suffix" "-experts" "labelled" (eq $prometheus.experts.pods "labelled")) }}
  sampleLimit: {{ int $prometheus.experts.sampleLimit }}
  podMetricsEndpoints:
    - port: moescope
      path: /metrics/experts
      interval: {{ $prometheus.experts.interval }}
      relabelings:
        {{- include "moescope.relabelings" (dict "job" "moescope-experts" "podLabels" $prometheus.podLabels) }}
{{- end }}
{{- end }}
{{- end }}
