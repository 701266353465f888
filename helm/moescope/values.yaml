image:
  # Required. No image is published; docs/kubernetes.md has the commands to build and push one.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  # As in sha256:0f3c..., to pin the image.
  digest: ""
  pullPolicy: IfNotPresent
# As in [{name: registry}]. They are added to injected pods too, and must exist in those pods' namespaces.
imagePullSecrets: []

# The namespaces, besides the release's own, that get a copy of the settings and the token. Labelled pods elsewhere are
# monitored too, with the thresholds in force when they were created, but get no reloads, pinned baseline or automation.
namespaces: []

# The agent's settings (docs/reference/settings.md). Running pods take up a change within two minutes.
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

# A new pod takes the reference check, the baseline and the fleet's settings from healthy pods of its model and namespace.
# It finds them through a headless Service, unless `settings.peers` names others.
peers: true

gpu:
  # Who reads the GPUs through NVML.
  #   engine: a small process in the engine's container, which needs no privilege.
  #   env:    the sidecar, through NVIDIA_VISIBLE_DEVICES=all. Where a cluster forbids that, the pod may not start.
  #   claim:  the sidecar, which shares the engine's Dynamic Resource Allocation claims.
  #   none:   nobody, so there are no moe_gpu_* series and no GPU alerts.
  visibility: engine

# true: the cluster chooses user ids, and each of `namespaces` gets its own monitors and rules. auto: true on OpenShift.
openshift: auto
# true: the agent's port is taken out of the mesh, so that Prometheus reaches it. auto: true if Istio is installed.
istio: auto

sidecar:
  # "[::]" in an IPv6 cluster.
  host: 0.0.0.0
  port: 9663
  # null lets the cluster choose, as this default does on OpenShift.
  user: 65532
  # Both request and limit, so that a Guaranteed pod stays Guaranteed.
  cpu: 250m
  memory: 384Mi
  # The most that the exchange folder holds. What the ranks write counts towards the engine's memory.
  exchangeSize: 256Mi
  # A volume source for baselines, reference checks, snapshots and the journal, which by default end with the pod.
  # As in {persistentVolumeClaim: {claimName: moescope}}. A pod waits for a claim that its namespace lacks.
  stateVolume: {}
  # A volume source for /etc/moescope-files, such as {configMap: {name: checks}} with a file for `check.reference`.
  filesVolume: {}

webhook:
  # Without it, use `moescope inject`.
  enabled: true
  replicas: 2
  # The control plane of a private GKE cluster reaches only ports 443 and 10250. On EKS Fargate, choose another.
  port: 10250
  # Lets it create the peers' Service and a random token in a namespace outside `namespaces` that gets a labelled pod.
  # Its role covers only objects of those two names.
  provision: true
  priorityClassName: ""
  # Lets a drain evict one replica at a time.
  disruptionBudget: true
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
    # Added to every alert, for routing.
    labels: {}
    # The URL of alerts/runbooks in your copy of the repository. Without one, each alert carries its runbook's text, and
    # links to the page of Prometheus that shows it.
    runbookBase: ""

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
  # Who may, besides the agents of the same namespace. By default, the pods of the release's namespace.
  from: []
  # A policy isolates every port of the pods that it selects, so this one allows the others, and the model stays
  # reachable. Set it to false where your own policies already cover those pods, or it would widen them.
  keepOtherPortsOpen: true

# A Deployment that replays a real trace, to try the dashboards and alerts without a GPU.
demo:
  enabled: false
