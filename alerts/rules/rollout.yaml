# Written by `python -m alerts` from alerts/rollout.py.
groups:
- name: moescope-rollout
  rules:
  - record: revision:moe_rollout:started
    expr: |-
      (last_over_time(revision:moe_rollout:started[2m]) and group by (namespace, model, team, revision) (moe_ranks > 0))
      or group by (namespace, model, team, revision) (moe_ranks > 0) * time()
  - record: revision:moe_rollout:new
    expr: |-
      revision:moe_rollout:started == on (namespace, model, team) group_left () max by (namespace, model, team) (revision:moe_rollout:started)
      and revision:moe_rollout:started > time() - 21600
  - record: instance:moe_rollout_measure:value
    expr: max by (namespace, pod, instance, revision, team, model) (moe_check_loss unless on (namespace, pod, instance, revision, team, model, engine) moe_router_temperature != 1)
    labels:
      measure: loss
  - record: instance:moe_rollout_measure:value
    expr: avg by (namespace, pod, instance, revision, team, model) (instance:moe_router_entropy_nats:mean10m)
    labels:
      measure: entropy
  - record: model:moe_rollout_measure:before
    expr: |-
      last_over_time(revision:moe_rollout_measure:median[24h])
      and topk by (namespace, model, team, measure) (1,
        group by (namespace, model, team, revision, measure) (last_over_time(revision:moe_rollout_measure:median[24h])) * on (namespace, model, team, revision) group_left () (last_over_time(revision:moe_rollout:started[24h]) < on (namespace, model, team) group_left () max by (namespace, model, team) (revision:moe_rollout:new))
      )
  - record: instance:moe_rollout_measure:change
    expr: |-
      (instance:moe_rollout_measure:value and on (namespace, model, team, revision) revision:moe_rollout:new)
      - on (namespace, model, team, measure) group_left () max by (namespace, model, team, measure) (model:moe_rollout_measure:before)
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        instance:moe_rollout_measure:change{measure="loss"} >= 0.15
      )
    labels:
      condition: revision_loss
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        abs(instance:moe_rollout_measure:change{measure="entropy"}) > 0.2
        or (group by (namespace, pod, instance, revision, team, model) (moe_condition{severity="warning", condition!~"device_imbalance|cross_device_share|overflow|cache_misses|slow_rank", condition!="model_suspect"} == 1 unless on (namespace, model, team, condition) count by (namespace, model, team, condition) (group by (namespace, model, team, revision, condition) (moe_condition{severity="warning", condition!~"device_imbalance|cross_device_share|overflow|cache_misses|slow_rank", condition!="model_suspect"} == 1)) > 1) and on (namespace, model, team, revision) revision:moe_rollout:new and on (namespace, model, team) model:moe_rollout_measure:before)
      )
    labels:
      condition: revision_routing
  - record: instance:moe_rollout:failing
    expr: |-
      group by (namespace, pod, instance, revision, team, model) (
      instance:moe_condition:active{condition=~"revision_loss|revision_routing"}
      or (moe_condition{severity="warning", condition!~"device_imbalance|cross_device_share|overflow|cache_misses|slow_rank"} == 1 unless on (namespace, model, team, condition) count by (namespace, model, team, condition) (group by (namespace, model, team, revision, condition) (moe_condition{severity="warning", condition!~"device_imbalance|cross_device_share|overflow|cache_misses|slow_rank"} == 1)) > 1)
      or moe_condition{severity="critical"} == 1
      )
      or 0 * group by (namespace, pod, instance, revision, team, model) (moe_condition{condition="router_collapse"} or moe_check_verdict{verdict=~"same|changed"} == 1 or instance:moe_rollout_measure:change)
  - record: revision:moe_rollout_measure:median
    expr: |-
      quantile by (namespace, model, team, revision, measure) (0.5,
        instance:moe_rollout_measure:value and on (namespace, pod, instance, revision, team, model) moe_ranks > 0
        unless on (namespace, pod, instance, revision, team, model) (instance:moe_rollout:failing == 1 or max_over_time(instance:moe_rollout:failing[6h]) == 1 and on (namespace, model, team, revision) revision:moe_rollout:started > time() - 21600)
      )
  - alert: MoeRevisionLoss
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) ((instance:moe_condition:active{condition="revision_loss"} unless on (namespace, pod, instance, revision, team, model) moe_condition{condition=~"model_suspect|model_broken"} == 1)))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or (instance:moe_condition:active{condition="revision_loss"} unless on (namespace, pod, instance, revision, team, model) moe_condition{condition=~"model_suspect|model_broken"} == 1)))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        New revision is worse: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        On a known input the loss is higher than in the revision before. Roll back, unless that was meant.
        Pods:{{ range $i, $pod := printf `(instance:moe_condition:active{condition="revision_loss", namespace=%q, model=%q, team=%q, revision=%q} unless on (namespace, pod, instance, revision, team, model) moe_condition{condition=~"model_suspect|model_broken"} == 1)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) (instance:moe_condition:active{condition="revision_loss", namespace=%q, model=%q, team=%q, revision=%q} unless on (namespace, pod, instance, revision, team, model) moe_condition{condition=~"model_suspect|model_broken"} == 1))` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `(instance:moe_condition:active{condition="revision_loss", namespace=%q, model=%q, team=%q, revision=%q} unless on (namespace, pod, instance, revision, team, model) moe_condition{condition=~"model_suspect|model_broken"} == 1)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope check{{ else }}On {{ .instance }}: moescope check{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeRevisionLoss.md
  - alert: MoeRevisionRouting
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (instance:moe_condition:active{condition="revision_routing"}))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or instance:moe_condition:active{condition="revision_routing"}))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        New revision routes otherwise: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        The routing departs from that of the revision before. Roll back, unless that was meant.
        Pods:{{ range $i, $pod := printf `instance:moe_condition:active{condition="revision_routing", namespace=%q, model=%q, team=%q, revision=%q}` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) instance:moe_condition:active{condition="revision_routing", namespace=%q, model=%q, team=%q, revision=%q})` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `instance:moe_condition:active{condition="revision_routing", namespace=%q, model=%q, team=%q, revision=%q}` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeRevisionRouting.md
