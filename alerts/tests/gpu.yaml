rule_files: [../rules/gpu.yaml, ../rules/fleet.yaml]
group_eval_order: [moescope-gpu, moescope-fleet]
evaluation_interval: 1m

tests:
  - name: a lost GPU pages, and the others do not
    interval: 1m
    input_series:
      - {series: 'moe_model_info{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x40}
      - {series: 'moe_gpu_up{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 1x4 0x5}
      - {series: 'moe_gpu_up{namespace="prod", pod="a", instance="a:9663", gpu="1", uuid="GPU-1"}', values: 1x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: MoeGpuLost, exp_alerts: []}
      - eval_time: 7m
        alertname: MoeGpuLost
        exp_alerts:
          - exp_labels: {namespace: prod, pod: a, instance: "a:9663", gpu: "0", uuid: GPU-0, severity: critical}
            exp_annotations:
              summary: "GPU lost: GPU 0 of a"
              description: "The driver cannot reach the GPU. Drain the node."
              next_step: "On the node (kubectl -n prod get pod a -o wide): dmesg | grep -i xid"
              runbook_url: "alerts/runbooks/MoeGpuLost.md"

  - name: a neighbour's lost GPU, seen while the engine loads, does not page
    interval: 1m
    input_series:
      - {series: 'moe_gpu_up{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 7m, alertname: MoeGpuLost, exp_alerts: []}

  - name: a GPU that stops answering warns
    interval: 1m
    input_series:
      - {series: 'moe_model_info{instance="node:9663", model="m"}', values: 1x40}
      - {series: 'moe_gpu_info{instance="node:9663", gpu="0", uuid="GPU-0", name="H100"}', values: 1x40}
      - {series: 'moe_gpu_up{instance="node:9663", gpu="0", uuid="GPU-0"}', values: 1x14 stale}
    alert_rule_test:
      - {eval_time: 14m, alertname: MoeGpuUnreadable, exp_alerts: []}
      - eval_time: 28m
        alertname: MoeGpuUnreadable
        exp_alerts:
          - exp_labels: {instance: "node:9663", gpu: "0", uuid: GPU-0, severity: warning}
            exp_annotations:
              summary: "GPU unreadable: GPU 0 of node:9663"
              description: "NVML hangs or fails for a GPU that it could read."
              next_step: "On node:9663: nvidia-smi"
              runbook_url: "alerts/runbooks/MoeGpuUnreadable.md"

  - name: a hardware XID warns and resolves, and an application's does not
    interval: 1m
    input_series:
      - {series: 'moe_model_info{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x40}
      - {series: 'moe_gpu_xid_errors_total{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0", kind="application"}', values: 0+1x40}
      - {series: 'moe_gpu_xid_errors_total{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0", kind="hardware"}', values: 0x9 1x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: MoeGpuXid, exp_alerts: []}
      - eval_time: 11m
        alertname: MoeGpuXid
        exp_alerts:
          - exp_labels: {namespace: prod, pod: a, instance: "a:9663", gpu: "0", uuid: GPU-0, severity: warning}
            exp_annotations:
              summary: "XID error: GPU 0 of a"
              description: "The driver reported an error that is not the application's."
              next_step: "On the node (kubectl -n prod get pod a -o wide): dmesg | grep -i xid"
              runbook_url: "alerts/runbooks/MoeGpuXid.md"
      - {eval_time: 30m, alertname: MoeGpuXid, exp_alerts: []}

  - name: a new uncorrected ECC error warns, and old or corrected ones do not
    interval: 1m
    input_series:
      - {series: 'moe_model_info{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x40}
      - {series: 'moe_gpu_ecc_errors_total{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0", kind="corrected"}', values: 0+1x40}
      - {series: 'moe_gpu_ecc_errors_total{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0", kind="uncorrected"}', values: 3x9 4x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: MoeGpuEcc, exp_alerts: []}
      - eval_time: 11m
        alertname: MoeGpuEcc
        exp_alerts:
          - exp_labels: {namespace: prod, pod: a, instance: "a:9663", gpu: "0", uuid: GPU-0, severity: warning}
            exp_annotations:
              summary: "Uncorrected ECC error: GPU 0 of a"
              description: "GPU memory lost data. Restart the engine on another GPU."
              next_step: "On the node (kubectl -n prod get pod a -o wide): nvidia-smi -q -d ECC,ROW_REMAPPER"
              runbook_url: "alerts/runbooks/MoeGpuEcc.md"
      - {eval_time: 30m, alertname: MoeGpuEcc, exp_alerts: []}

  - name: heat warns, and the power cap does not
    interval: 1m
    input_series:
      - {series: 'moe_model_info{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x40}
      - {series: 'moe_gpu_throttled{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0", reason="power_cap"}', values: 1x40}
      - {series: 'moe_gpu_throttled{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0", reason="thermal"}', values: 0x14 1x25}
    alert_rule_test:
      - {eval_time: 14m, alertname: MoeGpuThrottled, exp_alerts: []}
      - eval_time: 32m
        alertname: MoeGpuThrottled
        exp_alerts:
          - exp_labels: {namespace: prod, pod: a, instance: "a:9663", gpu: "0", uuid: GPU-0, severity: warning}
            exp_annotations:
              summary: "GPU throttled: GPU 0 of a"
              description: "Heat or the power supply holds its clocks down, and the other GPUs wait for it."
              next_step: "On the node (kubectl -n prod get pod a -o wide): nvidia-smi -q -d PERFORMANCE,TEMPERATURE"
              runbook_url: "alerts/runbooks/MoeGpuThrottled.md"

  - name: NVLink is judged by the agent's own threshold
    interval: 1m
    input_series:
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 8x40}
      - {series: 'moe_gpu_link_utilization_ratio{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0", link="nvlink"}', values: 0.9x40}
      - {series: 'moe_threshold{namespace="prod", pod="a", instance="a:9663", name="nvlink_utilization"}', values: 0.95x14 0.85x25}
    alert_rule_test:
      - {eval_time: 14m, alertname: MoeNvlinkSaturated, exp_alerts: []}
      - eval_time: 28m
        alertname: MoeNvlinkSaturated
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "NVLink saturated: 100% of the pods of m"
              description: "Traffic between GPUs is near the links' limit.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeNvlinkSaturated.md"

  - name: full GPU memory warns only where the profile has a threshold for it
    interval: 1m
    input_series:
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 8x40}
      - {series: 'moe_gpu_memory_used_bytes{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 78x40}
      - {series: 'moe_gpu_memory_total_bytes{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 80x40}
      - {series: 'moe_threshold{namespace="prod", pod="a", instance="a:9663", name="gpu_memory"}', values: _x15 0.92x25}
    alert_rule_test:
      - {eval_time: 14m, alertname: MoeGpuMemoryHigh, exp_alerts: []}
      - eval_time: 28m
        alertname: MoeGpuMemoryHigh
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "GPU memory high: 100% of the pods of m"
              description: "Little GPU memory is left.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeGpuMemoryHigh.md"

  - name: a full PCIe link under an idle GPU is a stall once the weights have loaded
    interval: 1m
    input_series:
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 0x14 100+100x25}
      - {series: 'moe_gpu_link_utilization_ratio{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0", link="pcie"}', values: 0.8x40}
      - {series: 'moe_gpu_utilization_ratio{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 0.1x40}
    alert_rule_test:
      - {eval_time: 14m, alertname: MoePcieStall, exp_alerts: []}
      - eval_time: 28m
        alertname: MoePcieStall
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "PCIe stall: 100% of the pods of m"
              description: "A GPU sits idle behind a full PCIe link.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoePcieStall.md"

  - name: a full link under a busy GPU is not, whatever another GPU does
    interval: 1m
    input_series:
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 0+100x20}
      - {series: 'moe_gpu_link_utilization_ratio{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0", link="pcie"}', values: 0.8x20}
      - {series: 'moe_gpu_utilization_ratio{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 0.9x20}
      - {series: 'moe_gpu_utilization_ratio{namespace="prod", pod="a", instance="a:9663", gpu="1", uuid="GPU-1"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: MoePcieStall, exp_alerts: []}

  - name: slow steps of the same size on spinning GPUs are an all-to-all stall
    interval: 1m
    input_series:
      - {series: 'moe_hook_up{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x90}
      - {series: 'moe_device_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", device="1"}', values: 1x90}
      - {series: 'moe_gpu_utilization_ratio{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 1x90}
      - {series: 'moe_gpu_memory_busy_ratio{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 0.05x90}
      - {series: 'moe_gpu_power_watts{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 130x90}
      - {series: 'moe_gpu_power_limit_watts{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 700x90}
      - {series: 'moe_step_duration_seconds_sum{namespace="prod", pod="a", instance="a:9663", model="m", phase="decode"}', values: 0+60x90}
      - {series: 'moe_step_duration_seconds_count{namespace="prod", pod="a", instance="a:9663", model="m", phase="decode"}', values: 0+3000x60 180600+600x29}
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="a", instance="a:9663", model="m", phase="decode"}', values: 0+96000x60 5779200+19200x29}
    alert_rule_test:
      - {eval_time: 60m, alertname: MoeAllToAllStall, exp_alerts: []}
      - eval_time: 80m
        alertname: MoeAllToAllStall
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "Probable all-to-all stall: 100% of the pods of m"
              description: "GPUs spin while steps are slow or have stopped.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope status"
              runbook_url: "alerts/runbooks/MoeAllToAllStall.md"
    promql_expr_test:
      - eval_time: 30m
        expr: instance:moe_decode_step_seconds:mean5m
        exp_samples:
          - {labels: 'instance:moe_decode_step_seconds:mean5m{namespace="prod", pod="a", instance="a:9663", model="m"}', value: 0.02}
      - eval_time: 30m
        expr: instance:moe_decode_step_tokens:mean5m
        exp_samples:
          - {labels: 'instance:moe_decode_step_tokens:mean5m{namespace="prod", pod="a", instance="a:9663", model="m"}', value: 32}

  - name: a GPU that computes with little use of its memory draws too much power to be spinning
    interval: 1m
    input_series:
      - {series: 'moe_hook_up{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x90}
      - {series: 'moe_device_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", device="1"}', values: 1x90}
      - {series: 'moe_gpu_utilization_ratio{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 1x90}
      - {series: 'moe_gpu_memory_busy_ratio{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 0.07x90}
      - {series: 'moe_gpu_power_watts{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 690x90}
      - {series: 'moe_gpu_power_limit_watts{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 700x90}
      - {series: 'moe_step_duration_seconds_sum{namespace="prod", pod="a", instance="a:9663", model="m", phase="decode"}', values: 0+60x90}
      - {series: 'moe_step_duration_seconds_count{namespace="prod", pod="a", instance="a:9663", model="m", phase="decode"}', values: 0+3000x60 180600+600x29}
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="a", instance="a:9663", model="m", phase="decode"}', values: 0+96000x60 5779200+19200x29}
    alert_rule_test:
      - {eval_time: 80m, alertname: MoeAllToAllStall, exp_alerts: []}

  - name: larger batches and longer contexts are not
    interval: 1m
    input_series:
      - {series: 'moe_hook_up{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 1x90}
      - {series: 'moe_device_routes_total{namespace="prod", pod="a", instance="a:9663", model="m", device="1"}', values: 1x90}
      - {series: 'moe_gpu_utilization_ratio{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 1x90}
      - {series: 'moe_gpu_memory_busy_ratio{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 0.05x90}
      - {series: 'moe_gpu_power_watts{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 130x90}
      - {series: 'moe_gpu_power_limit_watts{namespace="prod", pod="a", instance="a:9663", gpu="0", uuid="GPU-0"}', values: 700x90}
      - {series: 'moe_step_duration_seconds_sum{namespace="prod", pod="a", instance="a:9663", model="m", phase="decode"}', values: 0+60x90}
      - {series: 'moe_step_duration_seconds_count{namespace="prod", pod="a", instance="a:9663", model="m", phase="decode"}', values: 0+3000x60 180600+600x29}
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="a", instance="a:9663", model="m", phase="decode"}', values: 0+96000x90}
      - {series: 'moe_hook_up{namespace="prod", pod="b", instance="b:9663", model="m"}', values: 1x90}
      - {series: 'moe_device_routes_total{namespace="prod", pod="b", instance="b:9663", model="m", device="1"}', values: 1x90}
      - {series: 'moe_gpu_utilization_ratio{namespace="prod", pod="b", instance="b:9663", gpu="0", uuid="GPU-0"}', values: 1x90}
      - {series: 'moe_gpu_memory_busy_ratio{namespace="prod", pod="b", instance="b:9663", gpu="0", uuid="GPU-0"}', values: 0.6x90}
      - {series: 'moe_gpu_power_watts{namespace="prod", pod="b", instance="b:9663", gpu="0", uuid="GPU-0"}', values: 130x90}
      - {series: 'moe_gpu_power_limit_watts{namespace="prod", pod="b", instance="b:9663", gpu="0", uuid="GPU-0"}', values: 700x90}
      - {series: 'moe_step_duration_seconds_sum{namespace="prod", pod="b", instance="b:9663", model="m", phase="decode"}', values: 0+60x90}
      - {series: 'moe_step_duration_seconds_count{namespace="prod", pod="b", instance="b:9663", model="m", phase="decode"}', values: 0+3000x60 180600+600x29}
      - {series: 'moe_phase_tokens_total{namespace="prod", pod="b", instance="b:9663", model="m", phase="decode"}', values: 0+96000x60 5779200+19200x29}
    alert_rule_test:
      - {eval_time: 80m, alertname: MoeAllToAllStall, exp_alerts: []}

  - name: spinning GPUs that route nothing are a stall only while requests are running on that host
    interval: 1m
    input_series:
      - {series: 'moe_hook_up{instance="node:9663", model="m"}', values: 1x90}
      - {series: 'moe_device_routes_total{instance="node:9663", model="m", device="1"}', values: 1x90}
      - {series: 'moe_gpu_utilization_ratio{instance="node:9663", gpu="0", uuid="GPU-0"}', values: 1x90}
      - {series: 'moe_gpu_memory_busy_ratio{instance="node:9663", gpu="0", uuid="GPU-0"}', values: 0.05x90}
      - {series: 'moe_gpu_power_watts{instance="node:9663", gpu="0", uuid="GPU-0"}', values: 130x90}
      - {series: 'moe_gpu_power_limit_watts{instance="node:9663", gpu="0", uuid="GPU-0"}', values: 700x90}
      - {series: 'moe_phase_tokens_total{instance="node:9663", model="m", phase="decode"}', values: 5x90}
      - {series: 'moe_step_duration_seconds_sum{instance="node:9663", model="m", phase="decode"}', values: 5x90}
      - {series: 'moe_step_duration_seconds_count{instance="node:9663", model="m", phase="decode"}', values: 5x90}
      - {series: 'vllm:num_requests_running{instance="node:8000"}', values: 0x19 4x20}
      - {series: 'sglang:num_running_reqs{instance="other:8000"}', values: 4x40}
    alert_rule_test:
      - {eval_time: 19m, alertname: MoeAllToAllStall, exp_alerts: []}
      - eval_time: 35m
        alertname: MoeAllToAllStall
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations:
              summary: "Probable all-to-all stall: 100% of the pods of m"
              description: "GPUs spin while steps are slow or have stopped.\nPods: node:9663."
              next_step: "On node:9663: moescope status"
              runbook_url: "alerts/runbooks/MoeAllToAllStall.md"
    promql_expr_test:
      - {eval_time: 19m, expr: 'instance:moe_decode_step_seconds:mean5m', exp_samples: []}
      - {eval_time: 19m, expr: 'instance:moe_decode_step_tokens:mean5m', exp_samples: []}

  - name: an engine whose GPUs were never read warns, unless it has ended
    interval: 1m
    input_series:
      - {series: 'moe_ranks{namespace="prod", pod="a", instance="a:9663", model="m"}', values: 8x14 0x10}
      - {series: 'moe_collector_success{namespace="prod", pod="a", instance="a:9663", collector="gpu"}', values: 0x25}
    alert_rule_test:
      - eval_time: 13m
        alertname: MoeGpuMetricsMissing
        exp_alerts:
          - exp_labels: {namespace: prod, model: m, severity: warning}
            exp_annotations:
              summary: "No GPU metrics: 100% of the pods of m"
              description: "None of the engine's GPUs can be read, so no GPU alert can fire.\nPods: a."
              next_step: "kubectl -n prod exec a -c moescope -- moescope doctor"
              runbook_url: "alerts/runbooks/MoeGpuMetricsMissing.md"
      - {eval_time: 22m, alertname: MoeGpuMetricsMissing, exp_alerts: []}
