# Written by `python -m alerts` from alerts/check.py.
groups:
- name: moescope-check
  rules:
  - alert: MoeModelBroken
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (moe_condition{condition="model_broken"} == 1))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or moe_condition{condition="model_broken"} == 1))
    keep_firing_for: 2m
    labels:
      severity: critical
    annotations:
      summary: |-
        Model broken: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        The model fails on a known input. Move traffic away and roll back the latest change.
        Pods:{{ range $i, $pod := printf `moe_condition{condition="model_broken", namespace=%q, model=%q, team=%q, revision=%q} == 1` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) moe_condition{condition="model_broken", namespace=%q, model=%q, team=%q, revision=%q} == 1)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}{{ range $i, $blame := printf `moe_check_blamed and on (namespace, pod, instance, revision, team, model, engine) moe_condition{condition="model_broken", namespace=%q, model=%q} == 1` $labels.namespace $labels.model | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ with $blame.Labels }}
        In {{ or .pod .instance }} it starts at layer {{ .layer }}.{{ with .experts }} Experts: {{ . }}.{{ end }}{{ with .ranks }} Ranks: {{ . }}.{{ end }}{{ with .gpus }} GPUs: {{ . }}.{{ end }}{{ end }}{{ end }}{{ end }}
      next_step: |-
        {{ with printf `moe_condition{condition="model_broken", namespace=%q, model=%q, team=%q, revision=%q} == 1` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope check{{ else }}On {{ .instance }}: moescope check{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeModelBroken.md
  - alert: MoeModelSuspect
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (moe_condition{condition="model_suspect"} == 1))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or moe_condition{condition="model_suspect"} == 1))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Model suspect: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        On a known input the model looks damaged. Roll back the latest change, or accept it if it was meant.
        Pods:{{ range $i, $pod := printf `moe_condition{condition="model_suspect", namespace=%q, model=%q, team=%q, revision=%q} == 1` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) moe_condition{condition="model_suspect", namespace=%q, model=%q, team=%q, revision=%q} == 1)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}{{ range $i, $blame := printf `moe_check_blamed and on (namespace, pod, instance, revision, team, model, engine) moe_condition{condition="model_suspect", namespace=%q, model=%q} == 1` $labels.namespace $labels.model | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ with $blame.Labels }}
        In {{ or .pod .instance }} it starts at layer {{ .layer }}.{{ with .experts }} Experts: {{ . }}.{{ end }}{{ with .ranks }} Ranks: {{ . }}.{{ end }}{{ with .gpus }} GPUs: {{ . }}.{{ end }}{{ end }}{{ end }}{{ end }}
      next_step: |-
        {{ with printf `moe_condition{condition="model_suspect", namespace=%q, model=%q, team=%q, revision=%q} == 1` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope check{{ else }}On {{ .instance }}: moescope check{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeModelSuspect.md
  - alert: MoeModelChanged
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (moe_condition{condition="model_changed"} == 1))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or moe_condition{condition="model_changed"} == 1))
    keep_firing_for: 2m
    labels:
      severity: info
    annotations:
      summary: |-
        Model changed: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        On a known input the model computes otherwise, and no worse. That alone needs no action.
        Pods:{{ range $i, $pod := printf `moe_condition{condition="model_changed", namespace=%q, model=%q, team=%q, revision=%q} == 1` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) moe_condition{condition="model_changed", namespace=%q, model=%q, team=%q, revision=%q} == 1)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}{{ range $i, $blame := printf `moe_check_blamed and on (namespace, pod, instance, revision, team, model, engine) moe_condition{condition="model_changed", namespace=%q, model=%q} == 1` $labels.namespace $labels.model | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ with $blame.Labels }}
        In {{ or .pod .instance }} it starts at layer {{ .layer }}.{{ with .experts }} Experts: {{ . }}.{{ end }}{{ with .ranks }} Ranks: {{ . }}.{{ end }}{{ with .gpus }} GPUs: {{ . }}.{{ end }}{{ end }}{{ end }}{{ end }}
      next_step: |-
        {{ with printf `moe_condition{condition="model_changed", namespace=%q, model=%q, team=%q, revision=%q} == 1` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeModelChanged.md
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        moe_check_available == 0
        and on (namespace, pod, instance, revision, team, model, engine) increase(moe_checks_total{verdict="failed"}[20m]) > 0
      )
    labels:
      condition: check_unavailable
  - alert: MoeCheckUnavailable
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="check_unavailable"} >= 1800))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="check_unavailable"} >= 1800))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Checks cannot run: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        The agent's checks keep ending in an error, so a broken model could go unnoticed.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="check_unavailable", namespace=%q, model=%q, team=%q, revision=%q} >= 1800` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="check_unavailable", namespace=%q, model=%q, team=%q, revision=%q} >= 1800)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="check_unavailable", namespace=%q, model=%q, team=%q, revision=%q} >= 1800` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope doctor{{ else }}On {{ .instance }}: moescope doctor{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeCheckUnavailable.md
