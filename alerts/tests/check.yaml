rule_files: [../rules/check.yaml, ../rules/fleet.yaml]
group_eval_order: [moescope-check, moescope-fleet]
evaluation_interval: 30s

tests:
  - name: a broken model pages at its first scrape, with no traffic, and names what each broken pod blames
    interval: 1m
    input_series:
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m", engine="a"}', values: 8x10}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", model="m", engine="b"}', values: 8x10}
      - {series: 'moe_ranks{namespace="prod", pod="c", instance="c:9663", model="m", engine="c"}', values: 8x10}
      - {series: 'moe_ranks{namespace="prod", pod="d", instance="d:9663", model="m", engine="d"}', values: 8x10}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", engine="a", condition="model_broken", severity="critical"}', values: _ _ 1x2 0x5}
      - {series: 'moe_condition{namespace="prod", pod="b", instance="b:9663", model="m", engine="b", condition="model_broken", severity="critical"}', values: _ _ 1x2 0x5}
      - {series: 'moe_condition{namespace="prod", pod="c", instance="c:9663", model="m", engine="c", condition="model_broken", severity="critical"}', values: _ _ 0x8}
      - {series: 'moe_check_blamed{namespace="prod", pod="a", instance="a:9663", model="m", engine="a", layer="7", experts="3,5", ranks="1", gpus="GPU-1"}', values: _ _ 1x2}
      - {series: 'moe_check_blamed{namespace="prod", pod="b", instance="b:9663", model="m", engine="b", layer="0"}', values: _ _ 1x2}
      - {series: 'moe_check_blamed{namespace="prod", pod="c", instance="c:9663", model="m", engine="c", layer="9"}', values: _ _ 1x2}
    alert_rule_test:
      - {eval_time: 90s, alertname: MoeModelBroken, exp_alerts: []}
      - eval_time: 2m
        alertname: MoeModelBroken
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: critical}
            exp_annotations:
              summary: "Model broken: 50% of the pods of m"
              description: "The model fails on a known input. Move traffic away and roll back the latest change.\nPods: a, b.\nIn a it starts at layer 7. Experts: 3,5. Ranks: 1. GPUs: GPU-1.\nIn b it starts at layer 0."
              next_step: "kubectl -n prod exec a -c moescope -- moescope check"
              runbook_url: "alerts/runbooks/MoeModelBroken.md"
      - {eval_time: 8m, alertname: MoeModelBroken, exp_alerts: []}

  - name: on a plain host, a broken model whose check blames nothing
    interval: 1m
    input_series:
      - {series: 'moe_condition{instance="node:9663", model="m", engine="vllm", condition="model_broken", severity="critical"}', values: 1x5}
    alert_rule_test:
      - eval_time: 0m
        alertname: MoeModelBroken
        exp_alerts:
          - exp_labels: {model: m, severity: critical}
            exp_annotations:
              summary: "Model broken: 100% of the pods of m"
              description: "The model fails on a known input. Move traffic away and roll back the latest change.\nPods: node:9663."
              next_step: "On node:9663: moescope check"
              runbook_url: "alerts/runbooks/MoeModelBroken.md"

  - name: a suspect model warns at once, and a change that lasts for one check is reported
    interval: 1m
    input_series:
      - {series: 'moe_condition{instance="node:9663", model="m", engine="vllm", condition="model_suspect", severity="warning"}', values: 0 1x5}
      - {series: 'moe_check_blamed{instance="node:9663", model="m", engine="vllm", layer="4", ranks="0,1"}', values: _ 1x5}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", engine="a", condition="model_changed", severity="info"}', values: 0 1x4 0x5}
    alert_rule_test:
      - {eval_time: 0m, alertname: MoeModelSuspect, exp_alerts: []}
      - eval_time: 1m
        alertname: MoeModelSuspect
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations:
              summary: "Model suspect: 100% of the pods of m"
              description: "On a known input the model looks damaged. Roll back the latest change, or accept it if it was meant.\nPods: node:9663.\nIn node:9663 it starts at layer 4. Ranks: 0,1."
              next_step: "On node:9663: moescope check"
              runbook_url: "alerts/runbooks/MoeModelSuspect.md"
      - {eval_time: 0m, alertname: MoeModelChanged, exp_alerts: []}
      - eval_time: 1m
        alertname: MoeModelChanged
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: info}
            exp_annotations:
              summary: "Model changed: 100% of the pods of m"
              description: "On a known input the model computes otherwise, and no worse. That alone needs no action.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeModelChanged.md"
      - {eval_time: 10m, alertname: MoeModelChanged, exp_alerts: []}

  - name: checks that keep failing warn after half an hour, until one runs
    interval: 1m
    input_series:
      - {series: 'moe_check_available{namespace="prod", pod="a", instance="a:9663", model="m", engine="a"}', values: 0x40 1x10}
      - {series: 'moe_checks_total{namespace="prod", pod="a", instance="a:9663", model="m", engine="a", verdict="failed"}', values: 0 1x4 2x4 3x4 4x4 5x4 6x4 7x4 8x4 8x9}
    alert_rule_test:
      - {eval_time: 29m, alertname: MoeCheckUnavailable, exp_alerts: []}
      - eval_time: 33m
        alertname: MoeCheckUnavailable
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Checks cannot run: 100% of the pods of m"
              description: "The agent's checks keep ending in an error, so a broken model could go unnoticed.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope doctor"
              runbook_url: "alerts/runbooks/MoeCheckUnavailable.md"
      - {eval_time: 46m, alertname: MoeCheckUnavailable, exp_alerts: []}

  - name: checks that are turned off raise nothing, even if one that was asked for fails
    interval: 1m
    input_series:
      - {series: 'moe_check_available{namespace="prod", pod="a", instance="a:9663", model="m", engine="a"}', values: 0x60}
      - {series: 'moe_checks_total{namespace="prod", pod="a", instance="a:9663", model="m", engine="a", verdict="failed"}', values: 0x60}
      - {series: 'moe_check_available{namespace="prod", pod="b", instance="b:9663", model="m", engine="b"}', values: 0x60}
      - {series: 'moe_checks_total{namespace="prod", pod="b", instance="b:9663", model="m", engine="b", verdict="failed"}', values: 0x4 1x55}
    promql_expr_test:
      - {eval_time: 60m, expr: 'max_over_time(ALERTS[1h])', exp_samples: []}
