# Written by `python -m alerts` from alerts/fleet.py.
groups:
- name: moescope-fleet
  rules:
  - record: instance:moe_condition:since
    expr: |-
      (last_over_time(instance:moe_condition:since[2m]) and instance:moe_condition:active)
      or instance:moe_condition:active * time()
  - record: checkpoint:moe_pods:count
    expr: |-
      count by (namespace, model, checkpoint) (
      (moe_ranks > 0) * on (namespace, pod, instance, revision, team, model, engine) group_left (checkpoint) group by (namespace, pod, instance, revision, team, model, engine, checkpoint) (moe_model_info)
      )
  - record: checkpoint:moe_tokens:rate5m
    expr: |-
      sum by (namespace, model, checkpoint) (
      rate(moe_phase_tokens_total[5m]) * on (namespace, pod, instance, revision, team, model, engine) group_left (checkpoint) group by (namespace, pod, instance, revision, team, model, engine, checkpoint) (moe_model_info)
      )
  - record: checkpoint:moe_elbi:mean
    expr: |-
      avg by (namespace, model, checkpoint) (
      moe_elbi * on (namespace, pod, instance, revision, team, model, engine) group_left (checkpoint) group by (namespace, pod, instance, revision, team, model, engine, checkpoint) (moe_model_info)
      )
  - record: checkpoint:moe_condition:mean
    expr: |-
      avg by (namespace, model, checkpoint, condition, severity) (
      moe_condition * on (namespace, pod, instance, revision, team, model, engine) group_left (checkpoint) group by (namespace, pod, instance, revision, team, model, engine, checkpoint) (moe_model_info)
      )
  - record: instance:moe_router_entropy_nats:mean10m
    expr: |-
      avg by (namespace, pod, instance, revision, team, model, engine) (avg_over_time(moe_router_entropy_nats[10m])) * on (namespace, pod, instance, revision, team, model, engine) group_left (checkpoint) group by (namespace, pod, instance, revision, team, model, engine, checkpoint) (moe_model_info)
      and on (namespace, pod, instance, revision, team, model, engine) moe_hook_up == 1
      and on (namespace, pod, instance, revision, team, model, engine) sum by (namespace, pod, instance, revision, team, model, engine) (increase(moe_phase_tokens_total[10m])) >= 2048
      unless on (namespace, pod, instance, revision, team, model, engine) avg_over_time(moe_router_temperature[10m]) != 1
  - record: checkpoint:moe_router_entropy_nats:median
    expr: |-
      quantile by (namespace, model, checkpoint) (0.5, instance:moe_router_entropy_nats:mean10m)
      and count by (namespace, model, checkpoint) (instance:moe_router_entropy_nats:mean10m) >= 3
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        abs(instance:moe_router_entropy_nats:mean10m - on (namespace, model, checkpoint) group_left () checkpoint:moe_router_entropy_nats:median) > 0.3
      )
    labels:
      condition: entropy_outlier
  - alert: MoeEntropyOutlier
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="entropy_outlier"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="entropy_outlier"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Entropy outlier: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Router entropy differs from that of pods with the same checkpoint.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="entropy_outlier", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="entropy_outlier", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="entropy_outlier", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeEntropyOutlier.md
  - record: engine_layer_device:moe_routes:rate5m
    expr: |-
      sum by (namespace, model, engine, layer, device) (rate(moe_layer_device_routes_total[5m]) and on (namespace, pod, instance, revision, team, model, engine) moe_partial_view == 1)
      and on (namespace, model, engine) (
        sum by (namespace, model, engine) (moe_ranks and moe_partial_view == 1 and on (namespace, pod, instance, revision, team) moe_expert_series_omitted == 0)
        >= max by (namespace, model, engine) (moe_engine_ranks and moe_partial_view == 1)
      )
  - record: engine_layer:moe_device_elbi:rate5m
    expr: 1 - stddev without (device) (engine_layer_device:moe_routes:rate5m) / (avg without (device) (engine_layer_device:moe_routes:rate5m) > 1000 / 300)
  - record: engine:moe_balancedness:rate5m
    expr: |-
      sum without (layer) (avg without (device) (engine_layer_device:moe_routes:rate5m))
      / (sum without (layer) (max without (device) (engine_layer_device:moe_routes:rate5m)) > 0)
  - record: engine:moe_cross_device_ratio:rate5m
    expr: |-
      sum by (namespace, model, engine) (rate(moe_remote_routes_total[5m]) and moe_partial_view == 1)
      / (sum by (namespace, model, engine) (rate(moe_located_routes_total[5m]) and moe_partial_view == 1) > 0)
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        (moe_partial_view == 1) * on (namespace, model, engine) group_left () min without (layer) (engine_layer:moe_device_elbi:rate5m)
        < on (namespace, pod, instance, revision, team) group_left () max by (namespace, pod, instance, revision, team) (moe_threshold{name="device_elbi"})
      )
    labels:
      condition: device_imbalance
