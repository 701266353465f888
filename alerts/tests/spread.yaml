rule_files: [../rules/routing.yaml, ../rules/spread.yaml]
group_eval_order: [moescope-routing, moescope-spread]
evaluation_interval: 30s

tests:
  - name: a fault that has paged for a canary pages again when it reaches most pods, for as long as it is in most
    interval: 1m
    input_series:
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", revision="new", team="search", model="m"}', values: 8x40}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", revision="new", team="search", model="m", condition="router_collapse", severity="critical"}', values: 1x40}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", revision="old", team="search", model="m"}', values: 8x40}
      - {series: 'moe_condition{namespace="prod", pod="b", instance="b:9663", revision="old", team="search", model="m", condition="router_collapse", severity="critical"}', values: 0x9 1x19 0x10}
    alert_rule_test:
      - eval_time: 9m
        alertname: MoeRouterCollapse
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, team: search, revision: new, severity: critical}
            exp_annotations:
              summary: "Router collapse: 50% of the pods of m, in revision new"
              description: "Different tokens all go to the same experts. Move traffic away and roll back the latest change.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeRouterCollapse.md"
      - {eval_time: 9m, alertname: MoeFaultSpreading, exp_alerts: []}
      - eval_time: 11m
        alertname: MoeFaultSpreading
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, team: search, severity: critical}
            exp_annotations:
              summary: "Fault spreading: 100% of the pods of m"
              description: "A critical fault that began in a few pods has reached most of them. Stop the rollout and roll it back.\nPods: a, b."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeFaultSpreading.md"
      - {eval_time: 33m, alertname: MoeFaultSpreading, exp_alerts: []}
    promql_expr_test:
      - eval_time: 29m
        expr: count(ALERTS{alertname="MoeFaultSpreading", alertstate="firing"})
        exp_samples: [{labels: "{}", value: 1}]

  - name: a fault that is in most pods when it first pages does not page twice
    interval: 1m
    input_series:
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", revision="new", team="search", model="m"}', values: 8x40}
      - {series: 'moe_condition{namespace="prod", pod="a", instance="a:9663", revision="new", team="search", model="m", condition="router_collapse", severity="critical"}', values: 0x4 1x35}
      - {series: 'moe_ranks{namespace="prod", pod="b", instance="b:9663", revision="new", team="search", model="m"}', values: 8x40}
      - {series: 'moe_condition{namespace="prod", pod="b", instance="b:9663", revision="new", team="search", model="m", condition="router_collapse", severity="critical"}', values: 0x5 1x34}
    promql_expr_test:
      - {eval_time: 20m, expr: 'max_over_time(ALERTS{alertname="MoeFaultSpreading"}[20m])', exp_samples: []}
