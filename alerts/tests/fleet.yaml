rule_files: [../rules/routing.yaml, ../rules/fleet.yaml]
group_eval_order: [moescope-routing, moescope-fleet]
evaluation_interval: 1m

tests:
  - name: pods are summed up by checkpoint, and a stopped engine adds nothing
    interval: 1m
    input_series:
      - {series: 'moe_model_info{namespace="prod", pod="a", instance="a:9663", model="m", checkpoint="k"}', values: 1x20}
      - {series: 'moe_model_info{namespace="prod", pod="b", instance="b:9663", model="m", checkpoint="k"}', values: 1x20}
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 8x9 0x10}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 8x9 0x10}
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 0+600x9 stale}
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 0+600x9 stale}
      - {series: 'moe_elbi{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 0.25x9 stale}
      - {series: 'moe_elbi{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 0.75x9 stale}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", model="m", condition="drift", severity="info"}', values: 1x9 stale}
      - {series: 'moe_condition{namespace="prod", pod="b", instance="b:9663", model="m", condition="drift", severity="info"}', values: 0x9 stale}
    promql_expr_test:
      - eval_time: 8m
        expr: checkpoint:moe_pods:count
        exp_samples:
          - {labels: 'checkpoint:moe_pods:count{namespace="prod", model="m", checkpoint="k"}', value: 2}
      - eval_time: 8m
        expr: checkpoint:moe_tokens:rate5m
        exp_samples:
          - {labels: 'checkpoint:moe_tokens:rate5m{namespace="prod", model="m", checkpoint="k"}', value: 20}
      - eval_time: 8m
        expr: checkpoint:moe_elbi:mean
        exp_samples:
          - {labels: 'checkpoint:moe_elbi:mean{namespace="prod", model="m", checkpoint="k"}', value: 0.5}
      - eval_time: 8m
        expr: checkpoint:moe_condition:mean
        exp_samples:
          - {labels: 'checkpoint:moe_condition:mean{namespace="prod", model="m", checkpoint="k", condition="drift", severity="info"}', value: 0.5}
      - {eval_time: 20m, expr: 'checkpoint:moe_pods:count', exp_samples: []}
      - {eval_time: 20m, expr: 'checkpoint:moe_tokens:rate5m', exp_samples: []}
      - {eval_time: 20m, expr: 'checkpoint:moe_elbi:mean', exp_samples: []}
      - {eval_time: 20m, expr: 'checkpoint:moe_condition:mean', exp_samples: []}

  - name: a pod whose entropy departs from its siblings' warns
    interval: 1m
    input_series:
      - {series: 'moe_model_info{namespace="prod", pod="a", instance="a:9663", model="m", checkpoint="k"}', values: 1x30}
      - {series: 'moe_hook_up{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x30}
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 0+1000x30}
      - {series: 'moe_router_entropy_nats{namespace="prod", pod="a", instance="a:9663", model="m", layer="0"}', values: 2.5x30}
      - {series: 'moe_model_info{namespace="prod", pod="b", instance="b:9663", model="m", checkpoint="k"}', values: 1x30}
      - {series: 'moe_hook_up{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 1x30}
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 0+1000x30}
      - {series: 'moe_router_entropy_nats{namespace="prod", pod="b", instance="b:9663", model="m", layer="0"}', values: 3x30}
      - {series: 'moe_model_info{namespace="prod", pod="c", instance="c:9663", model="m", checkpoint="k"}', values: 1x30}
      - {series: 'moe_hook_up{namespace="prod", pod="c", instance="c:9663", model="m"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="c", instance="c:9663", model="m"}', values: 1x30}
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="c", instance="c:9663", model="m"}', values: 0+1000x30}
      - {series: 'moe_router_entropy_nats{namespace="prod", pod="c", instance="c:9663", model="m", layer="0"}', values: 3.125x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: MoeEntropyOutlier
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Entropy outlier: 33.33% of the pods of m"
              description: "Router entropy differs from that of pods with the same checkpoint.\nPods: a. Checkpoint k: 1 affected."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeEntropyOutlier.md"
    promql_expr_test:
      - eval_time: 20m
        expr: checkpoint:moe_router_entropy_nats:median
        exp_samples:
          - {labels: 'checkpoint:moe_router_entropy_nats:median{namespace="prod", model="m", checkpoint="k"}', value: 3}
      - eval_time: 20m
        expr: instance:moe_router_entropy_nats:mean10m{pod="a"}
        exp_samples:
          - {labels: 'instance:moe_router_entropy_nats:mean10m{namespace="prod", pod="a", instance="a:9663", model="m", checkpoint="k"}', value: 2.5}

  - name: a new checkpoint may differ from the old, and two pods have no median
    interval: 1m
    input_series:
      - {series: 'moe_model_info{namespace="prod", pod="a", instance="a:9663", model="m", checkpoint="new"}', values: 1x30}
      - {series: 'moe_hook_up{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x30}
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 0+1000x30}
      - {series: 'moe_router_entropy_nats{namespace="prod", pod="a", instance="a:9663", model="m", layer="0"}', values: 2.5x30}
      - {series: 'moe_model_info{namespace="prod", pod="b", instance="b:9663", model="m", checkpoint="k"}', values: 1x30}
      - {series: 'moe_hook_up{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 1x30}
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 0+1000x30}
      - {series: 'moe_router_entropy_nats{namespace="prod", pod="b", instance="b:9663", model="m", layer="0"}', values: 3x30}
      - {series: 'moe_model_info{namespace="prod", pod="c", instance="c:9663", model="m", checkpoint="k"}', values: 1x30}
      - {series: 'moe_hook_up{namespace="prod", pod="c", instance="c:9663", model="m"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="c", instance="c:9663", model="m"}', values: 1x30}
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="c", instance="c:9663", model="m"}', values: 0+1000x30}
      - {series: 'moe_router_entropy_nats{namespace="prod", pod="c", instance="c:9663", model="m", layer="0"}', values: 3x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: MoeEntropyOutlier, exp_alerts: []}
    promql_expr_test:
      - {eval_time: 20m, expr: 'checkpoint:moe_router_entropy_nats:median', exp_samples: []}

  - name: a pod with few tokens or a temperature is not compared
    interval: 1m
    input_series:
      - {series: 'moe_model_info{namespace="prod", pod="a", instance="a:9663", model="m", checkpoint="k"}', values: 1x30}
      - {series: 'moe_hook_up{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x30}
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 0+10x30}
      - {series: 'moe_router_entropy_nats{namespace="prod", pod="a", instance="a:9663", model="m", layer="0"}', values: 2.5x30}
      - {series: 'moe_model_info{namespace="prod", pod="b", instance="b:9663", model="m", checkpoint="k"}', values: 1x30}
      - {series: 'moe_hook_up{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 1x30}
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 0+1000x30}
      - {series: 'moe_router_entropy_nats{namespace="prod", pod="b", instance="b:9663", model="m", layer="0"}', values: 3.5x30}
      - {series: 'moe_router_temperature{namespace="prod", pod="b", instance="b:9663", model="m", stat="max"}', values: 2x30}
    promql_expr_test:
      - {eval_time: 20m, expr: 'instance:moe_router_entropy_nats:mean10m', exp_samples: []}

  - name: pods that look uneven alone are even together
    interval: 1m
    input_series:
      - {series: 'moe_partial_view{namespace="prod", pod="a", instance="a:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_engine_ranks{namespace="prod", pod="a", instance="a:9663", model="m", engine="e"}', values: 2x30}
      - {series: 'moe_expert_series_omitted{namespace="prod", pod="a", instance="a:9663"}', values: 0x30}
      - {series: 'moe_threshold{namespace="prod", pod="a", instance="a:9663", name="device_elbi"}', values: 0.7x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", engine="e", layer="0", device="0"}', values: 0+18000x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", engine="e", layer="0", device="1"}', values: 0+6000x30}
      - {series: 'moe_partial_view{namespace="prod", pod="b", instance="b:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_engine_ranks{namespace="prod", pod="b", instance="b:9663", model="m", engine="e"}', values: 2x30}
      - {series: 'moe_expert_series_omitted{namespace="prod", pod="b", instance="b:9663"}', values: 0x30}
      - {series: 'moe_threshold{namespace="prod", pod="b", instance="b:9663", name="device_elbi"}', values: 0.7x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="b", instance="b:9663", model="m", engine="e", layer="0", device="0"}', values: 0+6000x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="b", instance="b:9663", model="m", engine="e", layer="0", device="1"}', values: 0+18000x30}
      - {series: 'moe_remote_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", engine="e"}', values: 0+0x30}
      - {series: 'moe_remote_routes_total{namespace="prod", pod="b", instance="b:9663", model="m", engine="e"}', values: 0+12000x30}
      - {series: 'moe_located_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", engine="e"}', values: 0+24000x30}
      - {series: 'moe_located_routes_total{namespace="prod", pod="b", instance="b:9663", model="m", engine="e"}', values: 0+24000x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: MoeDeviceImbalance, exp_alerts: []}
    promql_expr_test:
      - eval_time: 20m
        expr: engine_layer_device:moe_routes:rate5m
        exp_samples:
          - {labels: 'engine_layer_device:moe_routes:rate5m{namespace="prod", model="m", engine="e", layer="0", device="0"}', value: 400}
          - {labels: 'engine_layer_device:moe_routes:rate5m{namespace="prod", model="m", engine="e", layer="0", device="1"}', value: 400}
      - eval_time: 20m
        expr: engine_layer:moe_device_elbi:rate5m
        exp_samples:
          - {labels: 'engine_layer:moe_device_elbi:rate5m{namespace="prod", model="m", engine="e", layer="0"}', value: 1}
      - eval_time: 20m
        expr: engine:moe_cross_device_ratio:rate5m
        exp_samples:
          - {labels: 'engine:moe_cross_device_ratio:rate5m{namespace="prod", model="m", engine="e"}', value: 0.25}

  - name: an uneven sum warns, and balancedness reduces over devices before layers
    interval: 1m
    input_series:
      - {series: 'moe_partial_view{namespace="prod", pod="a", instance="a:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_engine_ranks{namespace="prod", pod="a", instance="a:9663", model="m", engine="e"}', values: 2x30}
      - {series: 'moe_expert_series_omitted{namespace="prod", pod="a", instance="a:9663"}', values: 0x30}
      - {series: 'moe_threshold{namespace="prod", pod="a", instance="a:9663", name="device_elbi"}', values: 0.7x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", engine="e", layer="0", device="0"}', values: 0+3000x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", engine="e", layer="0", device="1"}', values: 0+6000x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", engine="e", layer="1", device="0"}', values: 0+6000x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", engine="e", layer="1", device="1"}', values: 0+3000x30}
      - {series: 'moe_partial_view{namespace="prod", pod="b", instance="b:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_engine_ranks{namespace="prod", pod="b", instance="b:9663", model="m", engine="e"}', values: 2x30}
      - {series: 'moe_expert_series_omitted{namespace="prod", pod="b", instance="b:9663"}', values: 0x30}
      - {series: 'moe_threshold{namespace="prod", pod="b", instance="b:9663", name="device_elbi"}', values: 0.7x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="b", instance="b:9663", model="m", engine="e", layer="0", device="0"}', values: 0+3000x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="b", instance="b:9663", model="m", engine="e", layer="0", device="1"}', values: 0+6000x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="b", instance="b:9663", model="m", engine="e", layer="1", device="0"}', values: 0+6000x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="b", instance="b:9663", model="m", engine="e", layer="1", device="1"}', values: 0+3000x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: MoeDeviceImbalance
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Device imbalance: 100% of the pods of m"
              description: "Steps wait for the busiest GPU. Plan a new placement.\nPods: a, b."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeDeviceImbalance.md"
    promql_expr_test:
      - eval_time: 20m
        expr: engine:moe_balancedness:rate5m
        exp_samples:
          - {labels: 'engine:moe_balancedness:rate5m{namespace="prod", model="m", engine="e"}', value: 0.75}

  - name: a sum that lacks a pod is not judged
    interval: 1m
    input_series:
      - {series: 'moe_partial_view{namespace="prod", pod="a", instance="a:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_engine_ranks{namespace="prod", pod="a", instance="a:9663", model="m", engine="e"}', values: 2x30}
      - {series: 'moe_expert_series_omitted{namespace="prod", pod="a", instance="a:9663"}', values: 0x30}
      - {series: 'moe_threshold{namespace="prod", pod="a", instance="a:9663", name="device_elbi"}', values: 0.7x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", engine="e", layer="0", device="0"}', values: 0+18000x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", engine="e", layer="0", device="1"}', values: 0+6000x30}
      - {series: 'moe_partial_view{namespace="prod", pod="b", instance="b:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_engine_ranks{namespace="prod", pod="b", instance="b:9663", model="m", engine="e"}', values: 2x30}
      - {series: 'moe_expert_series_omitted{namespace="prod", pod="b", instance="b:9663"}', values: stale}
      - {series: 'moe_threshold{namespace="prod", pod="b", instance="b:9663", name="device_elbi"}', values: 0.7x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: MoeDeviceImbalance, exp_alerts: []}
    promql_expr_test:
      - {eval_time: 20m, expr: 'engine_layer_device:moe_routes:rate5m', exp_samples: []}
      - {eval_time: 20m, expr: 'engine_layer:moe_device_elbi:rate5m', exp_samples: []}
      - {eval_time: 20m, expr: 'engine:moe_balancedness:rate5m', exp_samples: []}
      - {eval_time: 20m, expr: 'engine:moe_cross_device_ratio:rate5m', exp_samples: []}

  - name: nor are a few routes
    interval: 1m
    input_series:
      - {series: 'moe_partial_view{namespace="prod", pod="a", instance="a:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_engine_ranks{namespace="prod", pod="a", instance="a:9663", model="m", engine="e"}', values: 2x30}
      - {series: 'moe_expert_series_omitted{namespace="prod", pod="a", instance="a:9663"}', values: 0x30}
      - {series: 'moe_threshold{namespace="prod", pod="a", instance="a:9663", name="device_elbi"}', values: 0.7x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", engine="e", layer="0", device="0"}', values: 0+120x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", engine="e", layer="0", device="1"}', values: 0+0x30}
      - {series: 'moe_partial_view{namespace="prod", pod="b", instance="b:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", model="m", engine="e"}', values: 1x30}
      - {series: 'moe_engine_ranks{namespace="prod", pod="b", instance="b:9663", model="m", engine="e"}', values: 2x30}
      - {series: 'moe_expert_series_omitted{namespace="prod", pod="b", instance="b:9663"}', values: 0x30}
      - {series: 'moe_threshold{namespace="prod", pod="b", instance="b:9663", name="device_elbi"}', values: 0.7x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="b", instance="b:9663", model="m", engine="e", layer="0", device="0"}', values: 0+60x30}
      - {series: 'moe_layer_device_routes_total{namespace="prod", pod="b", instance="b:9663", model="m", engine="e", layer="0", device="1"}', values: 0+0x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: MoeDeviceImbalance, exp_alerts: []}
    promql_expr_test:
      - {eval_time: 20m, expr: 'engine_layer:moe_device_elbi:rate5m', exp_samples: []}
