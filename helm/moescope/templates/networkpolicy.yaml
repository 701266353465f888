{{- if .Values.networkPolicy.enabled }}
{{- $port := int .Values.sidecar.port }}
{{- $scrapers := include "moescope.openshift" . | empty | ternary .Release.Namespace "openshift-user-workload-monitoring" }}
{{- $default := dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" $scrapers)) }}
{{- $peers := dict "podSelector" (dict "matchLabels" (dict "moescope.io/inject" "true")) }}
{{- range include "moescope.namespaces" . | fromJsonArray }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "moescope.name" $ }}
  namespace: {{ quote . }}
  labels: {{- include "moescope.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {moescope.io/inject: "true"}
  policyTypes: [Ingress]
  ingress:
    - from: {{ append ($.Values.networkPolicy.from | default (list $default)) $peers | toJson }}
      ports:
        - {protocol: TCP, port: {{ $port }}}
    {{- if $.Values.networkPolicy.keepOtherPortsOpen }}
    - ports:
        - {protocol: TCP, port: 1, endPort: {{ sub $port 1 }}}
        - {protocol: TCP, port: {{ add1 $port }}, endPort: 65535}
        - {protocol: UDP}
        - {protocol: SCTP}
    {{- end }}
{{- end }}
{{- end }}
