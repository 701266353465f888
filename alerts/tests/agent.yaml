rule_files: [../rules/agent.yaml, ../rules/fleet.yaml]
group_eval_order: [moescope-agent, moescope-fleet]
evaluation_interval: 1m

tests:
  - name: an agent that stays down warns
    interval: 1m
    input_series:
      - {series: 'up{namespace="prod", pod="a", instance="a:9663", job="moescope"}', values: 0x15 1x10}
      - {series: 'up{namespace="prod", pod="b", instance="b:9663", job="moescope"}', values: 1x25}
    alert_rule_test:
      - {eval_time: 9m, alertname: MoeAgentDown, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeAgentDown
        exp_alerts:
          - exp_labels: {namespace: prod, severity: warning}
            exp_annotations:
              summary: "Agent down: 50% of the pods"
              description: "Prometheus cannot scrape the agent, so no fault would be reported.\nPods: a."
              next_step: "kubectl -n prod logs a -c moescope"
              runbook_url: "alerts/runbooks/MoeAgentDown.md"
      - {eval_time: 22m, alertname: MoeAgentDown, exp_alerts: []}

  - name: a pod that starts or is deleted, and the other jobs, are no agent down
    interval: 1m
    input_series:
      - {series: 'up{namespace="prod", pod="a", instance="a:9663", job="moescope"}', values: 1x5 0 0 stale}
      - {series: 'up{namespace="prod", pod="b", instance="b:9663", job="moescope"}', values: 0x5 1x15}
      - {series: 'up{namespace="prod", pod="b", instance="b:9663", job="moescope-experts"}', values: 0x20}
      - {series: 'up{namespace="prod", pod="c", instance="c:9663", job="moescope-uninjected"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: MoeAgentDown, exp_alerts: []}
      - {eval_time: 9m, alertname: MoePodNotInjected, exp_alerts: []}
      - eval_time: 19m
        alertname: MoePodNotInjected
        exp_alerts:
          - exp_labels: {namespace: prod, severity: warning}
            exp_annotations:
              summary: "No sidecar: 50% of the pods"
              description: "Labelled pods started without the sidecar. Read the webhook's log, then restart them.\nPods: c."
              next_step: "kubectl -n prod describe pod c"
              runbook_url: "alerts/runbooks/MoePodNotInjected.md"

  - name: a hook that stops recording warns
    interval: 1m
    input_series:
      - {series: 'moe_hook_up{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 0x15}
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 8x15}
    alert_rule_test:
      - eval_time: 13m
        alertname: MoeHookDown
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Hook down: 100% of the pods of m"
              description: "The engine runs, but a rank has stopped recording.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope doctor"
              runbook_url: "alerts/runbooks/MoeHookDown.md"

  - name: an idle engine and a stopped one are no dead hook
    interval: 1m
    input_series:
      - {series: 'moe_hook_up{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x70}
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 8x70}
      - {series: 'up{namespace="prod", pod="a", instance="a:9663", job="moescope"}', values: 1x70}
      - {series: 'moe_hook_up{instance="node:9663", model="m"}', values: 0x70}
      - {series: 'moe_ranks{instance="node:9663", model="m"}', values: 0x70}
      - {series: 'moe_model_info{instance="node:9663", model="m"}', values: 1x70}
      - {series: 'up{instance="node:9663", job="moescope"}', values: 1x70}
    alert_rule_test:
      - {eval_time: 65m, alertname: MoeHookDown, exp_alerts: []}
      - {eval_time: 65m, alertname: MoeHookMissing, exp_alerts: []}

  - name: a pod whose engine does not come back warns after an hour
    interval: 1m
    input_series:
      - {series: 'up{namespace="prod", pod="a", instance="a:9663", job="moescope"}', values: 1x70}
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 0x70}
      - {series: 'moe_model_info{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x70}
    alert_rule_test:
      - {eval_time: 55m, alertname: MoeHookMissing, exp_alerts: []}
      - eval_time: 65m
        alertname: MoeHookMissing
        exp_alerts:
          - exp_labels: {namespace: prod, severity: warning}
            exp_annotations:
              summary: "No hook: 100% of the pods"
              description: "No engine publishes to the agent.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope doctor"
              runbook_url: "alerts/runbooks/MoeHookMissing.md"

  - name: so does a plain host where no engine has ever published
    interval: 1m
    input_series:
      - {series: 'up{instance="node:9663", job="moescope"}', values: 1x70}
    alert_rule_test:
      - eval_time: 65m
        alertname: MoeHookMissing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "No hook: 100% of the pods"
              description: "No engine publishes to the agent.\nPods: node:9663."
              next_step: "On node:9663: moescope doctor"
              runbook_url: "alerts/runbooks/MoeHookMissing.md"

  - name: one unseen layer is incomplete coverage
    interval: 1m
    input_series:
      - {series: 'moe_coverage_ratio{namespace="prod", pod="a", instance="a:9663", model="m", layer="0"}', values: 1x15}
      - {series: 'moe_coverage_ratio{namespace="prod", pod="a", instance="a:9663", model="m", layer="1"}', values: 0x15}
    alert_rule_test:
      - eval_time: 13m
        alertname: MoeCoverageIncomplete
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Incomplete coverage: 100% of the pods of m"
              description: "Some tokens or layers bypass the hook.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope doctor"
              runbook_url: "alerts/runbooks/MoeCoverageIncomplete.md"

  - name: a paused hook is not
    interval: 1m
    input_series:
      - {series: 'moe_coverage_ratio{namespace="prod", pod="a", instance="a:9663", model="m", layer="0"}', values: 0x15}
      - {series: 'moe_hook_paused{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x15}
      - {series: 'moe_coverage_ratio{namespace="prod", pod="b", instance="b:9663", model="m", layer="0"}', values: 0.99x15}
    alert_rule_test:
      - {eval_time: 13m, alertname: MoeCoverageIncomplete, exp_alerts: []}

  - name: a failing collector warns, but a machine without GPUs does not
    interval: 1m
    input_series:
      - {series: 'moe_collector_success{instance="node:9663", collector="gpu"}', values: 0x30}
      - {series: 'moe_collector_success{instance="node:9663", collector="routing"}', values: 1x14 0x15}
    alert_rule_test:
      - {eval_time: 14m, alertname: MoeCollectorFailing, exp_alerts: []}
      - eval_time: 28m
        alertname: MoeCollectorFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Collector failing: 100% of the pods"
              description: "Some metrics are missing.\nPods: node:9663."
              next_step: "On node:9663: read the log of moescope agent"
              runbook_url: "alerts/runbooks/MoeCollectorFailing.md"

  - name: invalid settings warn
    interval: 1m
    input_series:
      - {series: 'moe_agent_settings_valid{namespace="prod", pod="a", instance="a:9663"}', values: 1x14 0x15}
    alert_rule_test:
      - {eval_time: 14m, alertname: MoeSettingsInvalid, exp_alerts: []}
      - eval_time: 28m
        alertname: MoeSettingsInvalid
        exp_alerts:
          - exp_labels: {namespace: prod, severity: warning}
            exp_annotations:
              summary: "Invalid settings: 100% of the pods"
              description: "The agent ignores its settings file.\nPods: a."
              next_step: "kubectl -n prod logs a -c moescope"
              runbook_url: "alerts/runbooks/MoeSettingsInvalid.md"

  - name: a failed action warns and resolves, and an applied one does not
    interval: 1m
    input_series:
      - {series: 'moe_actions_total{namespace="prod", pod="a", instance="a:9663", model="m", action="tau", outcome="applied"}', values: 0+1x35}
      - {series: 'moe_actions_total{namespace="prod", pod="a", instance="a:9663", model="m", action="tau", outcome="failed"}', values: 0x9 1x25}
    alert_rule_test:
      - {eval_time: 9m, alertname: MoeActionFailed, exp_alerts: []}
      - eval_time: 13m
        alertname: MoeActionFailed
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Action failed: 100% of the pods of m"
              description: "An action raised an error or missed its predicted effect. The earlier settings are in force.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- rebalance --status"
              runbook_url: "alerts/runbooks/MoeActionFailed.md"
      - {eval_time: 32m, alertname: MoeActionFailed, exp_alerts: []}
