image: {digest: "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"}
imagePullSecrets: [{name: registry}]
namespaces: [inference]
settings:
  conditions: {device_elbi: 0.6, device_elbi_action: 0.5, baseline_tokens: 20000000}
  check: {interval_seconds: 600, reference: /etc/moescope-files/reference.npz}
baseline: '{"logical_count": [[4000, 3000, 2000, 1000]]}'
variants:
  strict: {settings: {profile: fixed}}
gpu: {visibility: env}
istio: true
sidecar:
  cpu: 1
  port: 9700
  stateVolume: {persistentVolumeClaim: {claimName: moescope}}
  filesVolume: {configMap: {name: checks}}
webhook:
  priorityClassName: system-cluster-critical
  namespaceSelector: {matchLabels: {team: inference}}
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
prometheus:
  labels: {release: monitoring}
  experts: {pods: labelled}
  rules: {disabled: [MoePodNotInjected], labels: {service: inference}}
dashboards: {namespace: inference, annotations: {grafana_folder: MoE}}
networkPolicy: {enabled: true}
demo: {enabled: true}
