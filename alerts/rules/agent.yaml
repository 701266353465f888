# Written by `python -m alerts` from alerts/agent.py.
groups:
- name: moescope-agent
  rules:
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        up{job="moescope"} == 0
      )
    labels:
      condition: agent_down
  - alert: MoeAgentDown
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="agent_down"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (up{job="moescope"} or time() - instance:moe_condition:since{condition="agent_down"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Agent down: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Prometheus cannot scrape the agent, so no fault would be reported.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="agent_down", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="agent_down", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="agent_down", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} logs {{ .pod }} -c moescope{{ else }}On {{ .instance }}: read the log of moescope agent{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeAgentDown.md
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        up{job="moescope-uninjected"}
      )
    labels:
      condition: not_injected
  - alert: MoePodNotInjected
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="not_injected"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (up{job="moescope"} or up{job="moescope-uninjected"} or time() - instance:moe_condition:since{condition="not_injected"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        No sidecar: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Labelled pods started without the sidecar. Read the webhook's log, then restart them.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="not_injected", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="not_injected", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="not_injected", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} describe pod {{ .pod }}{{ else }}Read the log of the moescope webhook{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoePodNotInjected.md
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        moe_hook_up == 0 and moe_ranks > 0
      )
    labels:
      condition: hook_down
  - alert: MoeHookDown
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="hook_down"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="hook_down"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Hook down: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        The engine runs, but a rank has stopped recording.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="hook_down", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="hook_down", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="hook_down", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope doctor{{ else }}On {{ .instance }}: moescope doctor{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeHookDown.md
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        up{job="moescope"} == 1
        unless on (namespace, pod, instance, revision, team) moe_ranks > 0
        unless on (namespace, pod, instance, revision, team) moe_model_info{pod=""}
      )
    labels:
      condition: hook_missing
  - alert: MoeHookMissing
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="hook_missing"} >= 3600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (up{job="moescope"} or time() - instance:moe_condition:since{condition="hook_missing"} >= 3600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        No hook: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        No engine publishes to the agent.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="hook_missing", namespace=%q, model=%q, team=%q, revision=%q} >= 3600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="hook_missing", namespace=%q, model=%q, team=%q, revision=%q} >= 3600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="hook_missing", namespace=%q, model=%q, team=%q, revision=%q} >= 3600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope doctor{{ else }}On {{ .instance }}: moescope doctor{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeHookMissing.md
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        moe_coverage_ratio < 0.95
        unless on (namespace, pod, instance, revision, team, model, engine) moe_hook_paused == 1
      )
    labels:
      condition: coverage
  - alert: MoeCoverageIncomplete
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="coverage"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="coverage"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Incomplete coverage: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Some tokens or layers bypass the hook.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="coverage", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="coverage", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="coverage", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope doctor{{ else }}On {{ .instance }}: moescope doctor{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeCoverageIncomplete.md
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        moe_collector_success{collector!="gpu"} == 0
      )
    labels:
      condition: collector_failing
  - alert: MoeCollectorFailing
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="collector_failing"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (up{job="moescope"} or time() - instance:moe_condition:since{condition="collector_failing"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Collector failing: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Some metrics are missing.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="collector_failing", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="collector_failing", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="collector_failing", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} logs {{ .pod }} -c moescope{{ else }}On {{ .instance }}: read the log of moescope agent{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeCollectorFailing.md
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        moe_agent_settings_valid == 0
      )
    labels:
      condition: settings_invalid
  - alert: MoeSettingsInvalid
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="settings_invalid"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (up{job="moescope"} or time() - instance:moe_condition:since{condition="settings_invalid"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Invalid settings: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        The agent ignores its settings file.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="settings_invalid", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="settings_invalid", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="settings_invalid", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} logs {{ .pod }} -c moescope{{ else }}On {{ .instance }}: read the log of moescope agent{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeSettingsInvalid.md
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        last_over_time(moe_actions_total{outcome=~"failed|rolled_back"}[15m]) > min_over_time(moe_actions_total{outcome=~"failed|rolled_back"}[15m])
      )
    labels:
      condition: action_failed
  - alert: MoeActionFailed
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="action_failed"} >= 0))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="action_failed"} >= 0))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Action failed: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        An action raised an error or missed its predicted effect. The earlier settings are in force.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="action_failed", namespace=%q, model=%q, team=%q, revision=%q} >= 0` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="action_failed", namespace=%q, model=%q, team=%q, revision=%q} >= 0)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="action_failed", namespace=%q, model=%q, team=%q, revision=%q} >= 0` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- rebalance --status{{ else }}On {{ .instance }}: rebalance --status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeActionFailed.md
