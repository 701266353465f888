rule_files: [../rules/routing.yaml, ../rules/fleet.yaml]
group_eval_order: [moescope-routing, moescope-fleet]
evaluation_interval: 30s

tests:
  - name: a collapse pages once with the share affected, outlasts a missed scrape, and resolves
    interval: 1m
    input_series:
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 8x20}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 8x20}
      - {series: 'moe_ranks{namespace="prod", pod="c", instance="c:9663", model="m"}', values: 8x20}
      - {series: 'moe_ranks{namespace="prod", pod="d", instance="d:9663", model="m"}', values: 8x20}
      - {series: 'moe_model_info{namespace="prod", pod="a", instance="a:9663", model="m", checkpoint="new"}', values: 1x20}
      - {series: 'moe_model_info{namespace="prod", pod="b", instance="b:9663", model="m", checkpoint="new"}', values: 1x20}
      - {series: 'moe_model_info{namespace="prod", pod="c", instance="c:9663", model="m", checkpoint="old"}', values: 1x20}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="router_collapse", severity="critical"}', values: 0x2 1x3 stale 1x3 0x10}
      - {series: 'moe_condition{namespace="prod", pod="b", instance="b:9663", model="m", condition="router_collapse", severity="critical"}', values: 0x2 1x3 stale 1x3 0x10}
      - {series: 'moe_condition{namespace="prod", pod="c", instance="c:9663", model="m", condition="router_collapse", severity="critical"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 3m, alertname: MoeRouterCollapse, exp_alerts: []}
      - eval_time: 5m
        alertname: MoeRouterCollapse
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: critical}
            exp_annotations:
              summary: "Router collapse: 50% of the pods of m"
              description: "Different tokens all go to the same experts. Move traffic away and roll back the latest change.\nPods: a, b. Checkpoint new: 2 affected."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeRouterCollapse.md"
      - {eval_time: 16m, alertname: MoeRouterCollapse, exp_alerts: []}
    promql_expr_test:
      - eval_time: 7m
        expr: ALERTS{alertstate="firing"}
        exp_samples:
          - {labels: 'ALERTS{alertname="MoeRouterCollapse", alertstate="firing", namespace="prod", model="m", severity="critical"}', value: 1}

  - name: NaN logits page on a plain host, but not if they pass within a minute
    interval: 1m
    input_series:
      - {series: 'moe_condition{instance="node:9663", model="m", condition="nonfinite_logits", severity="critical"}', values: 0 1 0x3 1x5}
    alert_rule_test:
      - {eval_time: 2m, alertname: MoeNonfiniteLogits, exp_alerts: []}
      - eval_time: 8m
        alertname: MoeNonfiniteLogits
        exp_alerts:
          - exp_labels: {model: m, severity: critical}
            exp_annotations:
              summary: "NaN router logits: 100% of the pods of m"
              description: "Router logits are NaN or infinite. Move traffic away and roll back the latest change.\nPods: node:9663."
              next_step: "On node:9663: moescope status"
              runbook_url: "alerts/runbooks/MoeNonfiniteLogits.md"

  - name: each other condition is reported after ten minutes
    interval: 1m
    input_series:
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 8x20}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="entropy_shift", severity="warning"}', values: 1x20}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="dead_experts", severity="warning"}', values: 1x20}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="hot_expert", severity="warning"}', values: 1x20}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="expert_imbalance", severity="warning"}', values: 1x20}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="device_imbalance", severity="warning"}', values: 1x20}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="cross_device_share", severity="warning"}', values: 1x20}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="overflow", severity="warning"}', values: 1x20}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="cache_misses", severity="warning"}', values: 1x20}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="drift", severity="info"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: MoeEntropyShift, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeEntropyShift
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Entropy shift: 50% of the pods of m"
              description: "The router is sharper or flatter than it should be. Check its weights.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeEntropyShift.md"
      - {eval_time: 9m, alertname: MoeDeadExperts, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeDeadExperts
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Dead experts: 50% of the pods of m"
              description: "Experts that had routes get none.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeDeadExperts.md"
      - {eval_time: 9m, alertname: MoeHotExpert, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeHotExpert
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Hot expert: 50% of the pods of m"
              description: "An expert takes far more than its share of tokens.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeHotExpert.md"
      - {eval_time: 9m, alertname: MoeExpertImbalance, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeExpertImbalance
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Expert imbalance: 50% of the pods of m"
              description: "A layer's load has narrowed to few experts.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeExpertImbalance.md"
      - {eval_time: 9m, alertname: MoeDeviceImbalance, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeDeviceImbalance
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Device imbalance: 50% of the pods of m"
              description: "Steps wait for the busiest GPU. Plan a new placement.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeDeviceImbalance.md"
      - {eval_time: 9m, alertname: MoeCrossDeviceShare, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeCrossDeviceShare
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Cross-device routes: 50% of the pods of m"
              description: "Too many routes leave their token's GPU.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeCrossDeviceShare.md"
      - {eval_time: 9m, alertname: MoeOverflow, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeOverflow
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Expert overflow: 50% of the pods of m"
              description: "Routes exceed the experts' capacity.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeOverflow.md"
      - {eval_time: 9m, alertname: MoeCacheMisses, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeCacheMisses
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Expert cache misses: 50% of the pods of m"
              description: "Steps wait for experts to load.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeCacheMisses.md"
      - {eval_time: 9m, alertname: MoeRoutingDrift, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeRoutingDrift
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: info}
            exp_annotations:
              summary: "Routing drift: 50% of the pods of m"
              description: "The load has moved from the baseline, as it does with other traffic.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeRoutingDrift.md"

  - name: the delay is counted in each pod, and survives a missed scrape
    interval: 1m
    input_series:
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="cache_misses", severity="warning"}', values: 1x6 0x13}
      - {series: 'moe_condition{namespace="prod", pod="b", instance="b:9663", model="m", condition="cache_misses", severity="warning"}', values: _x5 1x6 0x8}
      - {series: 'moe_condition{namespace="prod", pod="c", instance="c:9663", model="m", condition="cache_misses", severity="warning"}', values: _x10 1x6 0x3}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="overflow", severity="warning"}', values: 1x6 stale 1x12}
    alert_rule_test:
      - {eval_time: 13m, alertname: MoeCacheMisses, exp_alerts: []}
      - {eval_time: 17m, alertname: MoeCacheMisses, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeOverflow
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Expert overflow: 100% of the pods of m"
              description: "Routes exceed the experts' capacity.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeOverflow.md"

  - name: one pod's part of an engine is not judged for its devices
    interval: 1m
    input_series:
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="device_imbalance", severity="warning"}', values: 1x20}
      - {series: 'moe_partial_view{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: MoeDeviceImbalance, exp_alerts: []}
    promql_expr_test:
      - {eval_time: 15m, expr: 'instance:moe_condition:active', exp_samples: []}
      - {eval_time: 15m, expr: 'instance:moe_condition:since', exp_samples: []}

  - name: a condition keeps the time at which it began
    interval: 1m
    input_series:
      - {series: 'moe_condition{instance="node:9663", model="m", condition="overflow", severity="warning"}', values: 1x20}
    promql_expr_test:
      - eval_time: 5m
        expr: instance:moe_condition:active
        exp_samples:
          - {labels: 'instance:moe_condition:active{instance="node:9663", model="m", condition="overflow"}', value: 1}
      - eval_time: 15m
        expr: instance:moe_condition:since <= bool 30
        exp_samples:
          - {labels: '{instance="node:9663", model="m", condition="overflow"}', value: 1}

  - name: a stall pages, and a slow rank, invalid routes or positions and a pause are reported
    interval: 1m
    input_series:
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="engine_stalled", severity="critical"}', values: 1x20}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="slow_rank", severity="warning"}', values: 1x20}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="invalid_routes", severity="warning"}', values: 1x20}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="invalid_positions", severity="warning"}', values: 1x20}
      - {series: 'moe_hook_paused{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 30s, alertname: MoeEngineStalled, exp_alerts: []}
      - eval_time: 2m
        alertname: MoeEngineStalled
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: critical}
            exp_annotations:
              summary: "Engine stalled: 100% of the pods of m"
              description: "A step has been in progress for far longer than usual. Move traffic away and restart the engine.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeEngineStalled.md"
      - {eval_time: 9m, alertname: MoeSlowRank, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeSlowRank
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Slow rank: 100% of the pods of m"
              description: "A rank is slower than its load explains. Check its GPU and links.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeSlowRank.md"
      - {eval_time: 9m, alertname: MoeInvalidRoutes, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeInvalidRoutes
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Invalid routes: 100% of the pods of m"
              description: "Tokens take experts that the router may not choose. Suspect its kernel.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeInvalidRoutes.md"
      - {eval_time: 9m, alertname: MoeInvalidPositions, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeInvalidPositions
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Invalid positions: 100% of the pods of m"
              description: "The positions of a request's tokens are not consecutive.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeInvalidPositions.md"
      - {eval_time: 9m, alertname: MoeHookPaused, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeHookPaused
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Hook paused: 100% of the pods of m"
              description: "No token is counted or judged, so a fault would go unnoticed.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- rebalance --status"
              runbook_url: "alerts/runbooks/MoeHookPaused.md"

  - name: an alert names the steering that may have caused it, but not the controller's cure
    interval: 1m
    input_series:
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="entropy_shift", severity="warning"}', values: 1x20}
      - {series: 'moe_action_in_force{namespace="prod", pod="a", instance="a:9663", model="m", action="tau", source="manual"}', values: 1x20}
      - {series: 'moe_action_in_force{namespace="prod", pod="a", instance="a:9663", model="m", action="bias", source="automatic"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: MoeEntropyShift, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeEntropyShift
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Entropy shift: 100% of the pods of m"
              description: "The router is sharper or flatter than it should be. Check its weights.\nPods: a.\nThe router is steered with tau, which may be the cause. `rebalance --reset` ends that."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeEntropyShift.md"
