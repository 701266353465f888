{{- if include "moescope.provisions" . }}
{{- $account := print (include "moescope.name" .) "-webhook" }}
{{- $role := include "moescope.role" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "moescope.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- include "moescope.labels" . | nindent 4 }}
rules:
  {{- range (include "moescope.provision" . | fromJson).objects }}
  - {apiGroups: [""], resources: [{{ lower .kind }}s], resourceNames: [{{ .metadata.name }}], verbs: [get, create, patch]}
  {{- end }}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [{{ $role }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{- include "moescope.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
