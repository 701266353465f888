# Written by `python -m alerts` from alerts/spread.py.
groups:
- name: moescope-spread
  rules:
  - alert: MoeFaultSpreading
    expr: |-
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_condition{severity="critical"} == 1))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or moe_condition{severity="critical"} == 1)) > 0.5
      and on (namespace, model, team) (
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_condition{severity="critical"} offset 2m == 1))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks offset 2m > 0 or moe_condition{severity="critical"} offset 2m == 1)) <= 0.5
      and on (namespace, model, team) ALERTS{alertname=~"Moe.+", alertstate="firing", severity="critical"} offset 2m
      or ALERTS{alertname="MoeFaultSpreading"}
      )
    for: 1m
    keep_firing_for: 2m
    labels:
      severity: critical
    annotations:
      summary: |-
        Fault spreading: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        A critical fault that began in a few pods has reached most of them. Stop the rollout and roll it back.
        Pods:{{ range $i, $pod := printf `moe_condition{severity="critical", namespace=%q, model=%q, team=%q} == 1` $labels.namespace $labels.model $labels.team | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) moe_condition{severity="critical", namespace=%q, model=%q, team=%q} == 1)` $labels.namespace $labels.model $labels.team | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `moe_condition{severity="critical", namespace=%q, model=%q, team=%q} == 1` $labels.namespace $labels.model $labels.team | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeFaultSpreading.md
