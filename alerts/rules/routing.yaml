# Written by `python -m alerts` from alerts/routing.py.
groups:
- name: moescope-routing
  rules:
  - alert: MoeRouterCollapse
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (moe_condition{condition="router_collapse"} == 1))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or moe_condition{condition="router_collapse"} == 1))
    for: 1m
    keep_firing_for: 2m
    labels:
      severity: critical
    annotations:
      summary: |-
        Router collapse: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Different tokens all go to the same experts. Move traffic away and roll back the latest change.
        Pods:{{ range $i, $pod := printf `moe_condition{condition="router_collapse", namespace=%q, model=%q, team=%q, revision=%q} == 1` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) moe_condition{condition="router_collapse", namespace=%q, model=%q, team=%q, revision=%q} == 1)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}{{ range printf `count by (action) (moe_action_in_force{action=~"tau|bias|cooldown", source!="automatic"} and on (namespace, pod, instance, revision, team, model, engine) moe_condition{condition="router_collapse", namespace=%q, model=%q} == 1)` $labels.namespace $labels.model | query | sortByLabel "action" }}
        The router is steered with {{ .Labels.action }}, which may be the cause. `rebalance --reset` ends that.{{ end }}
      next_step: |-
        {{ with printf `moe_condition{condition="router_collapse", namespace=%q, model=%q, team=%q, revision=%q} == 1` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeRouterCollapse.md
  - alert: MoeNonfiniteLogits
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (moe_condition{condition="nonfinite_logits"} == 1))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or moe_condition{condition="nonfinite_logits"} == 1))
    for: 1m
    keep_firing_for: 2m
    labels:
      severity: critical
    annotations:
      summary: |-
        NaN router logits: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Router logits are NaN or infinite. Move traffic away and roll back the latest change.
        Pods:{{ range $i, $pod := printf `moe_condition{condition="nonfinite_logits", namespace=%q, model=%q, team=%q, revision=%q} == 1` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) moe_condition{condition="nonfinite_logits", namespace=%q, model=%q, team=%q, revision=%q} == 1)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `moe_condition{condition="nonfinite_logits", namespace=%q, model=%q, team=%q, revision=%q} == 1` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeNonfiniteLogits.md
  - alert: MoeEngineStalled
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (moe_condition{condition="engine_stalled"} == 1))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or moe_condition{condition="engine_stalled"} == 1))
    for: 1m
    keep_firing_for: 2m
    labels:
      severity: critical
    annotations:
      summary: |-
        Engine stalled: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        A step has been in progress for far longer than usual. Move traffic away and restart the engine.
        Pods:{{ range $i, $pod := printf `moe_condition{condition="engine_stalled", namespace=%q, model=%q, team=%q, revision=%q} == 1` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) moe_condition{condition="engine_stalled", namespace=%q, model=%q, team=%q, revision=%q} == 1)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `moe_condition{condition="engine_stalled", namespace=%q, model=%q, team=%q, revision=%q} == 1` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeEngineStalled.md
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        moe_condition{severity!="critical"} == 1
        unless (moe_condition{condition="device_imbalance"} and on (namespace, pod, instance, revision, team, model, engine) moe_partial_view == 1)
      )
  - alert: MoeInvalidRoutes
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="invalid_routes"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="invalid_routes"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Invalid routes: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Tokens take experts that the router may not choose. Suspect its kernel.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="invalid_routes", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="invalid_routes", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="invalid_routes", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeInvalidRoutes.md
  - alert: MoeInvalidPositions
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="invalid_positions"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="invalid_positions"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Invalid positions: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        The positions of a request's tokens are not consecutive.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="invalid_positions", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="invalid_positions", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="invalid_positions", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeInvalidPositions.md
  - alert: MoeSlowRank
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="slow_rank"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="slow_rank"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Slow rank: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        A rank is slower than its load explains. Check its GPU and links.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="slow_rank", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="slow_rank", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="slow_rank", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeSlowRank.md
  - alert: MoeEntropyShift
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="entropy_shift"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="entropy_shift"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Entropy shift: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        The router is sharper or flatter than it should be. Check its weights.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="entropy_shift", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="entropy_shift", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}{{ range printf `count by (action) (moe_action_in_force{action=~"tau|bias|cooldown", source!="automatic"} and on (namespace, pod, instance, revision, team, model, engine) moe_condition{condition="entropy_shift", namespace=%q, model=%q} == 1)` $labels.namespace $labels.model | query | sortByLabel "action" }}
        The router is steered with {{ .Labels.action }}, which may be the cause. `rebalance --reset` ends that.{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="entropy_shift", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeEntropyShift.md
  - alert: MoeDeadExperts
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="dead_experts"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="dead_experts"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Dead experts: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Experts that had routes get none.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="dead_experts", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="dead_experts", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}{{ range printf `count by (action) (moe_action_in_force{action=~"tau|bias|cooldown", source!="automatic"} and on (namespace, pod, instance, revision, team, model, engine) moe_condition{condition="dead_experts", namespace=%q, model=%q} == 1)` $labels.namespace $labels.model | query | sortByLabel "action" }}
        The router is steered with {{ .Labels.action }}, which may be the cause. `rebalance --reset` ends that.{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="dead_experts", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeDeadExperts.md
  - alert: MoeHotExpert
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="hot_expert"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="hot_expert"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Hot expert: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        An expert takes far more than its share of tokens.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="hot_expert", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="hot_expert", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}{{ range printf `count by (action) (moe_action_in_force{action=~"tau|bias|cooldown", source!="automatic"} and on (namespace, pod, instance, revision, team, model, engine) moe_condition{condition="hot_expert", namespace=%q, model=%q} == 1)` $labels.namespace $labels.model | query | sortByLabel "action" }}
        The router is steered with {{ .Labels.action }}, which may be the cause. `rebalance --reset` ends that.{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="hot_expert", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeHotExpert.md
  - alert: MoeExpertImbalance
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="expert_imbalance"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="expert_imbalance"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Expert imbalance: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        A layer's load has narrowed to few experts.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="expert_imbalance", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="expert_imbalance", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}{{ range printf `count by (action) (moe_action_in_force{action=~"tau|bias|cooldown", source!="automatic"} and on (namespace, pod, instance, revision, team, model, engine) moe_condition{condition="expert_imbalance", namespace=%q, model=%q} == 1)` $labels.namespace $labels.model | query | sortByLabel "action" }}
        The router is steered with {{ .Labels.action }}, which may be the cause. `rebalance --reset` ends that.{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="expert_imbalance", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeExpertImbalance.md
  - alert: MoeDeviceImbalance
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="device_imbalance"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="device_imbalance"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Device imbalance: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Steps wait for the busiest GPU. Plan a new placement.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="device_imbalance", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="device_imbalance", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="device_imbalance", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeDeviceImbalance.md
  - alert: MoeCrossDeviceShare
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="cross_device_share"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="cross_device_share"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Cross-device routes: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Too many routes leave their token's GPU.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="cross_device_share", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="cross_device_share", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="cross_device_share", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeCrossDeviceShare.md
  - alert: MoeOverflow
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="overflow"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="overflow"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Expert overflow: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Routes exceed the experts' capacity.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="overflow", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="overflow", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="overflow", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeOverflow.md
  - alert: MoeCacheMisses
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="cache_misses"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="cache_misses"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Expert cache misses: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Steps wait for experts to load.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="cache_misses", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="cache_misses", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="cache_misses", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeCacheMisses.md
  - alert: MoeRoutingDrift
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="drift"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="drift"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: info
    annotations:
      summary: |-
        Routing drift: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        The load has moved from the baseline, as it does with other traffic.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="drift", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="drift", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}{{ range printf `count by (action) (moe_action_in_force{action=~"tau|bias|cooldown", source!="automatic"} and on (namespace, pod, instance, revision, team, model, engine) moe_condition{condition="drift", namespace=%q, model=%q} == 1)` $labels.namespace $labels.model | query | sortByLabel "action" }}
        The router is steered with {{ .Labels.action }}, which may be the cause. `rebalance --reset` ends that.{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="drift", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeRoutingDrift.md
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        moe_hook_paused == 1
      )
    labels:
      condition: hook_paused
  - alert: MoeHookPaused
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="hook_paused"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="hook_paused"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Hook paused: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        No token is counted or judged, so a fault would go unnoticed.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="hook_paused", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="hook_paused", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="hook_paused", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- rebalance --status{{ else }}On {{ .instance }}: rebalance --status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeHookPaused.md
