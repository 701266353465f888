rule_files: [../rules/rollout.yaml]
evaluation_interval: 1m

tests:
  - name: a canary with a higher loss and another entropy fails beside the old revision
    interval: 1m
    input_series:
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 1x20}
      - {series: 'moe_check_loss{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 2x20}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 3x20}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', values: _x5 1x15}
      - {series: 'moe_check_loss{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', values: _x5 2.25x15}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', values: _x5 2.5x15}
    promql_expr_test:
      - eval_time: 10m
        expr: 'revision:moe_rollout:started'
        exp_samples:
          - {labels: 'revision:moe_rollout:started{namespace="prod", model="m", revision="old"}', value: 0}
          - {labels: 'revision:moe_rollout:started{namespace="prod", model="m", revision="new"}', value: 300}
      - eval_time: 10m
        expr: 'revision:moe_rollout:new'
        exp_samples:
          - {labels: 'revision:moe_rollout:new{namespace="prod", model="m", revision="new"}', value: 300}
      - eval_time: 10m
        expr: 'instance:moe_rollout_measure:value{measure="loss"}'
        exp_samples:
          - {labels: 'instance:moe_rollout_measure:value{namespace="prod", pod="a", instance="a:9663", revision="old", model="m", measure="loss"}', value: 2}
          - {labels: 'instance:moe_rollout_measure:value{namespace="prod", pod="b", instance="b:9663", revision="new", model="m", measure="loss"}', value: 2.25}
      - eval_time: 10m
        expr: 'revision:moe_rollout_measure:median{measure="loss"}'
        exp_samples:
          - {labels: 'revision:moe_rollout_measure:median{namespace="prod", model="m", revision="old", measure="loss"}', value: 2}
      - eval_time: 10m
        expr: 'model:moe_rollout_measure:before{measure="loss"}'
        exp_samples:
          - {labels: 'model:moe_rollout_measure:before{namespace="prod", model="m", revision="old", measure="loss"}', value: 2}
      - eval_time: 10m
        expr: 'instance:moe_rollout_measure:change'
        exp_samples:
          - {labels: 'instance:moe_rollout_measure:change{namespace="prod", pod="b", instance="b:9663", revision="new", model="m", measure="loss"}', value: 0.25}
          - {labels: 'instance:moe_rollout_measure:change{namespace="prod", pod="b", instance="b:9663", revision="new", model="m", measure="entropy"}', value: -0.5}
      - eval_time: 10m
        expr: 'instance:moe_rollout:failing'
        exp_samples:
          - {labels: 'instance:moe_rollout:failing{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', value: 1}
      - {eval_time: 30m, expr: 'revision:moe_rollout:started', exp_samples: []}
      - {eval_time: 30m, expr: 'revision:moe_rollout:new', exp_samples: []}
      - {eval_time: 30m, expr: 'instance:moe_rollout_measure:value', exp_samples: []}
      - {eval_time: 30m, expr: 'revision:moe_rollout_measure:median', exp_samples: []}
      - {eval_time: 30m, expr: 'model:moe_rollout_measure:before', exp_samples: []}
      - {eval_time: 30m, expr: 'instance:moe_rollout_measure:change', exp_samples: []}
      - {eval_time: 30m, expr: 'instance:moe_rollout:failing', exp_samples: []}
    alert_rule_test:
      - {eval_time: 4m, alertname: MoeRevisionLoss, exp_alerts: []}
      - {eval_time: 4m, alertname: MoeRevisionRouting, exp_alerts: []}
      - eval_time: 5m
        alertname: MoeRevisionLoss
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, revision: new, severity: warning}
            exp_annotations:
              summary: "New revision is worse: 50% of the pods of m, in revision new"
              description: "On a known input the loss is higher than in the revision before. Roll back, unless that was meant.\nPods: b."
              next_step: kubectl -n prod exec b -c moescope -- moescope check
              runbook_url: alerts/runbooks/MoeRevisionLoss.md
      - eval_time: 5m
        alertname: MoeRevisionRouting
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, revision: new, severity: warning}
            exp_annotations:
              summary: "New revision routes otherwise: 50% of the pods of m, in revision new"
              description: "The routing departs from that of the revision before. Roll back, unless that was meant.\nPods: b."
              next_step: kubectl -n prod exec b -c moescope -- moescope status
              runbook_url: alerts/runbooks/MoeRevisionRouting.md

  - name: the old revision is remembered for hours after its last pod, and a new one is accepted after six
    interval: 1m
    input_series:
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 1x10 stale}
      - {series: 'moe_check_loss{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 2x10 stale}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 3x10 stale}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', values: _x200 1x400}
      - {series: 'moe_check_loss{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', values: _x200 2.25x400}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', values: _x200 3x400}
    alert_rule_test:
      - eval_time: 201m
        alertname: MoeRevisionLoss
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, revision: new, severity: warning}
            exp_annotations:
              summary: "New revision is worse: 100% of the pods of m, in revision new"
              description: "On a known input the loss is higher than in the revision before. Roll back, unless that was meant.\nPods: b."
              next_step: kubectl -n prod exec b -c moescope -- moescope check
              runbook_url: alerts/runbooks/MoeRevisionLoss.md
      - {eval_time: 570m, alertname: MoeRevisionLoss, exp_alerts: []}
      - {eval_time: 570m, alertname: MoeRevisionRouting, exp_alerts: []}

  - name: a rollback and a mended revision are compared with the last sound one, not with the bad one
    interval: 1m
    input_series:
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 1x10 stale}
      - {series: 'moe_check_loss{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 2x10 stale}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 3x10 stale}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", revision="bad", model="m"}', values: _x15 1x10 stale}
      - {series: 'moe_check_loss{namespace="prod", pod="b", instance="b:9663", revision="bad", model="m"}', values: _x15 3x10 stale}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="b", instance="b:9663", revision="bad", model="m"}', values: _x15 2x10 stale}
      - {series: 'moe_ranks{namespace="prod", pod="c", instance="c:9663", revision="old", model="m"}', values: _x30 1x10 stale}
      - {series: 'moe_check_loss{namespace="prod", pod="c", instance="c:9663", revision="old", model="m"}', values: _x30 2x10 stale}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="c", instance="c:9663", revision="old", model="m"}', values: _x30 3x10 stale}
      - {series: 'moe_ranks{namespace="prod", pod="d", instance="d:9663", revision="mended", model="m"}', values: _x45 1x10}
      - {series: 'moe_check_loss{namespace="prod", pod="d", instance="d:9663", revision="mended", model="m"}', values: _x45 2.1x10}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="d", instance="d:9663", revision="mended", model="m"}', values: _x45 3.1x10}
    promql_expr_test:
      - {eval_time: 35m, expr: 'instance:moe_rollout:failing{pod="c"} == 1', exp_samples: []}
      - eval_time: 50m
        expr: 'instance:moe_rollout:failing'
        exp_samples:
          - {labels: 'instance:moe_rollout:failing{namespace="prod", pod="d", instance="d:9663", revision="mended", model="m"}', value: 0}
    alert_rule_test:
      - {eval_time: 35m, alertname: MoeRevisionLoss, exp_alerts: []}
      - {eval_time: 35m, alertname: MoeRevisionRouting, exp_alerts: []}
      - {eval_time: 50m, alertname: MoeRevisionLoss, exp_alerts: []}
      - {eval_time: 50m, alertname: MoeRevisionRouting, exp_alerts: []}

  - name: a lower loss, and a pod under a temperature, raise nothing
    interval: 1m
    input_series:
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 1x20}
      - {series: 'moe_check_loss{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 2x20}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 3x20}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', values: _x5 1x15}
      - {series: 'moe_check_loss{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', values: _x5 1.5x15}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', values: _x5 3.1x15}
      - {series: 'moe_ranks{namespace="prod", pod="c", instance="c:9663", revision="new", model="m"}', values: _x5 1x15}
      - {series: 'moe_check_loss{namespace="prod", pod="c", instance="c:9663", revision="new", model="m"}', values: _x5 3x15}
      - {series: 'moe_router_temperature{namespace="prod", pod="c", instance="c:9663", revision="new", model="m"}', values: _x5 2x15}
    promql_expr_test:
      - eval_time: 10m
        expr: 'instance:moe_rollout:failing'
        exp_samples:
          - {labels: 'instance:moe_rollout:failing{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', value: 0}
    alert_rule_test:
      - {eval_time: 10m, alertname: MoeRevisionLoss, exp_alerts: []}
      - {eval_time: 10m, alertname: MoeRevisionRouting, exp_alerts: []}

  - name: what the agent has found fails the canary, and its routing warning alerts at once
    interval: 1m
    input_series:
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 1x20}
      - {series: 'moe_check_loss{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 2x20}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 3x20}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', values: _x5 1x15}
      - {series: 'moe_check_loss{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', values: _x5 2.5x15}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', values: _x5 2x15}
      - {series: 'moe_condition{namespace="prod", pod="b", instance="b:9663", revision="new", model="m", condition="model_suspect", severity="warning"}', values: _x5 1x15}
      - {series: 'moe_condition{namespace="prod", pod="b", instance="b:9663", revision="new", model="m", condition="entropy_shift", severity="warning"}', values: _x5 1x15}
      - {series: 'moe_condition{namespace="prod", pod="c", instance="c:9663", revision="new", model="m", condition="dead_experts", severity="warning"}', values: _x5 1x15}
    promql_expr_test:
      - eval_time: 10m
        expr: 'instance:moe_rollout:failing'
        exp_samples:
          - {labels: 'instance:moe_rollout:failing{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', value: 1}
          - {labels: 'instance:moe_rollout:failing{namespace="prod", pod="c", instance="c:9663", revision="new", model="m"}', value: 1}
    alert_rule_test:
      - {eval_time: 10m, alertname: MoeRevisionLoss, exp_alerts: []}
      - eval_time: 5m
        alertname: MoeRevisionRouting
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, revision: new, severity: warning}
            exp_annotations:
              summary: "New revision routes otherwise: 66.67% of the pods of m, in revision new"
              description: "The routing departs from that of the revision before. Roll back, unless that was meant.\nPods: b, c."
              next_step: kubectl -n prod exec b -c moescope -- moescope status
              runbook_url: alerts/runbooks/MoeRevisionRouting.md

  - name: a cold cache, and a warning that the old revision has too, do not fail the canary
    interval: 1m
    input_series:
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", revision="old", model="m", condition="expert_imbalance", severity="warning"}', values: 1x10}
      - {series: 'moe_condition{namespace="prod", pod="b", instance="b:9663", revision="new", model="m", condition="expert_imbalance", severity="warning"}', values: 1x10}
      - {series: 'moe_condition{namespace="prod", pod="b", instance="b:9663", revision="new", model="m", condition="cache_misses", severity="warning"}', values: 1x10}
      - {series: 'moe_condition{namespace="prod", pod="b", instance="b:9663", revision="new", model="m", condition="router_collapse", severity="critical"}', values: 0x10}
    promql_expr_test:
      - eval_time: 5m
        expr: 'instance:moe_rollout:failing'
        exp_samples:
          - {labels: 'instance:moe_rollout:failing{namespace="prod", pod="b", instance="b:9663", revision="new", model="m"}', value: 0}

  - name: a bad revision does not turn sound when a later one begins, nor when its entropy outlasts its pod
    interval: 1m
    input_series:
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 1x30}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="a", instance="a:9663", revision="old", model="m"}', values: 3x30}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", revision="bad", model="m"}', values: _x5 1x10 stale}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="b", instance="b:9663", revision="bad", model="m"}', values: _x5 2x12 stale}
      - {series: 'moe_ranks{namespace="prod", pod="c", instance="c:9663", revision="mended", model="m"}', values: _x10 1x20}
      - {series: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="c", instance="c:9663", revision="mended", model="m"}', values: _x10 3x20}
    promql_expr_test:
      - eval_time: 14m
        expr: 'model:moe_rollout_measure:before'
        exp_samples:
          - {labels: 'model:moe_rollout_measure:before{namespace="prod", model="m", revision="old", measure="entropy"}', value: 3}
      - eval_time: 25m
        expr: 'model:moe_rollout_measure:before'
        exp_samples:
          - {labels: 'model:moe_rollout_measure:before{namespace="prod", model="m", revision="old", measure="entropy"}', value: 3}
