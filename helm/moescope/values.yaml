image:
  # Required. No image is published; docs/kubernetes.md has the commands to build and push one.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# As in [{name: registry}]. They are added to injected pods too, and must exist in those pods' namespaces.
imagePullSecrets: []

# The namespaces, besides the release's own, that get a copy of the settings and the token. Labelled pods elsewhere are
# monitored too, with the thresholds in force when they were created, but get no reloads, token, baseline or automation.
namespaces: []

# The agent's settings (docs/settings.md). Running pods take up a change within about a minute.
# On the command line a fraction needs --set-json, since --set reads it as text.
# They become a ConfigMap, so `check.api_key` is refused; docs/kubernetes.md shows how to pass that from a Secret.
settings: {}
#  profile: adaptive
#  conditions: {device_elbi: 0.6}
#  controller: {tau: 1.2}

# The text of a file from `moescope baseline export`, to pin in every pod: --set-file baseline=baseline.json
baseline: ""

# The text of a file from `rebalance --save-bias`, to keep in force: --set-file bias=bias.json
bias: ""

# Settings, baseline and bias for one model, laid over the three above in pods annotated moescope.io/variant: NAME.
variants: {}
#  deepseek: {settings: {profile: fixed}}

# Lets `rebalance` and the controller change the router. It applies to pods created afterwards.
steering: false

# The bearer token for writes from outside the pod. With neither option, writes work only through `kubectl exec`.
token:
  # Makes a random one, which upgrades keep.
  generate: true
  # Or a Secret of your own, in each pod's namespace.
  existingSecret: ""
  key: token

gpu:
  # How the sidecar sees GPUs without requesting one.
  #   none:  it does not, and there are no moe_gpu_* series.
  #   env:   NVIDIA_VISIBLE_DEVICES=all. Where a cluster forbids that, the pod may not start: try one pod first.
  #   claim: it shares the engine's Dynamic Resource Allocation claims.
  visibility: none

sidecar:
  # "[::]" in an IPv6 cluster.
  host: 0.0.0.0
  port: 9663
  # null lets OpenShift choose.
  user: 65532
  # Both request and limit, so that a Guaranteed pod stays Guaranteed.
  cpu: 250m
  memory: 384Mi
  # The most that the exchange folder holds. What the ranks write counts towards the engine's memory.
  exchangeSize: 256Mi

webhook:
  # Without it, use `moescope inject`.
  enabled: true
  replicas: 2
  port: 9443
  timeoutSeconds: 5
  # Which namespaces' labelled pods are injected. Two releases need selectors that do not overlap.
  namespaceSelector: {}
  # For a webhook that runs outside the cluster: https://HOST:PORT/inject
  url: ""
  # Your own certificate, for tools that render without a cluster, such as Argo CD. By default the chart makes one.
  existingSecret: ""
  # The PEM text of its authority. Leave it empty if an annotation has cert-manager fill it in.
  caBundle: ""
  annotations: {}
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {cpu: 500m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []

prometheus:
  # true: PodMonitors and a PrometheusRule. false: prometheus.io annotations. auto: true if the CRDs are installed.
  operator: auto
  # The labels that Prometheus selects monitors and rules by. By default they are read from the cluster's Prometheus
  # objects, or else are {release: kube-prometheus-stack}.
  labels: {}
  # The labels `revision` and `team` of a pod's series and alerts. Each takes the first of these that the pod has.
  podLabels:
    revision:
      - leaderworkerset.sigs.k8s.io/template-revision-hash
      - rollouts-pod-template-hash
      - pod-template-hash
      - controller-revision-hash
    team: [team]
  interval: 15s
  sampleLimit: 5000
  experts:
    # all, none, or labelled: only pods with moescope.io/experts: "true". A pod has layers x experts of these series.
    pods: all
    interval: 60s
    sampleLimit: 50000
  rules:
    enabled: true
    # Names of alerts to leave out.
    disabled: []
    # Where the alerts' links point: the URL of alerts/runbooks in your copy of the repository.
    runbookBase: alerts/runbooks

# ConfigMaps for Grafana's dashboard sidecar.
dashboards:
  enabled: true
  # By default, the release's.
  namespace: ""
  labels: {grafana_dashboard: "1"}
  annotations: {}

# Limits who reaches the agent's port, in the release's namespace and `namespaces`.
networkPolicy:
  enabled: false
  # NetworkPolicy peers. By default, the pods of the release's namespace.
  from: []
  # A policy isolates every port of the pods that it selects, so this one allows the others, and the model stays
  # reachable. Set it to false where your own policies already cover those pods, or it would widen them.
  keepOtherPortsOpen: true

# A Deployment that replays a real trace, to try the dashboards and alerts without a GPU.
demo:
  enabled: false
