# Pages on critical, sends warnings to Slack, and holds back symptoms while their cause is firing.
# It needs Alertmanager 0.25 or later. To merge it into yours, take the routes, the receivers and the inhibit rules.
# The two files are keys of a Secret `alert-receivers`, where the Prometheus operator mounts it if `spec.secrets` lists it.
route:
  receiver: slack
  group_by: [alertname, namespace, team]
  # Long enough for a cause to arrive before its symptoms are sent.
  group_wait: 2m
  group_interval: 5m
  repeat_interval: 12h
  routes:
    - matchers: [severity="info"]
      receiver: nobody
    - matchers: [severity="critical"]
      receiver: pager
      # One incident for a model, whichever critical alerts it raises, and one for each pod that has lost GPUs.
      group_by: [namespace, model, team, instance]
      group_wait: 15s
      group_interval: 1m
      repeat_interval: 4h
      routes:
        # A group of its own is a new incident. The pager would add it to the open one without a sound.
        - matchers: [alertname="MoeFaultSpreading"]
          group_by: [alertname, namespace, model, team]

receivers:
  - name: nobody
  - name: pager
    pagerduty_configs:
      - routing_key_file: /etc/alertmanager/secrets/alert-receivers/pagerduty-key
        description: "{{ (index .Alerts 0).Annotations.summary }}"
        details:
          next_step: "{{ (index .Alerts 0).Annotations.next_step }}"
          runbook: "{{ (index .Alerts 0).Annotations.runbook_url }}"
  - name: slack
    slack_configs:
      - api_url_file: /etc/alertmanager/secrets/alert-receivers/slack-webhook
        send_resolved: true
        title: "[{{ .Status }}] {{ .GroupLabels.alertname }} {{ .GroupLabels.namespace }}"
        text: |-
          {{ range $i, $alert := .Alerts }}{{ if lt $i 5 }}{{ with $alert.Annotations }}{{ .summary }} ({{ $alert.Status }})
          {{ .description }}
          Next: `{{ .next_step }}`
          Runbook: {{ .runbook_url }}

          {{ end }}{{ end }}{{ end }}{{ if gt (len .Alerts) 5 }}{{ len .Alerts }} alerts in all.{{ end }}

inhibit_rules:
  # Top-k of NaN picks the same experts for every token.
  - source_matchers: [alertname="MoeNonfiniteLogits"]
    target_matchers: [alertname="MoeRouterCollapse"]
    equal: [namespace, model]
  # A broken model or router upsets every other measure of the load.
  - source_matchers: [alertname=~"MoeModelBroken|MoeRouterCollapse|MoeNonfiniteLogits"]
    target_matchers:
      - alertname=~"Moe(EntropyShift|EntropyOutlier|DeadExperts|HotExpert|ExpertImbalance|DeviceImbalance|CrossDeviceShare|Overflow|CacheMisses|RoutingDrift|NvlinkSaturated|AllToAllStall)"
    equal: [namespace, model]
  - source_matchers: [alertname=~"MoeHotExpert|MoeDeadExperts"]
    target_matchers: [alertname=~"MoeExpertImbalance|MoeDeviceImbalance|MoeOverflow"]
    equal: [namespace, model]
  - source_matchers: [alertname="MoeEntropyShift"]
    target_matchers: [alertname="MoeEntropyOutlier"]
    equal: [namespace, model]
  - source_matchers: [alertname="MoeCacheMisses"]
    target_matchers: [alertname="MoePcieStall"]
    equal: [namespace, model]
  - source_matchers: [alertname="MoeCrossDeviceShare"]
    target_matchers: [alertname="MoeNvlinkSaturated"]
    equal: [namespace, model]
  - source_matchers: [alertname="MoeGpuLost"]
    target_matchers: [alertname=~"MoeGpu(Unreadable|Xid|Ecc|Throttled)"]
    equal: [namespace, instance]
  - source_matchers: [alertname="MoeGpuEcc"]
    target_matchers: [alertname="MoeGpuXid"]
    equal: [uuid]
